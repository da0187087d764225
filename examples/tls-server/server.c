/*
 * An HTTPS server whose private key Linux never sees. The first time, it waits for its owner to
 * provision the key. From then on it keeps the key sealed in a file. docs/secrets.md has the steps.
 */
#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/random.h>
#include <unistd.h>

#include <mbedtls/net_sockets.h>
#include <mbedtls/ssl.h>
#include <veil.h>

#define MAX_KEY_SIZE 8192

/* Mbed TLS wants a NUL behind a key in PEM. */
static unsigned char key[MAX_KEY_SIZE + 1];
static unsigned char sealed[MAX_KEY_SIZE + VEIL_SEAL_OVERHEAD];

static void require(int condition, const char *step)
{
	if (!condition) {
		fprintf(stderr, "cannot %s\n", step);
		exit(1);
	}
}

static ssize_t receive_and_seal_key(const char *path)
{
	ssize_t size, sealed_size;
	FILE *file;

	puts("waiting for the secret tls-key");
	while ((size = veil_secret("tls-key", key, MAX_KEY_SIZE)) < 0 && errno == ENOKEY)
		usleep(100000);
	require(size >= 0, "receive the key");

	sealed_size = veil_seal(0, key, size, sealed, sizeof(sealed));
	require(sealed_size >= 0, "seal the key");
	file = fopen(path, "wbx");
	require(file && fwrite(sealed, sealed_size, 1, file) && !fclose(file), "store the sealed key");
	return size;
}

static ssize_t load_key(const char *path)
{
	FILE *file = fopen(path, "rb");
	ssize_t size;

	if (!file)
		return receive_and_seal_key(path);

	size = veil_unseal(sealed, fread(sealed, 1, sizeof(sealed), file), key, MAX_KEY_SIZE);
	require(size >= 0, "unseal the key");
	fclose(file);
	return size;
}

/* In an enclave, randomness does not come from Linux. */
static int fill_random(void *unused, unsigned char *bytes, size_t size)
{
	(void)unused;
	return getrandom(bytes, size, 0) != (ssize_t)size;
}

static void answer(mbedtls_ssl_context *tls, mbedtls_net_context *client)
{
	static const unsigned char page[] = "HTTP/1.0 200 OK\r\n\r\nHello from an enclave\n";
	unsigned char request[1024];

	mbedtls_ssl_set_bio(tls, client, mbedtls_net_send, mbedtls_net_recv, NULL);
	if (mbedtls_ssl_read(tls, request, sizeof(request)) > 0) {
		mbedtls_ssl_write(tls, page, sizeof(page) - 1);
		mbedtls_ssl_close_notify(tls);
	}
	mbedtls_net_free(client);
	mbedtls_ssl_session_reset(tls);
}

int main(int argc, char **argv)
{
	mbedtls_net_context listener, client;
	mbedtls_x509_crt certificate;
	mbedtls_pk_context private_key;
	mbedtls_ssl_config config;
	mbedtls_ssl_context tls;

	if (argc != 4) {
		fprintf(stderr, "usage: %s PORT CERTIFICATE SEALED-KEY\n", argv[0]);
		return 2;
	}
	setlinebuf(stdout);
	mbedtls_x509_crt_init(&certificate);
	mbedtls_pk_init(&private_key);
	mbedtls_ssl_config_init(&config);
	mbedtls_ssl_init(&tls);

	require(!mbedtls_x509_crt_parse_file(&certificate, argv[2]), "read the certificate");
	require(!mbedtls_pk_parse_key(&private_key, key, load_key(argv[3]) + 1, NULL, 0),
		"parse the key");
	mbedtls_ssl_conf_rng(&config, fill_random, NULL);
	require(!mbedtls_ssl_config_defaults(&config, MBEDTLS_SSL_IS_SERVER,
					     MBEDTLS_SSL_TRANSPORT_STREAM, MBEDTLS_SSL_PRESET_DEFAULT) &&
		!mbedtls_ssl_conf_own_cert(&config, &certificate, &private_key) &&
		!mbedtls_ssl_setup(&tls, &config), "set up TLS");
	require(!mbedtls_net_bind(&listener, "0.0.0.0", argv[1], MBEDTLS_NET_PROTO_TCP), "listen");

	puts("listening");
	for (;;)
		if (!mbedtls_net_accept(&listener, &client, NULL, 0, NULL))
			answer(&tls, &client);
}
