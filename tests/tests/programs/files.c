/* Uses the directory that it is given, and prints each result, for comparison with a plain one. */
#define _GNU_SOURCE
#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <sys/file.h>
#include <sys/mman.h>
#include <sys/sendfile.h>
#include <sys/stat.h>
#include <sys/uio.h>
#include <sys/wait.h>
#include <unistd.h>

#define SHOW(call) show(#call, (long)(call))

static char bytes[1 << 20];

static long show(const char *call, long result)
{
	printf("%s = %ld %s\n", call, result, result < 0 ? strerrorname_np(errno) : "");
	return result;
}

static void describe(const char *path)
{
	struct statx extended;
	struct stat status;
	unsigned hash = 0;
	int file = open(path, O_RDONLY);

	for (ssize_t size; (size = read(file, bytes, 70001)) > 0;)
		for (ssize_t i = 0; i < size; i++)
			hash = hash * 31 + bytes[i];
	fstat(file, &status);
	statx(AT_FDCWD, path, 0, STATX_BASIC_STATS, &extended);
	printf("%s: %o %ld %ld %x %d\n", path, status.st_mode, status.st_nlink, status.st_size, hash,
	       extended.stx_ino == status.st_ino && extended.stx_size == status.st_size);
	close(file);
}

static void transfers(void)
{
	struct iovec pieces[] = { { "one ", 4 }, { NULL, 0 }, { "two\n", 4 } };
	int file = SHOW(open("a", O_RDWR | O_CREAT | O_EXCL, 0666));
	off_t offset = 4;

	SHOW(writev(file, pieces, 3));
	SHOW(syscall(1, file, 1, 0));
	SHOW(syscall(1, file, 1, 1));
	SHOW(sendfile(1, file, &offset, 100));
	SHOW(pwrite(file, memset(bytes, 'x', sizeof(bytes)), sizeof(bytes), 5000));
	SHOW(lseek(file, 0, SEEK_CUR));
	SHOW(syscall(0, file, 1, 1));
	SHOW(lseek(file, -1, SEEK_SET));
	SHOW(ftruncate(file, 6000));
	SHOW(fallocate(file, 0, 0, 9000));
	SHOW(fcntl(file, F_SETFL, O_APPEND));
	SHOW(write(file, "end", 3));
	SHOW(lseek(dup(file), 0, SEEK_CUR));
	SHOW(fsync(file));
	SHOW(((char *)mmap(NULL, 9000, PROT_READ, MAP_PRIVATE, file, 4096))[1000]);
	SHOW(write(open("a", O_RDONLY), "x", 1));
	SHOW(read(open("a", O_WRONLY), bytes, 1));
	describe("a");
}

static void names(void)
{
	struct timespec times[2] = { { 1, 2 }, { 3, 4 } };
	struct dirent **entries;
	struct stat status;

	SHOW(mkdir("d", 0777));
	int folder = open("d", O_DIRECTORY), file = openat(folder, "f", O_RDWR | O_CREAT, 0600);

	SHOW(open("a", O_CREAT | O_EXCL, 0));
	SHOW(open("a/", O_RDONLY));
	SHOW(open("d", O_WRONLY));
	SHOW(link("a", "d/b"));
	SHOW(renameat(folder, "b", folder, "../c"));
	SHOW(rmdir("d"));
	SHOW(chmod("c", 0751));
	SHOW(utimensat(AT_FDCWD, "c", times, 0) ?: stat("a", &status) ?: status.st_mtime);
	SHOW(unlink("d/f"));
	SHOW(write(file, "kept", 4));
	SHOW(pread(file, bytes, 100, 1));
	SHOW(fchdir(folder) ?: access("../c", X_OK) ?: chdir(".."));
	for (int i = scandir(".", &entries, NULL, alphasort); i--;)
		printf("%s %d\n", entries[i]->d_name, entries[i]->d_type);
	describe("c");
}

static void processes(void)
{
	struct flock lock = { .l_type = F_WRLCK, .l_len = 1 };
	int file = open("shared", O_RDWR | O_CREAT, 0600), other = open("shared", O_RDWR);

	SHOW(flock(file, LOCK_EX));
	SHOW(flock(other, LOCK_EX | LOCK_NB));
	SHOW(flock(file, LOCK_UN));
	SHOW(fcntl(file, F_SETLK, &lock));
	for (int i = 0; i < 3; i++) {
		if (fork())
			continue;
		int is_refused = fcntl(other, F_SETLK, &lock) < 0;

		for (int j = 0; j < 20; j++)
			is_refused &= write(file, "0123456789", 10) == 10;
		_exit(is_refused);
	}
	for (int status; wait(&status) > 0;)
		SHOW(WEXITSTATUS(status));
	SHOW(lseek(file, 0, SEEK_CUR));
	describe("shared");
}

static void links_and_copies(void)
{
	int from = open("a", O_RDONLY), to = open("copy", O_RDWR | O_CREAT, 0600), folder = open("d", O_DIRECTORY);

	SHOW(symlink("../a", "d/up") ?: symlink("d", "down"));
	SHOW(readlink("down/up", bytes, 100));
	SHOW(open("d/up", O_RDONLY | O_NOFOLLOW));
	describe("down/up");
	SHOW(copy_file_range(from, &(off_t){ 2 }, to, NULL, 7000, 0));
	SHOW(sendfile(to, from, NULL, 5));
	SHOW(renameat2(AT_FDCWD, "copy", AT_FDCWD, "down", RENAME_EXCHANGE));
	describe("down");
	SHOW(flock(folder, LOCK_EX) ?: flock(open("d", O_DIRECTORY), LOCK_SH | LOCK_NB));
}

static char *map(int file)
{
	return mmap(NULL, 100000, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
}

/* Each description after an unmapping shows what has been stored. */
static void mappings(void)
{
	int file = open("mapped", O_RDWR | O_CREAT, 0600);
	char *memory = map(file);

	SHOW(ftruncate(file, 100000) ?: pwrite(file, "a", 1, 70000));
	SHOW(memory[70000]);
	SHOW(pwrite(file, "b", 1, 70000) ? memory[70000] : 0);
	memory[70000] = 'a';
	describe("mapped");
	SHOW(munmap(memory, 100000));
	describe("mapped");

	memory = map(file);
	SHOW(memory[70000]);
	SHOW(ftruncate(file, 0) ?: ftruncate(file, 100000));
	memory[70000] = 'a';
	SHOW(msync(memory, 100000, MS_SYNC) ?: munmap(memory, 100000));
	describe("mapped");

	if (!fork()) {
		memset(map(file), 'k', 60000);
		raise(SIGKILL);
	}
	wait(NULL);
	SHOW(ftruncate(file, 5000) ?: pwrite(file, "later", 5, 30000));
	describe("mapped");
	SHOW(fsync(file));
	describe("mapped");
}

int main(int count, char **arguments)
{
	setbuf(stdout, NULL);
	umask(027);
	if (count != 2 || chdir(arguments[1]))
		return 1;
	transfers();
	names();
	processes();
	links_and_copies();
	mappings();
	return 0;
}
