/* The caller's side of a library enclave. It is built for the machine's own C library. */
#define _GNU_SOURCE
#include <pthread.h>
#include <spawn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#include "veil_caller.h"
#include "wire.h"

#define MAX_THREADS 1024
/* What a program from veil-cc exits with if it cannot start its enclave. */
#define STATUS_NO_ENCLAVE 126

struct veil_enclave {
	pid_t process;
	pthread_mutex_t lock;
	pthread_cond_t released;
	/* A stack of the sockets that no call is using. */
	unsigned idle;
	int sockets[];
};

/* The child gets a process group of its own, or Ctrl-C would end it though the caller goes on. */
static int spawn(pid_t *process, const char *path, const int *sockets, unsigned count)
{
	char numbers[count][12], *arguments[count + 3];
	posix_spawn_file_actions_t actions;
	posix_spawnattr_t attributes;
	int error = 0;

	posix_spawn_file_actions_init(&actions);
	posix_spawnattr_init(&attributes);
	posix_spawnattr_setflags(&attributes, POSIX_SPAWN_SETPGROUP);
	arguments[0] = (char *)path;
	arguments[1] = WIRE_ARGUMENT;
	arguments[count + 2] = NULL;
	for (unsigned i = 0; i < count && !error; i++) {
		snprintf(numbers[i], sizeof(numbers[i]), "%d", sockets[i]);
		arguments[i + 2] = numbers[i];
		error = posix_spawn_file_actions_adddup2(&actions, sockets[i], sockets[i]);
	}
	if (!error)
		error = posix_spawn(process, path, &actions, &attributes, arguments, environ);
	posix_spawnattr_destroy(&attributes);
	posix_spawn_file_actions_destroy(&actions);
	return error;
}

static int start(struct veil_enclave *enclave, const char *path, unsigned threads)
{
	int theirs[threads], pair[2], error = 0;

	while (enclave->idle < threads && !error) {
		if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, pair) == 0) {
			theirs[enclave->idle] = pair[1];
			enclave->sockets[enclave->idle++] = pair[0];
		} else {
			error = errno;
		}
	}
	if (!error)
		error = spawn(&enclave->process, path, theirs, threads);
	for (unsigned i = 0; i < enclave->idle; i++)
		close(theirs[i]);
	return error;
}

struct veil_enclave *veil_enclave_create(const char *path, unsigned threads)
{
	struct veil_enclave *enclave;
	int64_t greeting;
	int error, status;

	if (threads == 0 || threads > MAX_THREADS) {
		errno = EINVAL;
		return NULL;
	}
	enclave = calloc(1, sizeof(*enclave) + threads * sizeof(int));
	if (!enclave)
		return NULL;
	pthread_mutex_init(&enclave->lock, NULL);
	pthread_cond_init(&enclave->released, NULL);
	error = start(enclave, path, threads);
	if (error)
		enclave->process = 0;
	else if (receive_all(enclave->sockets[0], &greeting, sizeof(greeting)))
		error = -greeting;
	else
		error = ENOEXEC;
	if (!error)
		return enclave;
	status = veil_enclave_destroy(enclave);
	errno = WIFEXITED(status) && WEXITSTATUS(status) == STATUS_NO_ENCLAVE ? ENODEV : error;
	return NULL;
}

static int64_t exchange(int socket, const struct request *request, const void *in, void *out)
{
	int64_t result;

	errno = 0;
	if (send_all(socket, request, sizeof(*request), in, request->size) &&
	    receive_all(socket, &result, sizeof(result)) &&
	    (result <= 0 || ((uint64_t)result <= request->room && receive_all(socket, out, result))))
		return result;
	result = errno == EFAULT ? -EFAULT : -EPIPE;
	/* Half a message may be left in it. */
	shutdown(socket, SHUT_RDWR);
	return result;
}

ssize_t veil_enclave_call(struct veil_enclave *enclave, const char *entry, const void *in,
			  size_t size, void *out, size_t room)
{
	struct request request = { .size = size, .room = room };
	int socket, cancellation;
	int64_t result;

	if (strlen(entry) >= sizeof(request.name)) {
		errno = ENOSYS;
		return -1;
	}
	strcpy(request.name, entry);

	pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, &cancellation);
	pthread_mutex_lock(&enclave->lock);
	while (!enclave->idle)
		pthread_cond_wait(&enclave->released, &enclave->lock);
	socket = enclave->sockets[--enclave->idle];
	pthread_mutex_unlock(&enclave->lock);

	result = exchange(socket, &request, in, out);

	pthread_mutex_lock(&enclave->lock);
	enclave->sockets[enclave->idle++] = socket;
	pthread_cond_signal(&enclave->released);
	pthread_mutex_unlock(&enclave->lock);
	pthread_setcancelstate(cancellation, NULL);

	if (result >= 0)
		return result;
	errno = -result;
	return -1;
}

int veil_enclave_destroy(struct veil_enclave *enclave)
{
	int status = 0;

	for (unsigned i = 0; i < enclave->idle; i++) {
		/* Closing is not enough if the caller has forked. */
		shutdown(enclave->sockets[i], SHUT_RDWR);
		close(enclave->sockets[i]);
	}
	while (enclave->process && waitpid(enclave->process, &status, 0) < 0 && errno == EINTR)
		;
	pthread_cond_destroy(&enclave->released);
	pthread_mutex_destroy(&enclave->lock);
	free(enclave);
	return status;
}
