/*
 * An enclave's share of the workload: threads, a fork, new memory and calls to Linux, all while it
 * has a secret that no file holds. `work SEED` prints a sum of it all; `work SEED FILE` also leaks.
 */
#include <fcntl.h>
#include <inttypes.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

#define ROUNDS 6
#define WORDS (32 << 9)

typedef uint64_t pair __attribute__((vector_size(16)));

static pair secret;

static uint64_t next_random(uint64_t *state)
{
	*state ^= *state << 13;
	*state ^= *state >> 7;
	*state ^= *state << 17;
	return *state;
}

/* The secret is in general and vector registers throughout, and in every page that is unmapped. */
static void *churn(void *start)
{
	uint64_t state = (uintptr_t)start;
	pair own = secret, sum = { 0 };

	for (int round = 0; round < ROUNDS; round++) {
		volatile pair *heap = mmap(NULL, WORDS * 8, PROT_READ | PROT_WRITE,
					   MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);

		if (heap == MAP_FAILED)
			abort();
		for (int i = 0; i < WORDS / 2; i++)
			heap[i] = i % 64 ? (pair){ next_random(&state), own[0] ^ state } : own;
		for (int pass = 0; pass < 20; pass++) {
			for (int i = 0; i < WORDS / 2; i++)
				sum += (sum >> 3) + (heap[i] ^ own);
		}
		if (munmap((void *)heap, WORDS * 8) || access("/", F_OK))
			abort();
	}
	return (void *)(sum[0] ^ sum[1]);
}

int main(int count, char **arguments)
{
	uint64_t seed = strtoull(arguments[1], NULL, 0), sum;
	pthread_t thread;
	void *result;
	pid_t child;
	int status;

	secret[0] = next_random(&seed);
	secret[1] = next_random(&seed);
	if (count > 2 && write(creat(arguments[2], 0600), &secret, sizeof(secret)) < 0)
		return 1;

	if (pthread_create(&thread, NULL, churn, (void *)1))
		return 1;
	sum = (uintptr_t)churn((void *)2);
	if (pthread_join(thread, &result))
		return 1;

	child = fork();
	if (!child)
		_exit((uintptr_t)churn((void *)3) % 100);
	if (waitpid(child, &status, 0) != child || !WIFEXITED(status))
		return 1;
	printf("sum %" PRIx64 " %d\n", sum ^ (uintptr_t)result, WEXITSTATUS(status));
	return 0;
}
