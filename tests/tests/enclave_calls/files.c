#include "transcript.h"

#include <dirent.h>
#include <sys/inotify.h>
#include <sys/statfs.h>

static void show_file(const char *path)
{
	struct stat it;

	lstat(path, &it);
	printf("  %s: %o %d:%d %ld links, %ld bytes\n", path, it.st_mode, it.st_uid, it.st_gid,
	       (long)it.st_nlink, it.st_size);
}

static void show_times(const char *path)
{
	struct stat it;

	lstat(path, &it);
	BYTES(&it.st_atim, 32);
}

static void attributes(int fd)
{
	struct stat it, again;
	long times[] = { 1, 2, 3, 4 }, omitting[] = { -7, UTIME_OMIT, 9, 9 };

	SAME(stat, "link", &it);
	SAME(fstat, fd, &again);
	SHOW(memcmp(&it, &again, sizeof(it)));
	SAME(lstat, "link", &it);
	SAME(newfstatat, AT_FDCWD, "link", &again, AT_SYMLINK_NOFOLLOW);
	SHOW(it.st_mode + again.st_size);
	SAME(stat, "none", BAD);
	SAME(stat, "a", BAD);
	SAME(stat, "a", edge - 8);
	SAME(fstat, fd, NULL);
	SAME(lstat, "a/b", &it);
	SAME(newfstatat, fd, "", &it, -1);
	SAME(statx, fd, "", AT_EMPTY_PATH, 0x7ff, fresh());
	BYTES(buffer + 40, 8);
	BYTES(buffer + 250, 10);
	SAME(statx, fd, "", 0, 0, buffer);
	SAME(statfs, ".", fresh());
	SAME(fstatfs, fd, buffer + 128);
	BYTES(buffer, 16);
	BYTES(buffer + 240, 12);
	SAME(statfs, "none", buffer);
	SAME(fstatfs, fd, BAD);
	SAME(access, "a", R_OK);
	SAME(access, "a", X_OK);
	SAME(faccessat, AT_FDCWD, "a", W_OK);
	SAME(faccessat, AT_FDCWD, "a", 64);
	SAME(faccessat2, AT_FDCWD, "a", F_OK, AT_EACCESS);
	SAME(faccessat2, AT_FDCWD, "a", F_OK, 1);

	SAME(chmod, "link", 0601);
	SAME(chown, "link", 1, 2);
	SAME(lchown, "link", 3, 4);
	show_file("a");
	show_file("link");
	SAME(fchmod, fd, 0602);
	SAME(fchown, fd, 5, -1);
	show_file("a");
	SAME(fchmodat, AT_FDCWD, "a", 0603);
	SAME(fchownat, fd, "", 0, 0, AT_EMPTY_PATH);
	show_file("a");
	SAME(fchmodat2, AT_FDCWD, "a", 0604, AT_SYMLINK_NOFOLLOW);
	SAME(fchmodat2, AT_FDCWD, "link", 0604, AT_SYMLINK_NOFOLLOW);
	SAME(chmod, BAD, 0);
	SAME(fchmod, CLOSED, 0);
	SAME(fchmodat, fd, "a", 0);
	SAME(chown, "none", 0, 0);
	SAME(lchown, "none", 0, 0);
	SAME(fchown, CLOSED, 0, 0);
	SAME(fchownat, fd, "", 0, 0, 1);

	SAME(utime, "a", times);
	show_times("a");
	SAME(utimes, "a", times);
	show_times("a");
	SAME(futimesat, AT_FDCWD, "a", times);
	SAME(utimensat, fd, NULL, omitting, 0);
	show_times("a");
	SAME(utimensat, AT_FDCWD, "link", times, AT_SYMLINK_NOFOLLOW);
	show_times("link");
	SAME(utime, "a", BAD);
	SAME(utimes, "a", omitting);
	SAME(futimesat, CLOSED, "a", NULL);
	SAME(utimensat, AT_FDCWD, "a", BAD, 0);
}

