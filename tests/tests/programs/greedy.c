/* "threads" prints how many of 8 more threads it could start. "memory" uses 12 MiB. */
#include <pthread.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

static volatile char memory[12 << 20];

static void *idle(void *unused)
{
	pause();
	return NULL;
}

int main(int count, char **arguments)
{
	pthread_t thread;
	int taken = 0;

	if (!strcmp(arguments[1], "threads"))
		while (taken < 8 && !pthread_create(&thread, NULL, idle, NULL))
			taken++;
	else
		for (; taken < sizeof(memory); taken += 4096)
			memory[taken] = 1;
	return printf("%d\n", taken) < 0;
}
