/* optional NAME...: tries each of these optional calls twice, and prints how it went. */
#include "transcript.h"

#include <linux/capability.h>
#include <linux/fs.h>

static long attempt(const char *name)
{
	unsigned header[2] = { _LINUX_CAPABILITY_VERSION_3 }, sets[6];
	long handle[20] = { 128 };

	if (!strcmp(name, "capget"))
		return syscall(SYS_capget, header, sets);
	if (!strcmp(name, "size"))
		return syscall(SYS_ioctl, open("/tmp", O_RDONLY), FIGETBSZ, sets);
	if (!strcmp(name, "mount"))
		return syscall(SYS_mount, "none", "/tmp/hidden", "tmpfs", 0, NULL) ?:
		       syscall(SYS_umount2, "/tmp/hidden", 0);
	if (!strcmp(name, "handle"))
		return syscall(SYS_name_to_handle_at, AT_FDCWD, "/tmp/hidden", handle, sets, 0) ?:
		       syscall(SYS_open_by_handle_at, open("/tmp", O_RDONLY), handle, O_RDONLY);
	if (!strcmp(name, "priority_of_self"))
		return syscall(SYS_ioprio_set, 1, 0, 0);
	if (!strcmp(name, "priority_of_init"))
		return syscall(SYS_ioprio_set, 1, 1, 0);
	abort();
}

int main(int argc, char **argv)
{
	while (*++argv) {
		attempt(*argv);
		puts(attempt(*argv) < 0 ? strerror(errno) : "done");
	}
}
