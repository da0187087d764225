/* `runtime map FILE` maps a file and reads a page. `runtime write FILE MIB` and `runtime read FILE` stream one. */
#include <fcntl.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "check.h"
#include "mark.h"

#define PIECE (256 << 10)

static char piece[PIECE];

static void map(const char *path)
{
	int file = open(path, O_RDONLY);
	off_t size = lseek(file, 0, SEEK_END);
	volatile char *memory = mmap(NULL, size, PROT_READ, MAP_PRIVATE, file, 0);

	CHECK(memory != MAP_FAILED && !memory[size / 2]);
}

int main(int count, char **arguments)
{
	int file;

	if (!strcmp(arguments[1], "map")) {
		mark(PART_WORK);
		map(arguments[2]);
	} else {
		CHECK((file = open(arguments[2], count > 3 ? O_CREAT | O_TRUNC | O_WRONLY : O_RDONLY, 0600)) >= 0);
		mark(PART_WORK);
		for (long left = count > 3 ? atol(arguments[3]) << 20 : 0; left; left -= PIECE)
			CHECK(write(file, piece, PIECE) == PIECE);
		while (count == 3 && read(file, piece, PIECE) > 0)
			;
	}
	mark(PART_END);
	return 0;
}
