/*
 * Entry points of an enclave that is linked with `veil-cc --veil-library`. An ordinary process calls
 * them through veil_caller.h.
 */
#ifndef VEIL_LIBRARY_H
#define VEIL_LIBRARY_H

#include <stddef.h>
#include <sys/types.h>

/*
 * Both buffers are the enclave's own memory: `in` is a copy of what the caller gave, and `out` has
 * `room` zeros. Return how many bytes of it the caller gets, or a negated errno. The caller is not
 * trusted, and may call from several threads at once.
 */
typedef ssize_t veil_entry_function(const void *in, size_t size, void *out, size_t room);

#define VEIL_MAX_ENTRY_NAME 63

struct veil_entry {
	const char *name;
	veil_entry_function *function;
};

/* Lets callers reach `function` by its name. They can reach nothing else. */
#define VEIL_ENTRY(function)                                                              \
	static const struct veil_entry veil_entry_##function                              \
		__attribute__((used, retain, section("veil_entries"), aligned(8))) = {    \
			#function, function                                               \
		};                                                                        \
	_Static_assert(sizeof #function <= VEIL_MAX_ENTRY_NAME + 1, "the name is too long")

#endif
