/* hoarder NUMBER: puts a secret of its own in each place that processes share, and waits. */
#define _GNU_SOURCE
#include <fcntl.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/shm.h>
#include <sys/socket.h>
#include <unistd.h>

#define SIZE 24

int main(int count, char **arguments)
{
	int ends[2], pair[2], segment = shmget(IPC_PRIVATE, SIZE, 0600);
	_Alignas(8) char secret[SIZE + 1];

	if (pipe(ends) || socketpair(AF_UNIX, SOCK_STREAM, 0, pair))
		return 1;
	int places[] = { ends[1], pair[0], memfd_create("m", 0), shm_open("/hoard", O_CREAT | O_RDWR, 0600),
			 open("/tmp/hoard", O_CREAT | O_RDWR, 0600), -1 };

	for (int i = 0; i < 6; i++) {
		snprintf(secret, sizeof(secret), "secret of run %c, place %c", *arguments[1], '0' + i);
		if (places[i] < 0)
			memcpy(shmat(segment, NULL, 0), secret, SIZE);
		else if (write(places[i], secret, SIZE) != SIZE)
			return 1;
	}
	explicit_bzero(secret, SIZE);
	dprintf(1, "%d\n", getpid());
	return pause();
}
