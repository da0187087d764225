/* A library enclave for caller.c. */
#include <errno.h>
#include <pthread.h>
#include <stdlib.h>
#include <veil.h>
#include <veil_library.h>

static ssize_t reverse(const void *in, size_t size, void *out, size_t room)
{
	if (size > room)
		return -ENOSPC;
	for (size_t i = 0; i < size; i++)
		((char *)out)[i] = ((const char *)in)[size - 1 - i];
	return size;
}
VEIL_ENTRY(reverse);

static ssize_t claim(const void *in, size_t size, void *out, size_t room)
{
	return *(const int *)in;
}
VEIL_ENTRY(claim);

static ssize_t identify(const void *in, size_t size, void *out, size_t room)
{
	return veil_identity(out) < 0 ? -errno : 32;
}
VEIL_ENTRY(identify);

static pthread_barrier_t barrier;

__attribute__((constructor)) static void set_up(void)
{
	pthread_barrier_init(&barrier, NULL, 3);
}

/* Returns once three calls are inside. */
static ssize_t meet(const void *in, size_t size, void *out, size_t room)
{
	pthread_barrier_wait(&barrier);
	return 0;
}
VEIL_ENTRY(meet);

static ssize_t crash(const void *in, size_t size, void *out, size_t room)
{
	abort();
}
VEIL_ENTRY(crash);

ssize_t undeclared(const void *in, size_t size, void *out, size_t room)
{
	return 0;
}
