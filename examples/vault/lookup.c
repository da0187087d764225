/*
 * Looks up each line of standard input in a table, with two threads. In a vault, the table's owner
 * learns neither the questions nor the answers. It is an ordinary program: docs/vault.md runs it.
 *
 * The table is sorted lines of 64 bytes, each of which starts with a key of 15 bytes.
 */
#include <fcntl.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>

#define ROW_SIZE 64
#define KEY_SIZE 15
#define MAX_QUESTIONS 1000

static const char *table;
static size_t rows, count;
static char questions[MAX_QUESTIONS][ROW_SIZE];
static const char *answers[MAX_QUESTIONS];

static int compare(const void *key, const void *row)
{
	return memcmp(key, row, KEY_SIZE);
}

static void *answer_every_other(void *first)
{
	for (size_t i = (size_t)first; i < count; i += 2)
		answers[i] = bsearch(questions[i], table, rows, ROW_SIZE, compare);
	return NULL;
}

int main(int argc, char **argv)
{
	int file = argc == 2 ? open(argv[1], O_RDONLY) : -1, missing = 0;
	struct stat status;
	pthread_t helper;

	if (file < 0 || fstat(file, &status))
		return 2;
	table = mmap(NULL, status.st_size, PROT_READ, MAP_SHARED, file, 0);
	rows = status.st_size / ROW_SIZE;
	while (count < MAX_QUESTIONS && fgets(questions[count], ROW_SIZE, stdin))
		count++;

	if (table == MAP_FAILED || pthread_create(&helper, NULL, answer_every_other, (void *)1))
		return 2;
	answer_every_other(0);
	pthread_join(helper, NULL);

	for (size_t i = 0; i < count; i++) {
		if (answers[i])
			fwrite(answers[i], ROW_SIZE, 1, stdout);
		else
			missing = 1;
	}
	return missing;
}
