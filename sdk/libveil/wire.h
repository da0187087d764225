/*
 * What passes between a library enclave and its caller.
 *
 * The enclave's arguments are WIRE_ARGUMENT and then one stream socket for each of its threads. It
 * greets on the first with an int64_t: zero or a negated errno. Then, on each socket, a request and
 * its input are answered by the entry point's result, as an int64_t, and that much output.
 */
#include <errno.h>
#include <stdbool.h>
#include <stdint.h>
#include <sys/socket.h>

#define WIRE_ARGUMENT "--veil-library-1"

struct request {
	uint64_t size;
	uint64_t room;
	char name[64];
};

static inline bool receive_all(int socket, void *buffer, size_t size)
{
	for (char *next = buffer; size;) {
		ssize_t count = recv(socket, next, size, 0);

		if (count == 0 || (count < 0 && errno != EINTR))
			return false;
		if (count > 0)
			next += count, size -= count;
	}
	return true;
}

/* Sends a header and a body, in one system call if they fit. */
static inline bool send_all(int socket, const void *head, size_t head_size, const void *body,
			    size_t body_size)
{
	struct iovec parts[] = { { (void *)head, head_size }, { (void *)body, body_size } };
	struct msghdr message = { .msg_iov = parts, .msg_iovlen = 2 };

	while (parts[0].iov_len || parts[1].iov_len) {
		ssize_t count = sendmsg(socket, &message, MSG_NOSIGNAL);

		if (count < 0 && errno != EINTR)
			return false;
		for (struct iovec *part = parts; count > 0; part++) {
			size_t sent = (size_t)count < part->iov_len ? (size_t)count : part->iov_len;

			part->iov_base = (char *)part->iov_base + sent;
			part->iov_len -= sent;
			count -= sent;
		}
	}
	return true;
}
