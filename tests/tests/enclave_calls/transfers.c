#include "transcript.h"

#include <sys/file.h>
#include <sys/ioctl.h>
#include <sys/mman.h>

/* Linux's numbers, which musl's headers lack. */
#define TCGETS2 0x802c542a
#define TCSETS2 0x402c542b
#define TCSETSW2 0x402c542c
#define TCSETSF2 0x402c542d

static void vectors(int fd)
{
	struct iovec two[] = { { buffer, 3 }, { NULL, 0 }, { buffer + 8, 4 } };
	struct iovec empty[] = { { NULL, 0 }, { (void *)1, 0 } };
	struct iovec torn[] = { { "ab", 2 }, { BAD, 2 }, { "cd", 2 } };
	struct iovec negative[] = { { buffer, -1 } }, outside[] = { { buffer, 1 }, { KERNEL, 1 } };

	fresh();
	lseek(fd, 0, SEEK_SET);
	SAME(readv, fd, two, 3);
	SAME(preadv, fd, two, 1, 5);
	SAME(preadv2, fd, two + 2, 1, -1, 0, 0);
	BYTES(buffer, 16);
	SAME(writev, fd, two, 3);
	SAME(pwritev, fd, two, 3, 20);
	SAME(pwritev2, fd, two, 1, 0, 0, RWF_APPEND);
	SAME(writev, fd, empty, 2);
	SAME(writev, fd, BAD, 0);
	SAME(writev, fd, torn, 3);
	SAME(writev, fd, torn + 1, 2);
	SAME(writev, fd, outside, 2);
	SAME(writev, fd, negative, 1);
	SAME(writev, fd, two, 1025);
	SAME(writev, CLOSED, BAD, 1025);
	SAME(readv, fd, BAD, 1);
	SAME(preadv, fd, two, 1, -5);
	SAME(preadv2, fd, two, 1, 0, 0, 1 << 20);
	SAME(pwritev, CLOSED, two, 1, 0);
	SAME(pwritev2, fd, BAD, 1, 0, 0, 0);
	SAME(pread64, fd, fresh(), 64, 0);
	BYTES(buffer, 64);
}

/* More than the window holds. */
static void large(void)
{
	enum { SIZE = (9 << 20) + 5 };
	unsigned *out = malloc(SIZE), *in = malloc(SIZE + 100);
	int fd = file_with("large", "");

	for (unsigned i = 0; i < SIZE / 4; i += 64)
		out[i] = i;
	SAME(pwrite64, fd, out, SIZE, 3);
	lseek(fd, 3, SEEK_SET);
	SAME(read, fd, in, SIZE + 100);
	SHOW(memcmp(in, out, SIZE));
}

void transfers(void)
{
	int fd = file_with("a", "0123456789"), other = file_with("b", ""), ends[2], more[2];
	long from = 2, to = 1;

	SAME(read, fd, fresh(), 4);
	BYTES(buffer, 8);
	SAME(read, fd, BAD, 1);
	SAME(read, fd, "read-only", 1);
	SAME(read, fd, edge - 2, 4);
	BYTES(edge - 2, 2);
	SAME(read, fd, buffer, -1);
	SAME(read, CLOSED, BAD, 1);
	SAME(lseek, fd, 0, SEEK_END);
	SAME(lseek, fd, -99, SEEK_CUR);
	SAME(read, fd, BAD, 1);
	SAME(read, fd, KERNEL, 1);
	SAME(write, fd, "xyz", 3);
	SAME(write, fd, 1, 0);
	SAME(write, fd, 1, 1);
	SAME(write, fd, NULL, 1);
	SAME(write, fd, edge - 2, 4);
	SAME(write, CLOSED, BAD, 1);
	SAME(pwrite64, fd, "A", 1, 1L << 33);
	SAME(pwrite64, fd, "A", 1, -1);
	SAME(pread64, fd, buffer, 1, -1);
	SAME(ftruncate, fd, 12);
	SAME(ftruncate, fd, -1);
	vectors(fd);

	SAME(pipe, ends);
	SAME(pipe2, more, O_NONBLOCK);
	SAME(write, ends[1], edge - 2, 4);
	SAME(sendfile, ends[1], fd, &from, 4);
	SAME(sendfile, ends[1], fd, BAD, 4);
	SAME(read, ends[0], BAD, 4);
	SAME(tee, ends[0], more[1], 3, 0);
	SAME(tee, fd, more[1], 3, 0);
	SAME(splice, ends[0], NULL, other, &to, 9, 0);
	SAME(splice, ends[0], &from, other, NULL, 9, 0);
	SAME(copy_file_range, fd, &from, other, &to, 2, 0);
	SAME(copy_file_range, fd, BAD, other, NULL, 2, 0);
	SHOW(from * 100 + to);
	SAME(read, more[0], fresh(), 9);
	SAME(read, more[0], buffer, 9);
	BYTES(buffer, 4);

	SAME(fsync, fd);
	SAME(fsync, ends[0]);
	SAME(fdatasync, fd);
	SAME(fdatasync, CLOSED);
	SAME(sync, 0);
	SAME(syncfs, fd);
	SAME(syncfs, CLOSED);
	SAME(sync_file_range, fd, 0, 4, SYNC_FILE_RANGE_WRITE);
	SAME(sync_file_range, fd, -1, 4, 0);
	SAME(truncate, "b", 2);
	SAME(truncate, ".", 2);
	SAME(fallocate, other, 0, 0, 5000);
	SAME(fallocate, other, 0, 0, 0);
	SHOW(lseek(other, 0, SEEK_END));
	SAME(fadvise64, fd, 0, 0, POSIX_FADV_RANDOM);
	SAME(fadvise64, ends[0], 0, 0, 0);
	SAME(readahead, fd, 0, 9);
	SAME(readahead, ends[0], 0, 9);
	large();
}

