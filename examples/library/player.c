/*
 * An ordinary program that plays against the enclave in dice.c.
 *
 *     caller=$(veil-cc --veil-print-sdk)/caller
 *     cc -static -I"$caller" player.c -L"$caller" -lveil-caller -o player
 *     ./player ./dice
 */
#include <err.h>
#include <stdio.h>
#include <string.h>
#include <veil_caller.h>

int main(int count, char **arguments)
{
	struct veil_enclave *dice;
	char answer[8];

	if (count != 2)
		errx(2, "usage: player ENCLAVE");
	dice = veil_enclave_create(arguments[1], 1);
	if (!dice)
		err(1, "cannot create %s", arguments[1]);
	if (veil_enclave_call(dice, "roll", NULL, 0, NULL, 0) < 0)
		err(1, "cannot roll");
	for (int low = 0, high = 255; low <= high;) {
		unsigned char middle = (low + high) / 2;

		if (veil_enclave_call(dice, "guess", &middle, 1, answer, sizeof(answer)) < 0)
			err(1, "cannot guess");
		printf("%d: %s\n", middle, answer);
		if (strcmp(answer, "lower") != 0)
			low = middle + 1;
		if (strcmp(answer, "higher") != 0)
			high = middle - 1;
	}
	return veil_enclave_destroy(dice) != 0;
}
