#include "cases.h"

#include <setjmp.h>
#include <sys/prctl.h>
#include <sys/shm.h>
#include <sys/uio.h>

static sigjmp_buf back;
static siginfo_t fault;

static void note_fault(int signal, siginfo_t *info, void *context)
{
	fault = *info;
	siglongjmp(back, 1);
}

/* Whether writing to `place` raises this signal. */
static int write_raises(volatile char *place, int signal, int code)
{
	on_signal(signal, note_fault, 0);
	if (!sigsetjmp(back, 1)) {
		*place = 1;
		return 0;
	}
	return fault.si_signo == signal && fault.si_code == code && fault.si_addr == place;
}

CASE(mappings_can_be_split_and_protected)
{
	char *memory = map_zeros(4 * PAGE, MAP_PRIVATE);
	int flags = MAP_PRIVATE | MAP_ANONYMOUS;
	unsigned char resident[4];

	memset(memory, 7, 4 * PAGE);
	CHECK(!munmap(memory + PAGE, PAGE) && !mprotect(memory + 2 * PAGE, PAGE, PROT_READ));
	CHECK(write_raises(memory + PAGE + 5, SIGSEGV, SEGV_MAPERR));
	CHECK(write_raises(memory + 2 * PAGE, SIGSEGV, SEGV_ACCERR));
	CHECK(memory[0] == 7 && memory[2 * PAGE] == 7 && ++memory[3 * PAGE] == 8);
	FAILS(mprotect(memory, 2 * PAGE, READ_WRITE), ENOMEM);
	FAILS(mincore(memory, 2 * PAGE, resident), ENOMEM);
	FAILS(mlock(memory + PAGE, 1), ENOMEM);
	FAILS(msync(memory, 2 * PAGE, MS_SYNC), ENOMEM);
	FAILS(munmap(memory + 1, PAGE), EINVAL);
	FAILS(mmap(NULL, 0, PROT_READ, flags, -1, 0), EINVAL);
	FAILS(mmap(NULL, 1L << 60, PROT_READ, flags, -1, 0), ENOMEM);
	FAILS(mmap(memory, PAGE, PROT_READ, flags | MAP_FIXED_NOREPLACE, -1, 0), EEXIST);
	CHECK(mmap(memory, 3 * PAGE, READ_WRITE, flags | MAP_FIXED, -1, 0) == memory);
	CHECK(!memory[0] && !memory[2 * PAGE] && memory[3 * PAGE] == 8);
	CHECK(!mlock(memory, 4 * PAGE) && !munlock(memory, 4 * PAGE));
	CHECK(!madvise(memory + 3 * PAGE, PAGE, MADV_DONTNEED) && !memory[3 * PAGE]);
}