static void locks(int fd)
{
	struct flock lock = { F_WRLCK, SEEK_SET, 1, 2 }, asked = { F_RDLCK };
	int again = open("a", O_RDWR);

	SAME(flock, fd, LOCK_EX);
	SAME(flock, again, LOCK_SH | LOCK_NB);
	SAME(fcntl, fd, F_OFD_SETLK, &lock);
	SAME(fcntl, fd, F_OFD_SETLKW, &lock);
	SAME(fcntl, again, F_GETLK, &asked);
	BYTES(&asked, sizeof(asked));
	SAME(fcntl, again, F_OFD_GETLK, &asked);
	SAME(fcntl, again, F_OFD_GETLK, &lock);
	SAME(fcntl, again, F_SETLK, &lock);
	SAME(fcntl, again, F_SETLK, BAD);
	lock.l_start = 9;
	SAME(fcntl, again, F_SETLKW, &lock);
	close(again);
}

static void commands(int fd, int pipe)
{
	struct f_owner_ex owner = { F_OWNER_PID, getpid() };
	int memory = SAME(memfd_create, "name", MFD_ALLOW_SEALING), on = 1;

	SAME(memfd_create, BAD, 0);
	SAME(fcntl, fd, F_DUPFD, 40);
	SAME(fcntl, fd, F_DUPFD_CLOEXEC, 40);
	SAME(fcntl, 41, F_GETFD);
	SAME(fcntl, 41, F_SETFD, 0);
	SAME(fcntl, fd, F_SETFL, O_APPEND);
	SAME(fcntl, 41, F_GETFL);
	SAME(fcntl, pipe, F_SETOWN, 0);
	SAME(fcntl, pipe, F_GETOWN);
	SAME(fcntl, pipe, F_SETOWN_EX, &owner);
	SAME(fcntl, pipe, F_GETOWN_EX, fresh());
	SHOW(memcmp(buffer, &owner, sizeof(owner)));
	SAME(fcntl, pipe, F_SETSIG, SIGURG);
	SAME(fcntl, pipe, F_GETSIG);
	SAME(fcntl, fd, F_SETLEASE, F_WRLCK);
	SAME(fcntl, fd, F_GETLEASE);
	SAME(fcntl, pipe, F_SETPIPE_SZ, 5000);
	SAME(fcntl, pipe, F_GETPIPE_SZ);
	SAME(fcntl, memory, F_ADD_SEALS, F_SEAL_GROW);
	SAME(fcntl, memory, F_GET_SEALS);
	SAME(fcntl, fd, 9999);
	SAME(fcntl, CLOSED, 9999);
	SAME(ioctl, fd, FIONREAD, fresh());
	BYTES(buffer, 8);
	SAME(ioctl, fd, FIONREAD, BAD);
	SAME(ioctl, pipe, FIONBIO, &on);
	SAME(ioctl, pipe, FIOASYNC, &on);
	SAME(ioctl, pipe, FIOCLEX);
	SAME(ioctl, pipe, FIONCLEX);
	SAME(ioctl, pipe, TCGETS, BAD);
	SAME(ioctl, pipe, 0x1234);
	SAME(ioctl, CLOSED, 0x1234);
}

