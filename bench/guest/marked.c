/* Linked into an outside program, this tells its own work from its start and its end. */
#include "mark.h"

__attribute__((constructor)) static void begin(void)
{
	mark(PART_WORK);
}

__attribute__((destructor)) static void end(void)
{
	mark(PART_END);
}
