/* What processes share: it stays inside an enclave, and must behave as Linux's does. */

#include "cases.h"

#include <poll.h>
#include <sys/epoll.h>
#include <sys/sem.h>
#include <sys/socket.h>
#include <sys/un.h>

static int says(int file, const char *text)
{
	char got[64];
	size_t size = strlen(text);

	return read(file, got, size) == size && !memcmp(got, text, size);
}

/* Sends `file` if it is not negative, and otherwise receives one. */
static int pass(int socket, int file)
{
	_Alignas(struct cmsghdr) char control[CMSG_SPACE(sizeof(file))] = { 0 }, byte = 0;
	struct msghdr message = { .msg_iov = &(struct iovec){ &byte, 1 }, .msg_iovlen = 1,
				  .msg_control = control, .msg_controllen = sizeof(control) };
	struct cmsghdr *header = CMSG_FIRSTHDR(&message);

	header->cmsg_len = CMSG_LEN(sizeof(file));
	header->cmsg_level = SOL_SOCKET;
	header->cmsg_type = SCM_RIGHTS;
	memcpy(CMSG_DATA(header), &file, sizeof(file));
	CHECK((file < 0 ? recvmsg(socket, &message, 0) : sendmsg(socket, &message, 0)) == 1);
	memcpy(&file, CMSG_DATA(header), sizeof(file));
	return file;
}

CASE(channels_work_with_poll_and_epoll_and_can_be_passed)
{
	int pair[2], ends[2], poller = epoll_create1(0), passed;
	struct epoll_event event = { EPOLLIN | EPOLLET, { .u64 = 7 } };
	pid_t child;

	CHECK(!socketpair(AF_UNIX, SOCK_STREAM, 0, pair));
	if (!(child = fork())) {
		CHECK(!pipe(ends) && pass(pair[1], ends[0]) >= 0 && says(pair[1], "go"));
		CHECK(write(ends[1], "data", 4) == 4);
		raise(SIGKILL);
	}
	passed = pass(pair[0], -1);
	CHECK(!poll(&(struct pollfd){ passed, POLLIN }, 1, 0));
	CHECK(!epoll_ctl(poller, EPOLL_CTL_ADD, passed, &event) && write(pair[0], "go", 2) == 2);
	CHECK(epoll_wait(poller, &event, 1, -1) == 1 && event.data.u64 == 7 && says(passed, "data"));
	CHECK(!read(passed, &event, 1) && WIFSIGNALED(status_of(child)));
}

CASE(splice_and_tee_move_all_that_fits)
{
	static char bytes[40000], got[sizeof(bytes)];
	struct iovec too_much = { aligned_alloc(PAGE, 32 * PAGE), 32 * PAGE };
	int first[2], second[2], third[2];

	for (size_t i = 0; i < sizeof(bytes); i++)
		bytes[i] = i % 251;
	CHECK(!pipe(first) && !pipe(second) && !pipe(third));
	CHECK(write(first[1], bytes, sizeof(bytes)) == sizeof(bytes));
	CHECK(tee(first[0], second[1], 1 << 16, 0) == sizeof(bytes));
	CHECK(splice(first[0], NULL, third[1], NULL, 1 << 16, 0) == sizeof(bytes));
	CHECK(read(second[0], got, sizeof(got)) == sizeof(got) && !memcmp(got, bytes, sizeof(got)));
	CHECK(read(third[0], got, sizeof(got)) == sizeof(got) && !memcmp(got, bytes, sizeof(got)));
	CHECK(vmsplice(first[1], &too_much, 1, 0) == 16 * PAGE);
}

CASE(writers_that_are_killed_tear_no_record)
{
	long record[64], last[4] = { 0 };
	pid_t writers[4];
	int ends[2];

	CHECK(!pipe(ends));
	for (int i = 0; i < 4; i++) {
		if ((writers[i] = fork()))
			continue;
		for (long count = 1;; count++) {
			for (int at = 0; at < 64; at++)
				record[at] = 4 * count + i;
			CHECK(write(ends[1], record, sizeof(record)) == sizeof(record));
		}
	}
	close(ends[1]);
	for (long count = 1, size; (size = read(ends[0], record, sizeof(record))); count++) {
		CHECK(size == sizeof(record) && record[63] == record[0]);
		CHECK(record[0] / 4 == ++last[record[0] % 4]);
		if (count % 300 == 0 && count <= 1200)
			CHECK(!kill(writers[count / 300 - 1], SIGKILL));
	}
}

