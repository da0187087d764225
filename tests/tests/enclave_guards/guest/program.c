/* An ordinary program, for veil-cc: `program MODE NUMBER`. */
#include <pthread.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#define WORDS_IN_A_PAGE 512

static uint64_t next_random(uint64_t *state)
{
	*state ^= *state << 13;
	*state ^= *state >> 7;
	*state ^= *state << 17;
	return *state;
}

/* Has a secret in its data, heap and stack until its input ends. No file holds that secret. */
static int keep_secret(uint64_t seed)
{
	static volatile uint64_t data[3];
	volatile uint64_t stack[3], *heap = malloc(sizeof(data));
	char byte;

	for (int i = 0; i < 3; i++)
		data[i] = stack[i] = heap[i] = next_random(&seed);
	printf("%d %p\n", getpid(), (void *)data);
	fflush(stdout);
	if (read(0, &byte, 1) > 0)
		abort();
	return data[2] != seed || stack[2] != seed || heap[2] != seed;
}

/* Writes a word of each page, and then reads them all. */
static int use_heap(uint64_t megabytes)
{
	size_t words = megabytes << 17;
	volatile uint64_t *heap = malloc(words * sizeof(*heap));
	uint64_t written = 1, expected = 1;

	for (size_t i = 0; i < words; i += WORDS_IN_A_PAGE + 1)
		heap[i] = next_random(&written);
	for (size_t i = 0; i < words; i += WORDS_IN_A_PAGE + 1) {
		if (heap[i] != next_random(&expected))
			return 1;
	}
	free((void *)heap);
	return 0;
}

static void *work_for_ever(void *forks)
{
	while (!use_heap(1)) {
		pid_t child = forks ? fork() : -1;

		if (!child)
			_exit(0);
		if (forks && waitpid(child, NULL, 0) != child)
			break;
		if (write(1, ".", 1) != 1)
			break;
	}
	abort();
}

int main(int count, char **arguments)
{
	uint64_t number = strtoull(arguments[2], NULL, 0);
	pthread_t thread;

	if (!strcmp(arguments[1], "secret"))
		return keep_secret(number);
	if (!strcmp(arguments[1], "heap"))
		return use_heap(number);

	pthread_create(&thread, NULL, work_for_ever, NULL);
	work_for_ever(&thread);
}
