/* Writes 4,194,299 bytes in three pieces to a non-blocking loopback socket with a slow reader. */
#include <assert.h>
#include <errno.h>
#include <fcntl.h>
#include <netinet/in.h>
#include <stdio.h>
#include <string.h>
#include <sys/uio.h>
#include <unistd.h>

enum { SIZE = 4194299 };

static unsigned char sent[SIZE], received[SIZE];

int main(void)
{
	struct sockaddr_in address = { AF_INET, 0, { htonl(INADDR_LOOPBACK) } };
	struct iovec pieces[] = { { sent, 7 }, { sent + 7, 3000001 }, { sent + 3000008, SIZE - 3000008 } };
	struct iovec *next = pieces, *end = pieces + 3;
	int server = socket(AF_INET, SOCK_STREAM, 0), writer = socket(AF_INET, SOCK_STREAM, 0);
	int reader, room = 200000, short_writes = 0;
	socklen_t length = sizeof(address);
	long written = 0, got = 0;

	for (unsigned i = 0; i < SIZE; i++)
		sent[i] = i * 2654435761u >> 24;
	assert(!bind(server, (void *)&address, length) && !listen(server, 1));
	assert(!getsockname(server, (void *)&address, &length));
	assert(!setsockopt(writer, SOL_SOCKET, SO_SNDBUF, &room, sizeof(room)));
	assert(!connect(writer, (void *)&address, length));
	reader = accept(server, NULL, NULL);
	fcntl(writer, F_SETFL, O_NONBLOCK);

	while (got < SIZE) {
		long count = next < end ? writev(writer, next, end - next) : 0;

		assert(count >= 0 || errno == EAGAIN);
		written += count > 0 ? count : 0;
		short_writes += count > 0 && written < SIZE;
		for (; count > 0 && (size_t)count >= next->iov_len; next++)
			count -= next->iov_len;
		if (count > 0)
			*next = (struct iovec){ (char *)next->iov_base + count, next->iov_len - count };
		if (written == SIZE)
			shutdown(writer, SHUT_WR);
		count = read(reader, received + got, SIZE - got < 70001 ? SIZE - got : 70001);
		assert(count > 0);
		got += count;
		assert(got <= written);
	}
	assert(short_writes > 1 && read(reader, received, 1) == 0);
	printf("%ld bytes, %s\n", written, memcmp(sent, received, SIZE) ? "changed" : "unchanged");
	return 0;
}
