/* The main function of a library enclave. */
#include <fcntl.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <veil_library.h>

#include "wire.h"

/* As much as a first thread has, so that it does not matter which thread takes a call. */
#define STACK_SIZE (8 << 20)

_Static_assert(sizeof((struct request){ 0 }.name) == VEIL_MAX_ENTRY_NAME + 1, "");

/* The linker defines these, unless there is no VEIL_ENTRY. */
extern const struct veil_entry __start_veil_entries[], __stop_veil_entries[];

static int64_t dispatch(const struct request *request, const void *in, void *out)
{
	for (const struct veil_entry *it = __start_veil_entries; it < __stop_veil_entries; it++) {
		if (strncmp(it->name, request->name, sizeof(request->name)) == 0) {
			ssize_t result = it->function(in, request->size, out, request->room);

			return result > 0 && (size_t)result > request->room ? -ERANGE : result;
		}
	}
	return -ENOSYS;
}

static bool skip(int socket, uint64_t size)
{
	char ignored[4096];

	for (; size > sizeof(ignored); size -= sizeof(ignored))
		if (!receive_all(socket, ignored, sizeof(ignored)))
			return false;
	return receive_all(socket, ignored, size);
}

static bool answer(int socket, const struct request *request)
{
	void *in = malloc(request->size), *out = calloc(1, request->room);
	bool connected = in ? receive_all(socket, in, request->size) : skip(socket, request->size);

	if (connected) {
		int64_t result = in && out ? dispatch(request, in, out) : -ENOMEM;

		connected = send_all(socket, &result, sizeof(result), out, result > 0 ? result : 0);
	}
	free(in);
	free(out);
	return connected;
}

static void *serve(void *number)
{
	int socket = atoi(number);
	struct request request;

	while (receive_all(socket, &request, sizeof(request)) && answer(socket, &request))
		;
	return NULL;
}

int main(int count, char **arguments)
{
	pthread_attr_t attributes;
	pthread_t thread;
	int64_t status = 0;

	if (count < 3 || strcmp(arguments[1], WIRE_ARGUMENT) != 0) {
		fputs("This is a library enclave: load it with veil_enclave_create.\n", stderr);
		return 2;
	}
	pthread_attr_init(&attributes);
	pthread_attr_setstacksize(&attributes, STACK_SIZE);
	for (int i = 2; i < count && !status; i++) {
		/* A program that an entry point starts must not keep the caller waiting. */
		fcntl(atoi(arguments[i]), F_SETFD, FD_CLOEXEC);
		if (i > 2)
			status = -pthread_create(&thread, &attributes, serve, arguments[i]);
	}
	if (!send_all(atoi(arguments[2]), &status, sizeof(status), NULL, 0) || status)
		return 1;
	serve(arguments[2]);
	return 0;
}