CASE(pipes_go_on_working_in_another_program)
{
	int input[2], output[2];
	pid_t child;

	/* The first words are on their way before the other program has the pipe. */
	CHECK(!pipe2(input, O_CLOEXEC) && !pipe2(output, O_CLOEXEC));
	CHECK(write(input[1], "early", 5) == 5);
	if (!(child = fork())) {
		CHECK(dup2(input[0], 0) == 0 && dup2(output[1], 1) == 1 && write(1, "own", 3) == 3);
		CHECK(execlp("cat", "cat", NULL) != -1);
	}
	CHECK(!close(input[0]) && !close(output[1]) && says(output[0], "own") && says(output[0], "early"));
	CHECK(write(input[1], "late", 4) == 4 && !close(input[1]) && says(output[0], "late"));
	CHECK(!read(output[0], input, 1) && !status_of(child));
}

CASE(a_memfd_goes_on_working_after_it_has_crossed_a_named_socket)
{
	struct sockaddr_un address = { AF_UNIX };
	int file = memfd_create("m", MFD_ALLOW_SEALING), named = socket(AF_UNIX, SOCK_DGRAM, 0), passed;
	char *memory;

	sprintf(address.sun_path + 1, "%d", getpid());
	CHECK(!bind(named, (void *)&address, sizeof(address)) && !connect(named, (void *)&address, sizeof(address)));
	CHECK(!ftruncate(file, 64 * PAGE) && !fcntl(file, F_ADD_SEALS, F_SEAL_SHRINK));
	FAILS(ftruncate(file, 0), EPERM);
	CHECK((memory = mmap(NULL, 64 * PAGE, READ_WRITE, MAP_SHARED, file, 0)) != MAP_FAILED);
	strcpy(memory + 40 * PAGE, "before");
	pass(named, file);
	passed = pass(named, -1);
	strcpy(memory, "after");
	CHECK(says(passed, "after") && lseek(file, 40 * PAGE, SEEK_SET) > 0 && says(passed, "before"));
	CHECK(fcntl(passed, F_GET_SEALS) == F_SEAL_SHRINK);
}

CASE(named_memory_and_semaphores_are_shared_with_children)
{
	int set = semget(IPC_PRIVATE, 2, 0600), file = shm_open("/case", O_CREAT | O_EXCL | O_RDWR, 0600);
	unsigned short values[2];
	char *memory;
	pid_t child;

	CHECK(set >= 0 && !ftruncate(file, PAGE));
	if (!(child = fork())) {
		memory = mmap(NULL, PAGE, READ_WRITE, MAP_SHARED, shm_open("/case", O_RDWR, 0), 0);
		strcpy(memory, "child");
		CHECK(!semop(set, (struct sembuf[]){ { 0, 1, 0 }, { 1, 5, SEM_UNDO } }, 2));
		pause();
	}
	CHECK(!semop(set, &(struct sembuf){ 0, -1, 0 }, 1) && says(file, "child"));
	CHECK(!semctl(set, 0, GETALL, values) && values[0] == 0 && values[1] == 5);
	CHECK(!kill(child, SIGKILL) && !semop(set, &(struct sembuf){ 1, 0, 0 }, 1));
	CHECK(!shm_unlink("/case") && !semctl(set, 0, IPC_RMID));
	FAILS(shm_open("/case", O_RDWR, 0), ENOENT);
}

/* Leaves a note in /dev/shm, which only a program that uses Linux's shows to others. */
CASE(leaves_a_note_in_shared_memory)
{
	CHECK(write(shm_open("/note", O_CREAT | O_RDWR, 0600), "note", 4) == 4);
}
