/*
 * Keeps a note that only this very program can read again.
 *
 *     veil-cc notebook.c -o notebook
 *     ./notebook FILE 'a note'     # seals it into FILE
 *     ./notebook FILE              # prints it
 */
#include <err.h>
#include <stdio.h>
#include <string.h>
#include <veil.h>

static char note[4096], sealed[sizeof(note) + VEIL_SEAL_OVERHEAD];

static void store(const char *path, const char *text)
{
	ssize_t size = veil_seal(0, text, strlen(text), sealed, sizeof(sealed));
	FILE *file;

	if (size < 0)
		err(1, "cannot seal");
	file = fopen(path, "w");
	if (!file || fwrite(sealed, size, 1, file) != 1 || fclose(file))
		err(1, "cannot write %s", path);
}

static void show(const char *path)
{
	FILE *file = fopen(path, "r");
	ssize_t size;

	if (!file)
		err(1, "cannot read %s", path);
	size = veil_unseal(sealed, fread(sealed, 1, sizeof(sealed), file), note, sizeof(note));
	if (size < 0)
		err(1, "cannot unseal %s", path);
	printf("%.*s\n", (int)size, note);
}

int main(int count, char **arguments)
{
	if (count == 3)
		store(arguments[1], arguments[2]);
	else if (count == 2)
		show(arguments[1]);
	else
		errx(2, "usage: notebook FILE [NOTE]");
	return 0;
}
