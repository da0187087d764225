/* `timed PROGRAM ARGS...` runs it between two marks. `timed -PART` only makes a mark. */
#include <sys/reboot.h>
#include <sys/wait.h>
#include <unistd.h>

#include "check.h"
#include "mark.h"

int main(int count, char **arguments)
{
	int status;

	/* As the first process, it marks the end of the boot. */
	if (getpid() == 1) {
		mark(PART_NONE);
		CHECK(reboot(RB_POWER_OFF) == 0);
	}
	CHECK(count > 1);
	if (arguments[1][0] == '-') {
		mark(atoi(arguments[1] + 1));
		return 0;
	}
	mark(PART_START);
	if (fork() == 0)
		CHECK(execvp(arguments[1], arguments + 1) == 0);
	CHECK(wait(&status) > 0);
	mark(PART_NONE);
	return status != 0;
}
