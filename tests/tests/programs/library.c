/* With -DLIBRARY=NUMBER a library, and otherwise a program that prints that number. */
#include <stdio.h>

int answer(void);

#ifdef LIBRARY
int answer(void)
{
	return LIBRARY;
}
#else
int main(void)
{
	return printf("%d\n", answer()) < 0;
}
#endif
