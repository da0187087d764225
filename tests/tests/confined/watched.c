/* Calls a function three times. With an argument, it reads that function's code first. */
#include <stdio.h>

__attribute__((noipa)) long twice(long number)
{
	return 2 * number;
}

int main(int argc, char **argv)
{
	if (argc > 1)
		printf("read %d\n", *(volatile char *)twice != 0);
	printf("%ld\n", twice(twice(twice(5))));
	return 0;
}
