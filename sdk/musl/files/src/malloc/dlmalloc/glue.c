/*
 * Doug Lea's allocator as musl's. The build puts his malloc.c beside this file, as dlmalloc.h.
 * One lock of musl's guards it, which costs nothing until the program has a second thread.
 */
#define _GNU_SOURCE
#include <errno.h>
#include <malloc.h>
#include <stdint.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

#include "dynlink.h"
#include "fork_impl.h"
#include "lock.h"
#include "syscall.h"

/* musl's own sbrk always fails. */
static void *move_break(intptr_t distance)
{
	uintptr_t old = __syscall(SYS_brk, 0);

	if (distance && __syscall(SYS_brk, old + distance) != old + distance)
		return MAP_FAILED;
	return (void *)old;
}

/* The file comes from wasi-libc, whose own changes this turns off. */
#define __wasilibc_unmodified_upstream 1
#define USE_DL_PREFIX
#define DLMALLOC_EXPORT static __attribute__((unused))
#define USE_LOCKS 0
#define NO_MALLINFO 1
#define NO_MALLOC_STATS 1
#define LACKS_TIME_H
#define HAVE_MREMAP 1
#define MORECORE move_break
#define MALLOC_ALIGNMENT ((size_t)16)
#define malloc_getpagesize ((size_t)4096)
/* An enclave pays for a page when it first touches it, so the heap grows in large steps. */
#define DEFAULT_GRANULARITY ((size_t)256 << 10)
#define DEFAULT_MMAP_THRESHOLD ((size_t)1 << 20)
#define mmap __mmap
#define munmap __munmap
#define mremap __mremap
static size_t dlmalloc_usable_size(void *memory);
#include "dlmalloc.h"

static volatile int lock[1];

static void *or_enomem(void *memory)
{
	if (!memory)
		errno = ENOMEM;
	return memory;
}

static void *allocate(size_t alignment, size_t size)
{
	void *memory;

	if (size > PTRDIFF_MAX || alignment > PTRDIFF_MAX - size)
		return or_enomem(0);
	LOCK(lock);
	memory = dlmemalign(alignment, size);
	UNLOCK(lock);
	return or_enomem(memory);
}

void *__libc_malloc_impl(size_t size)
{
	return allocate(MALLOC_ALIGNMENT, size);
}

void *__libc_realloc(void *old, size_t size)
{
	void *memory;

	if (size > PTRDIFF_MAX)
		return or_enomem(0);
	LOCK(lock);
	memory = dlrealloc(old, size);
	UNLOCK(lock);
	return or_enomem(memory);
}

void __libc_free(void *memory)
{
	int saved = errno;

	if (!memory)
		return;
	LOCK(lock);
	dlfree(memory);
	UNLOCK(lock);
	errno = saved;
}

/* Lets calloc leave a fresh mapping untouched. */
int __malloc_allzerop(void *memory)
{
	return is_mmapped(mem2chunk(memory));
}

/* Called by fork: before it with -1, then with 0 in the parent and 1 in the child. */
void __malloc_atfork(int who)
{
	if (who < 0)
		LOCK(lock);
	else if (who == 0)
		UNLOCK(lock);
	else
		lock[0] = 0;
}

/* These two are weak, so that a program can bring its own allocator. */

weak void *aligned_alloc(size_t alignment, size_t size)
{
	if (alignment & (alignment - 1)) {
		errno = EINVAL;
		return 0;
	}
	return allocate(alignment, size);
}

weak size_t malloc_usable_size(void *memory)
{
	return dlmalloc_usable_size(memory);
}
