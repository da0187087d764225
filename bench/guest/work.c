/*
 * Fixed amounts of work with Debian's OpenSSL and zlib, for `veil run`.
 *
 *	work hash MIB			SHA-256
 *	work cipher MIB			AES-256-GCM
 *	work sign COUNT			ECDSA on P-256
 *	work fill FILE			copies standard input there, unmeasured
 *	work zlib FILE PACKED		compresses one file into another
 *	work serve COUNT		answers so many TLS connections
 *	work connect COUNT		makes them, unmarked
 *	work lookups COUNT TABLE	searches a table of 64-byte rows, with two threads
 */
#include <arpa/inet.h>
#include <fcntl.h>
#include <netinet/tcp.h>
#include <openssl/ssl.h>
#include <pthread.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>
#include <zlib.h>

#include "check.h"
#include "mark.h"

#define PIECE 16384
#define PIECES_IN_A_MIB 64
#define PAGE 10240
#define PORT 4433
#define ROW 64

static unsigned char piece[PIECE], result[PIECE];
static const char *table;
static size_t rows;
static int count;

static void hash(char **unused)
{
	EVP_MD_CTX *context = EVP_MD_CTX_new();

	CHECK(EVP_DigestInit(context, EVP_sha256()));
	mark(PART_WORK);
	for (int i = 0; i < count * PIECES_IN_A_MIB; i++)
		CHECK(EVP_DigestUpdate(context, piece, PIECE));
}

static void cipher(char **unused)
{
	EVP_CIPHER_CTX *context = EVP_CIPHER_CTX_new();
	int size;

	CHECK(EVP_EncryptInit(context, EVP_aes_256_gcm(), piece, piece));
	mark(PART_WORK);
	for (int i = 0; i < count * PIECES_IN_A_MIB; i++)
		CHECK(EVP_EncryptUpdate(context, result, &size, piece, PIECE));
}

static void sign(char **unused)
{
	EVP_PKEY_CTX *context = EVP_PKEY_CTX_new(EVP_EC_gen("P-256"), NULL);

	CHECK(EVP_PKEY_sign_init(context) == 1);
	mark(PART_WORK);
	for (int i = 0; i < count; i++)
		CHECK(EVP_PKEY_sign(context, result, &(size_t){ PIECE }, piece, 32) == 1);
}

static void fill(char **paths)
{
	FILE *file = fopen(paths[0], "w");
	size_t size;

	CHECK(file);
	while ((size = fread(piece, 1, PIECE, stdin)))
		CHECK(fwrite(piece, size, 1, file) == 1);
	CHECK(fclose(file) == 0);
}

static void zlib(char **paths)
{
	gzFile packed;
	ssize_t size;
	int file;

	mark(PART_WORK);
	CHECK((file = open(paths[0], O_RDONLY)) >= 0 && (packed = gzopen(paths[1], "w")));
	while ((size = read(file, piece, PIECE)) > 0)
		CHECK(gzwrite(packed, piece, size) == size);
	CHECK(size == 0 && gzclose(packed) == Z_OK);
}

static struct sockaddr *address(void)
{
	static struct sockaddr_in loopback = { .sin_family = AF_INET };

	loopback.sin_port = htons(PORT);
	loopback.sin_addr.s_addr = htonl(INADDR_LOOPBACK);
	return (struct sockaddr *)&loopback;
}

static SSL_CTX *new_server(void)
{
	SSL_CTX *context = SSL_CTX_new(TLS_server_method());
	EVP_PKEY *key = EVP_EC_gen("P-256");
	X509 *certificate = X509_new();

	X509_gmtime_adj(X509_getm_notBefore(certificate), 0);
	X509_gmtime_adj(X509_getm_notAfter(certificate), 3600);
	CHECK(X509_set_pubkey(certificate, key) && X509_sign(certificate, key, EVP_sha256()));
	CHECK(SSL_CTX_use_certificate(context, certificate) && SSL_CTX_use_PrivateKey(context, key));
	return context;
}

static SSL *wrap(SSL_CTX *context, int stream)
{
	SSL *tls = SSL_new(context);

	CHECK(setsockopt(stream, IPPROTO_TCP, TCP_NODELAY, &(int){ 1 }, sizeof(int)) == 0);
	CHECK(SSL_set_fd(tls, stream));
	return tls;
}

static void serve(char **unused)
{
	int listener = socket(AF_INET, SOCK_STREAM, 0);
	SSL_CTX *context = new_server();

	CHECK(setsockopt(listener, SOL_SOCKET, SO_REUSEADDR, &(int){ 1 }, sizeof(int)) == 0);
	CHECK(bind(listener, address(), sizeof(struct sockaddr_in)) == 0 && listen(listener, 1) == 0);
	/* The first connection waits for the client to start. */
	for (int i = 0; i <= count; i++) {
		int stream = accept(listener, NULL, NULL);
		SSL *tls = wrap(context, stream);

		CHECK(SSL_accept(tls) == 1 && SSL_write(tls, piece, PAGE) == PAGE);
		SSL_free(tls);
		close(stream);
		if (i == 0)
			mark(PART_WORK);
	}
}

static void connect_all(char **unused)
{
	SSL_CTX *context = SSL_CTX_new(TLS_client_method());

	for (int i = 0; i <= count; i++) {
		int stream = socket(AF_INET, SOCK_STREAM, 0);
		SSL *tls;

		while (connect(stream, address(), sizeof(struct sockaddr_in)))
			usleep(50000);
		tls = wrap(context, stream);
		CHECK(SSL_connect(tls) == 1 && SSL_read(tls, result, PAGE) == PAGE);
		SSL_free(tls);
		close(stream);
	}
	exit(0);
}

static int compare(const void *key, const void *row)
{
	return memcmp(key, row, ROW);
}

static void *look_up(void *seed)
{
	size_t state = (size_t)seed;

	for (int i = 0; i < count / 2; i++) {
		state = state * 6364136223846793005 + 1442695040888963407;
		CHECK(bsearch(table + (state >> 33) % rows * ROW, table, rows, ROW, compare));
	}
	return NULL;
}

static void lookups(char **arguments)
{
	int file = open(arguments[1], O_RDONLY);
	struct stat status;
	pthread_t helper;

	/* A client that sends nothing measures only the start. */
	if (getchar() == EOF)
		exit(0);
	CHECK(fstat(file, &status) == 0);
	CHECK((table = mmap(NULL, status.st_size, PROT_READ, MAP_SHARED, file, 0)) != MAP_FAILED);
	rows = status.st_size / ROW;
	mark(PART_WORK);
	CHECK(pthread_create(&helper, NULL, look_up, (void *)1) == 0);
	look_up((void *)2);
	CHECK(pthread_join(helper, NULL) == 0);
}

int main(int argc, char **argv)
{
	static const struct {
		const char *name;
		void (*run)(char **arguments);
	} tasks[] = {
		{ "hash", hash }, { "cipher", cipher }, { "sign", sign }, { "fill", fill },
		{ "zlib", zlib }, { "serve", serve }, { "connect", connect_all }, { "lookups", lookups },
	};

	CHECK(argc > 2 && OPENSSL_init_crypto(OPENSSL_INIT_NO_LOAD_CONFIG, NULL));
	count = atoi(argv[2]);
	for (size_t i = 0; i < sizeof(tasks) / sizeof(*tasks); i++) {
		if (strcmp(argv[1], tasks[i].name) == 0) {
			tasks[i].run(argv + 2);
			mark(PART_NONE);
			return 0;
		}
	}
	return 2;
}
