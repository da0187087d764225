/* What the probe and the bare enclave share. numbers.h is generated from numbers.rs. */
#include <stddef.h>
#include <stdint.h>

#include "numbers.h"

typedef uint64_t u64;

struct order {
	u64 kind;
	u64 a, b, c, d, e;
};

/* At DATA. */
struct record {
	u64 fault_error, fault_address, signals;
};

static inline u64 next_random(u64 *state)
{
	*state ^= *state << 13;
	*state ^= *state >> 7;
	*state ^= *state << 17;
	return *state;
}
