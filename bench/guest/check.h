#include <stdio.h>
#include <stdlib.h>

/* A failure would be measured as a quick success. */
#define CHECK(condition) ((condition) ? (void)0 : (perror(#condition), exit(1)))