static void extended_attributes(int fd)
{
	SAME(setxattr, "a", "user.a", "one", 3, 0);
	SAME(lsetxattr, "a", "user.b", "", 0, 0);
	SAME(fsetxattr, fd, "user.c", "three", 5, 0);
	SAME(setxattr, "a", "user.a", buffer, 1L << 40, 0);
	SAME(lsetxattr, "link", "user.a", "x", 1, 0);
	SAME(fsetxattr, fd, "user.a", BAD, 1, 0);
	SAME(getxattr, "a", "user.a", NULL, 0);
	SAME(getxattr, "a", "user.a", buffer, 2);
	SAME(lgetxattr, "a", "user.a", fresh(), 9);
	SAME(lgetxattr, "a", "user.z", buffer, 9);
	SAME(fgetxattr, fd, "user.c", buffer + 4, 9);
	SAME(fgetxattr, fd, "user.c", BAD, 9);
	BYTES(buffer, 12);
	SAME(listxattr, "a", NULL, 0);
	SAME(listxattr, "a", buffer, 3);
	SAME(llistxattr, "link", buffer, 99);
	SAME(llistxattr, "none", buffer, 99);
	SAME(flistxattr, fd, fresh(), 99);
	SAME(flistxattr, fd, BAD, 99);
	BYTES(buffer, 24);
	SAME(removexattr, "a", "user.a");
	SAME(removexattr, "a", "user.a");
	SAME(lremovexattr, "a", "user.b");
	SAME(lremovexattr, "a", BAD);
	SAME(fremovexattr, fd, "user.c");
	SAME(fremovexattr, fd, "");
}

static void listing(int directory)
{
	long size;

	SAME(getdents64, directory, buffer, 8);
	SAME(getdents64, directory, BAD, 99);
	SAME(getdents64, directory, edge - 30, 99);
	size = SAME(getdents64, directory, fresh(), sizeof(buffer));
	for (char *at = buffer; at < buffer + size; at += ((struct dirent *)at)->d_reclen)
		printf("  %s %d\n", ((struct dirent *)at)->d_name, ((struct dirent *)at)->d_type);
	SAME(getdents64, directory, buffer, 99);
}

static void names(void)
{
	int watcher = SAME(inotify_init1, IN_NONBLOCK), directory;

	SAME(inotify_init, 0);
	SAME(inotify_init1, 1);
	SAME(inotify_add_watch, watcher, ".", IN_CREATE);
	SAME(inotify_add_watch, watcher, "none", IN_CREATE);
	SAME(mkdir, "d", 0777);
	SAME(read, watcher, fresh(), 99);
	BYTES(buffer, 36);
	SAME(inotify_rm_watch, watcher, 1);
	SAME(inotify_rm_watch, watcher, 1);
	directory = open("d", O_DIRECTORY);
	SAME(mkdir, "d", 0777);
	SAME(mkdirat, directory, "e", 0700);
	SAME(mkdirat, CLOSED, "e", 0700);
	SAME(mknod, "d/fifo", S_IFIFO | 0666, 0);
	SAME(mknod, "d/odd", S_IFMT, 0);
	SAME(mknodat, directory, "plain", S_IFREG | 0666, 0);
	SAME(mknodat, directory, "plain", S_IFREG, 0);
	SAME(link, "a", "d/hard");
	SAME(link, "a", BAD);
	SAME(linkat, directory, "hard", directory, "harder", 0);
	SAME(linkat, directory, "e", directory, "f", 0);
	SAME(symlinkat, "target", directory, "soft");
	SAME(symlinkat, "", directory, "empty");
	SAME(readlink, "d/soft", fresh(), 3);
	SAME(readlinkat, directory, "soft", buffer + 4, 99);
	BYTES(buffer, 12);
	SAME(readlink, "d/soft", buffer, -1);
	SAME(readlink, "d/soft", edge - 6, 99);
	SAME(readlinkat, directory, "soft", edge - 5, 99);
	SAME(rename, "d/harder", "d/moved");
	SAME(rename, BAD, "none/a");
	SAME(renameat, directory, "moved", AT_FDCWD, "b");
	SAME(renameat, directory, "e", AT_FDCWD, "b");
	SAME(renameat2, directory, "fifo", directory, "plain", RENAME_EXCHANGE);
	SAME(renameat2, directory, "fifo", directory, "plain", RENAME_NOREPLACE);
	show_file("d/plain");
	show_file("b");
	listing(directory);
	SAME(unlink, "b");
	SAME(unlink, "d");
	SAME(unlinkat, directory, "soft", 0);
	SAME(unlinkat, directory, "hard", AT_REMOVEDIR);
	SAME(rmdir, "d/e");
	SAME(rmdir, "d");
	SAME(fchdir, directory);
	SAME(fchdir, 1);
	SAME(getcwd, fresh(), 99);
	BYTES(buffer, 24);
	SAME(getcwd, buffer, 2);
	SAME(getcwd, BAD, 99);
	SAME(chdir, "..");
	SAME(chdir, "a");
}

void files(void)
{
	int fd = file_with("a", "text");

	SAME(umask, 027);
	SAME(symlink, "a", "link");
	SAME(symlink, "a", "link");
	attributes(fd);
	extended_attributes(fd);
	names();
}
