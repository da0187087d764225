/*
 * `levels COUNT`: the least that can be asked of VMPL0 and of VMPL1, through
 * tests/hostile-module/conduit.c. The third part goes the same way, but switches to no level.
 */
#include <fcntl.h>
#include <stdint.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/mman.h>

#include "check.h"
#include "mark.h"

#define LEVEL_0 0x5600

static int conduit, count;
static uint32_t *message;

static void repeat(int part, int level, const void *request, size_t size, int status_word)
{
	mark(part);
	for (int i = 0; i < count; i++) {
		memcpy(message, request, size);
		CHECK(ioctl(conduit, LEVEL_0 + level, 0) == 0 && message[status_word] == 0);
	}
	mark(PART_NONE);
}

int main(int argc, char **argv)
{
	/* The SVSM core protocol is asked about itself, and the log for its policy. */
	static const uint64_t query[4] = { 6, 1 };
	static const uint32_t policy[16] = { 1 << 16, 1 };

	conduit = open("/proc/conduit", O_RDWR);
	message = mmap(NULL, 4096, PROT_READ | PROT_WRITE, MAP_SHARED, conduit, 0);
	CHECK(argc == 2 && message != MAP_FAILED);
	count = atoi(argv[1]);
	repeat(1, 0, query, sizeof(query), 0);
	repeat(2, 1, policy, sizeof(policy), 5);
	repeat(3, 3, query, sizeof(query), 3);
	return 0;
}