/* In a session of its own. */
static void terminal(void)
{
	int master = open("/dev/ptmx", O_RDWR | O_NOCTTY), value = 0, tty;
	struct winsize size = { 24, 80 };

	signal(SIGHUP, SIG_IGN);
	VARIES(setsid, 0);
	SAME(setsid, 0);
	SAME(ioctl, master, TIOCSPTLCK, &value);
	SAME(ioctl, master, TIOCGPTN, &value);
	tty = SAME(ioctl, master, TIOCGPTPEER, O_RDWR | O_NOCTTY);
	SAME(ioctl, tty, TIOCSCTTY, 0);
	SAME(ioctl, tty, TCGETS, fresh());
	BYTES(buffer, 48);
	SAME(ioctl, tty, TCSETS, buffer);
	SAME(ioctl, tty, TCSETSW, buffer);
	SAME(ioctl, tty, TCSETSF, buffer);
	SAME(ioctl, tty, TCGETS2, fresh());
	BYTES(buffer, 48);
	SAME(ioctl, tty, TCSETS2, buffer);
	SAME(ioctl, tty, TCSETSW2, buffer);
	SAME(ioctl, tty, TCSETSF2, buffer);
	SAME(ioctl, tty, TCSBRK, 1);
	SAME(ioctl, tty, TCXONC, 1);
	SAME(ioctl, tty, TCFLSH, 2);
	SAME(ioctl, tty, TIOCSWINSZ, &size);
	SAME(ioctl, master, TIOCGWINSZ, fresh());
	SAME(ioctl, tty, TIOCOUTQ, buffer + 12);
	BYTES(buffer, 20);
	SAME(ioctl, tty, TIOCGPGRP, &value);
	SAME(ioctl, tty, TIOCSPGRP, &value);
	SAME(ioctl, tty, TIOCGSID, &value);
	SHOW(value == getpid());
	SAME(ioctl, tty, TIOCNOTTY);
}

void descriptors(void)
{
	static char long_path[5000] = ".";
	long how[] = { O_RDONLY, 0, 0, 0 };
	int fd = SAME(creat, "a", 0600), ends[2];

	SAME(creat, "none/a", 0600);
	SAME(close, fd);
	SAME(close, fd);
	fd = SAME(open, "a", O_RDWR);
	write(fd, "text", 4);
	SAME(open, "a", O_CREAT | O_EXCL, 0600);
	SAME(open, BAD, 0);
	SAME(open, NULL, 0);
	SAME(open, "", 0);
	SAME(open, memset(edge - 3, 'a', 3), 0);
	SAME(open, strcpy(edge - 2, "a"), 0);
	memset(long_path + 1, '/', 4094);
	SAME(open, long_path, 0);
	SAME(open, strcat(long_path, "/"), 0);
	SAME(openat, AT_FDCWD, "a", O_CLOEXEC);
	SAME(openat, CLOSED, "a", 0);
	SAME(openat2, AT_FDCWD, "a", how, 32);
	SAME(openat2, AT_FDCWD, "a", how, 8);
	SAME(openat2, AT_FDCWD, "a", how, 1L << 40);
	SAME(dup, fd);
	SAME(dup, CLOSED);
	SAME(dup2, fd, 5);
	SAME(dup2, fd, fd);
	SAME(dup2, fd, -1);
	SAME(dup3, fd, 30, O_CLOEXEC);
	SAME(dup3, fd, fd, 0);
	SAME(close_range, 5, ~0U, 0);
	SAME(close_range, 6, 5, 0);
	SAME(pipe, BAD);
	SAME(pipe2, ends, -1);
	SAME(pipe2, ends, 0);
	BYTES(ends, 8);
	lseek(fd, 1, SEEK_SET);
	locks(fd);
	commands(fd, ends[0]);
	fflush(stdout);
	if (!fork()) {
		terminal();
		exit(0);
	}
	wait(&fd);
	SHOW(fd);
}
