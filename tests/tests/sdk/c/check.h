#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define CHECK(condition)                                                                    \
	((condition) ? (void)0 :                                                            \
		       (fprintf(stderr, "line %d: %s (%s)\n", __LINE__, #condition, strerror(errno)), \
			exit(1)))
#define FAILS(call, error) CHECK((call) == -1 && errno == (error))
