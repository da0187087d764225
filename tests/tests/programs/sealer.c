/* Seals standard input under the owner's root; with an argument, unseals it. */
#include <errno.h>
#include <stdio.h>
#include <unistd.h>

enum { CALL_SEAL = 0x5601, CALL_UNSEAL = 0x5602, SEAL_PORTABLE = 2 };

int main(int argc, char **argv)
{
	static char input[4096], output[4096];
	long size = fread(input, 1, sizeof(input), stdin);

	if (argc > 1)
		size = syscall(CALL_UNSEAL, input, size, output, sizeof(output));
	else
		size = syscall(CALL_SEAL, (long)SEAL_PORTABLE, input, size, output, sizeof(output));
	if (size < 0)
		return errno;
	fwrite(output, 1, size, stdout);
	return 0;
}
