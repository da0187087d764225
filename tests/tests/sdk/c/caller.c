/* caller LIBRARY: tries the enclave of entries.c, and prints its measurement if it has one. */
#include <pthread.h>
#include <signal.h>
#include <stdint.h>
#include <sys/wait.h>
#include <veil_caller.h>

#include "check.h"

#define LARGE (3 << 20)

static char in[LARGE], out[LARGE];

static void check_buffers(struct veil_enclave *enclave)
{
	int claimed = 8;

	for (int i = 0; i < LARGE; i++)
		in[i] = i % 251;
	CHECK(veil_enclave_call(enclave, "reverse", in, LARGE, out, LARGE) == LARGE);
	for (int i = 0; i < LARGE; i++)
		CHECK(out[i] == in[LARGE - 1 - i]);
	CHECK(veil_enclave_call(enclave, "reverse", NULL, 0, NULL, 0) == 0);
	FAILS(veil_enclave_call(enclave, "reverse", in, 9, out, 8), ENOSPC);
	FAILS(veil_enclave_call(enclave, "reverse", in, 9, out, SIZE_MAX), ENOMEM);
	FAILS(veil_enclave_call(enclave, "undeclared", in, 9, out, 9), ENOSYS);

	/* An entry point that claims too much gives away none of the enclave's memory. */
	FAILS(veil_enclave_call(enclave, "claim", &claimed, sizeof(claimed), out, 7), ERANGE);
	CHECK(veil_enclave_call(enclave, "claim", &claimed, sizeof(claimed), out, 8) == 8);
	CHECK(!memcmp(out, "\0\0\0\0\0\0\0", 8));
}

static void *meet(void *enclave)
{
	CHECK(veil_enclave_call(enclave, "meet", NULL, 0, NULL, 0) == 0);
	return NULL;
}

static void check_threads(struct veil_enclave *enclave)
{
	pthread_t threads[6];

	for (int i = 0; i < 6; i++)
		CHECK(!pthread_create(&threads[i], NULL, meet, enclave));
	for (int i = 0; i < 6; i++)
		CHECK(!pthread_join(threads[i], NULL));
}

static void check_crash(const char *path)
{
	struct veil_enclave *enclave = veil_enclave_create(path, 2);
	int status;

	CHECK(enclave);
	FAILS(veil_enclave_call(enclave, "crash", NULL, 0, NULL, 0), EPIPE);
	FAILS(veil_enclave_call(enclave, "reverse", NULL, 0, NULL, 0), EPIPE);
	status = veil_enclave_destroy(enclave);
	CHECK(WIFSIGNALED(status) && WTERMSIG(status) == SIGABRT);
}

int main(int count, char **arguments)
{
	struct veil_enclave *enclave = veil_enclave_create(arguments[1], 3);
	ssize_t size;

	CHECK(enclave);
	CHECK(!veil_enclave_create("/missing", 1) && errno == ENOENT);
	CHECK(!veil_enclave_create("/bin/true", 1) && errno == ENOEXEC);
	CHECK(!veil_enclave_create(arguments[1], 0) && errno == EINVAL);
	check_crash(arguments[1]);
	check_buffers(enclave);
	check_threads(enclave);
	size = veil_enclave_call(enclave, "identify", NULL, 0, out, LARGE);
	for (int i = 0; i < size; i++)
		printf("%02x", (unsigned char)out[i]);
	CHECK(veil_enclave_destroy(enclave) == 0);
	return 0;
}
