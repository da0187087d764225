/*
 * A library enclave that picks a number, and lets its caller guess. Linux cannot peek.
 *
 *     veil-cc --veil-library dice.c -o dice
 */
#include <errno.h>
#include <string.h>
#include <sys/random.h>
#include <veil_library.h>

static unsigned char number;

static ssize_t roll(const void *in, size_t size, void *out, size_t room)
{
	return getrandom(&number, sizeof(number), 0) < 0 ? -errno : 0;
}
VEIL_ENTRY(roll);

static ssize_t guess(const void *in, size_t size, void *out, size_t room)
{
	const unsigned char *tried = in;
	const char *answer;

	if (size != sizeof(*tried))
		return -EINVAL;
	answer = number < *tried ? "lower" : number > *tried ? "higher" : "right";
	if (strlen(answer) >= room)
		return -ERANGE;
	strcpy(out, answer);
	return strlen(answer) + 1;
}
VEIL_ENTRY(guess);
