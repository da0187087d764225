/* `modules FILE NAME COUNT` loads a module as the first part, and unloads it as the second. */
#include <fcntl.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "check.h"
#include "mark.h"

int main(int argc, char **argv)
{
	int file;

	CHECK(argc == 4 && (file = open(argv[1], O_RDONLY)) >= 0);
	for (int left = atoi(argv[3]); left > 0; left--) {
		mark(1);
		CHECK(syscall(SYS_finit_module, file, "", 0) == 0);
		mark(PART_NONE);
		/* Unloading waits for a tick of 10 ms. Else a faster load would mean a longer wait. */
		usleep(left % 10 * 1000);
		mark(2);
		CHECK(syscall(SYS_delete_module, argv[2], 0) == 0);
		mark(PART_NONE);
	}
	return 0;
}