CASE(a_huge_reservation_costs_nothing)
{
	char *memory = mmap(NULL, 1L << 42, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
	char *middle = memory + (1L << 41) + PAGE;

	CHECK(memory != MAP_FAILED && !mprotect(middle, PAGE, READ_WRITE));
	CHECK(++*middle == 1 && write_raises(middle + PAGE, SIGSEGV, SEGV_ACCERR));
	CHECK(!munmap(memory, 1L << 42));
}

CASE(code_can_be_written_and_run)
{
	char *code = map_zeros(PAGE, MAP_PRIVATE);

	/* mov $SYS_getpid, %eax; syscall; ret */
	memcpy(code, "\xb8\x27\0\0\0\x0f\x05\xc3", 8);
	CHECK(!mprotect(code, PAGE, PROT_EXEC));
	CHECK(((pid_t (*)(void))code)() == getpid());
}

CASE(uses_32_mib_of_stack)
{
	volatile char large[32 << 20];

	for (long i = sizeof(large) - 1; i > 0; i -= 64 * PAGE)
		CHECK((large[i] = 1));
}

CASE(the_break_moves)
{
	char *start = (char *)syscall(SYS_brk, 0), *end = start + 10 * PAGE;

	CHECK(syscall(SYS_brk, end) == (long)end);
	end[-1] = 1;
	CHECK(syscall(SYS_brk, start) == (long)start && syscall(SYS_brk, 1L << 60) == (long)start);
	CHECK(syscall(SYS_brk, end) == (long)end && !end[-1]);
}

CASE(mremap_keeps_contents)
{
	char *memory = map_zeros(600 * PAGE, MAP_PRIVATE), *moved;

	for (int i = 0; i < 600; i++)
		memory[i * PAGE] = i;
	CHECK(!mprotect(memory + 599 * PAGE, PAGE, PROT_NONE));
	FAILS(mremap(memory, 599 * PAGE, 700 * PAGE, 0), ENOMEM);
	moved = mremap(memory, 599 * PAGE, 700 * PAGE, MREMAP_MAYMOVE);
	CHECK(moved != MAP_FAILED && moved != memory && write_raises(memory, SIGSEGV, SEGV_MAPERR));
	CHECK(mremap(moved, 700 * PAGE, 650 * PAGE, 0) == moved);
	CHECK(mremap(moved, 650 * PAGE, 700 * PAGE, 0) == moved);
	for (int i = 0; i < 700; i++)
		CHECK(moved[i * PAGE] == (char)(i < 599 ? i : 0));
}

CASE(a_private_mapping_is_a_copy)
{
	int file = new_file(PAGE), ends[2];
	char *memory, byte;

	CHECK(pwrite(file, "abc", 3, PAGE) == 3);
	memory = mmap(NULL, PAGE, READ_WRITE, MAP_PRIVATE, file, PAGE);
	CHECK(memory != MAP_FAILED && !memcmp(memory, "abc\0", 4));
	*memory = 'x';
	CHECK(pread(file, &byte, 1, PAGE) == 1 && byte == 'a' && !pipe(ends));
	FAILS(mmap(NULL, PAGE, PROT_READ, MAP_PRIVATE, ends[0], 0), ENODEV);
	FAILS(mmap(NULL, PAGE, PROT_READ, MAP_PRIVATE, ends[1], 0), EACCES);
	FAILS(mmap(NULL, PAGE, PROT_READ, MAP_PRIVATE, 99, 0), EBADF);
}

CASE(a_shared_mapping_is_the_file)
{
	int file = new_file(2 * PAGE);
	char *memory = mmap(NULL, 3 * PAGE, READ_WRITE, MAP_SHARED, file, 0), text[5];

	CHECK(memory != MAP_FAILED && !memory[PAGE]);
	CHECK(pwrite(file, "write", 5, PAGE) == 5 && !memcmp(memory + PAGE, "write", 5));
	memcpy(memory, "store", 5);
	CHECK(pread(file, text, 5, 0) == 5 && !memcmp(text, "store", 5));
	CHECK(!msync(memory, 2 * PAGE, MS_SYNC));
	CHECK(write_raises(memory + 2 * PAGE, SIGBUS, BUS_ADRERR));
	CHECK(pwrite(file, "far", 3, 99 * PAGE) == 3);
	memory = mremap(memory, 3 * PAGE, 100 * PAGE, MREMAP_MAYMOVE);
	CHECK(memory != MAP_FAILED && *memory == 's' && !strcmp(memory + 99 * PAGE, "far"));
	CHECK(!ftruncate(file, 0) && write_raises(memory, SIGBUS, BUS_ADRERR));
	CHECK(!munmap(memory, 100 * PAGE));
}

CASE(a_system_v_segment_is_shared)
{
	int segment = shmget(IPC_PRIVATE, PAGE + 1, 0600);
	char *one = shmat(segment, NULL, 0), *other = shmat(segment, NULL, SHM_RDONLY);

	CHECK(one != MAP_FAILED && other != MAP_FAILED && !shmctl(segment, IPC_RMID, NULL));
	one[PAGE] = 5;
	CHECK(other[PAGE] == 5 && write_raises(other, SIGSEGV, SEGV_ACCERR));
	CHECK(!shmdt(one) && write_raises(one + PAGE, SIGSEGV, SEGV_MAPERR));
	FAILS(shmdt(one), EINVAL);
}

CASE(bad_pointers_give_efault)
{
	/* The last is where an enclave's runtime lies. */
	void *bad[] = { (void *)1, (void *)(1UL << 63), (void *)0x7f0000100000 };
	int file = new_file(PAGE);
	struct iovec empty[2] = { { NULL, 0 }, { "x", 1 } };

	CHECK(syscall(SYS_write, file, 1, 0) == 0 && writev(file, empty, 2) == 1);
	for (int i = 0; i < 3; i++) {
		FAILS(syscall(SYS_write, file, bad[i], 1), EFAULT);
		FAILS(syscall(SYS_read, file, bad[i], 1), EFAULT);
		FAILS(syscall(SYS_open, bad[i], O_RDONLY), EFAULT);
		FAILS(syscall(SYS_clock_gettime, CLOCK_MONOTONIC, bad[i]), EFAULT);
		FAILS(syscall(SYS_getrandom, bad[i], 1, 0), EFAULT);
		FAILS(syscall(SYS_rt_sigaction, SIGUSR1, bad[i], NULL, 8), EFAULT);
		FAILS(syscall(SYS_rt_sigprocmask, SIG_BLOCK, NULL, bad[i], 8), EFAULT);
		FAILS(syscall(SYS_sigaltstack, bad[i], NULL), EFAULT);
		FAILS(syscall(SYS_futex, (char *)bad[i] + 3 * !i, 0, 0, NULL), EFAULT);
	}
}

CASE(discarded_pages_of_a_file_are_the_files_again)
{
	int file = new_file(PAGE);
	char *memory = mmap(NULL, PAGE, READ_WRITE, MAP_PRIVATE, file, 0);

	CHECK(pwrite(file, "a", 1, 0) == 1 && *memory == 'a');
	*memory = 'b';
	CHECK(!madvise(memory, PAGE, MADV_DONTNEED) && *memory == 'a');
}

CASE(the_first_stack_is_found_in_proc)
{
	pthread_attr_t attributes;
	unsigned long start, end, here = (unsigned long)&start;
	FILE *maps = fopen("/proc/self/maps", "r");
	char line[256];
	size_t size;

	while (fgets(line, sizeof(line), maps) && !strstr(line, "[stack]"))
		;
	CHECK(sscanf(line, "%lx-%lx", &start, &end) == 2 && start < here && here < end);
	CHECK(!pthread_getattr_np(pthread_self(), &attributes) && !pthread_attr_getstacksize(&attributes, &size));
#ifdef __GLIBC__
	CHECK(size > 7 << 20 && size <= 8 << 20);
#endif
}

static long resident_kib(void)
{
	FILE *status = fopen("/proc/self/status", "r");
	char line[128];
	long size = -1;

	while (fgets(line, sizeof(line), status))
		sscanf(line, "VmRSS: %ld", &size);
	fclose(status);
	return size;
}

CASE(memory_that_is_not_in_use_costs_nothing)
{
	long before = resident_kib(), size = 1000L << 20;
	char *memory;

	for (long i = 0; i < 5000; i++) {
		memory = mmap((char *)(1L << 40) + (i << 21), PAGE, READ_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
		*memory = 1;
		CHECK(!munmap(memory, PAGE));
	}
	memory = mmap(NULL, size, READ_WRITE, MAP_PRIVATE | MAP_NORESERVE, new_file(size), 0);
	CHECK(memory != MAP_FAILED && ++memory[size / 2] == 1 && !memory[size - 1]);
	CHECK(resident_kib() - before < 5 << 10);
}

CASE(a_program_can_forbid_itself_new_code)
{
	enum { SET_MDWE = 65, GET_MDWE };
	char *page = mmap(NULL, PAGE, PROT_READ, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
	pid_t child;

	CHECK(!mprotect(page, PAGE, PROT_READ | PROT_EXEC));
	FAILS(prctl(SET_MDWE, 2L, 0L, 0L, 0L), EINVAL);
	CHECK(!prctl(SET_MDWE, 3L, 0L, 0L, 0L) && prctl(GET_MDWE, 0L, 0L, 0L, 0L) == 3);
	FAILS(prctl(SET_MDWE, 0L, 0L, 0L, 0L), EPERM);
	FAILS(mmap(NULL, PAGE, READ_WRITE | PROT_EXEC, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0), EACCES);
	CHECK(!mprotect(page, PAGE, PROT_READ | PROT_EXEC) && !mprotect(page, PAGE, READ_WRITE));
	FAILS(mprotect(page, PAGE, PROT_READ | PROT_EXEC), EACCES);
	if (!(child = fork()))
		_exit(mprotect(page, PAGE, PROT_READ | PROT_EXEC));
	CHECK(!status_of(child));
}

CASE(smaps_and_pagemap_describe_the_program)
{
	char *pages = mmap((void *)(1L << 40), 2 * PAGE, READ_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
	int map = open("/proc/self/pagemap", O_RDONLY);
	FILE *details = fopen("/proc/self/smaps", "r");
	uint64_t entries[2];
	char line[512];

	*pages = 1;
	CHECK(!madvise(pages, PAGE, MADV_HUGEPAGE) && !munmap(pages + PAGE, PAGE) && !mlock(pages, PAGE));
	CHECK(pread(map, entries, 16, (long)pages / PAGE * 8) == 16);
	CHECK(entries[0] >> 63 && !(entries[1] >> 63));
	do
		CHECK(fgets(line, sizeof(line), details));
	while (strncmp(line, "10000000000-10000001000 rw-p", 28));
	do
		CHECK(fgets(line, sizeof(line), details));
	while (strncmp(line, "VmFlags:", 8));
	CHECK(strstr(line, " rd wr ") && strstr(line, " lo "));
}

/* Makes `number` mappings that cannot be joined. */
CASE(makes_many_mappings)
{
	for (long i = 0; i < number; i++)
		CHECK(mmap(NULL, PAGE, i % 2, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0) != MAP_FAILED);
}
