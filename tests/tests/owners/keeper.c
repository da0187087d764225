/* Each function of veil.h as a filter from standard input to standard output. */
#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>
#include <veil.h>

#ifndef RELEASE
#define RELEASE "first"
#endif

static uint8_t input[1 << 16], output[1 << 16];

static ssize_t perform(const char *verb, const char *argument, size_t size, void *to, size_t room)
{
	if (!strcmp(verb, "seal"))
		return veil_seal(atoi(argument), input, size, to, room);
	if (!strcmp(verb, "unseal"))
		return veil_unseal(input, size, to, room);
	if (!strcmp(verb, "secret"))
		return veil_secret(argument, to, room);
	if (!strcmp(verb, "bad-pointer"))
		return veil_seal(0, (void *)8, 1, output, sizeof(output));
	return veil_attest(input, to, room);
}

int main(int argc, char **argv)
{
	const char *argument = argc > 2 ? argv[2] : "";
	size_t size = fread(input, 1, sizeof(input), stdin);
	ssize_t needed;

	if (!strcmp(argv[1], "stay"))
		return puts(RELEASE), fflush(stdout), pause();
	if (!strcmp(argv[1], "attest") && *argument && veil_extend(argument, strlen(argument)))
		return errno;

	needed = perform(argv[1], argument, size, NULL, 0);
	if (needed < 0)
		return errno;
	if (needed && (perform(argv[1], argument, size, output, needed - 1) >= 0 || errno != ERANGE))
		return errno == ERANGE ? 1 : errno;
	if (perform(argv[1], argument, size, output, needed) != needed)
		return errno;
	fwrite(output, 1, needed, stdout);
	return 0;
}
