/*
 * With -DPLUGIN, a library that has no code. Otherwise a program: "load PATH" prints a library's
 * number, and "map PATH" reads a file and then prints it from a mapping.
 */
#ifdef PLUGIN
const int number = 13;
#else
#include <dlfcn.h>
#include <fcntl.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

int main(int count, char **arguments)
{
	if (!strcmp(arguments[1], "map")) {
		char start[960];
		int file = open(arguments[2], O_RDONLY), size = read(file, start, sizeof(start));

		return write(1, mmap(NULL, size, PROT_READ, MAP_PRIVATE, file, 0), size) != size;
	}
	void *library = dlopen(arguments[2], RTLD_NOW);

	return !library || printf("%d\n", *(int *)dlsym(library, "number")) < 0;
}
#endif
