/* Has the emulator take a reading. What follows belongs to this part, or with 0 to none. */
static inline void mark(unsigned part)
{
	unsigned leaf = 0x40005600;

	__asm__ volatile("cpuid" : "+a"(leaf), "+c"(part) : : "rbx", "rdx", "memory");
}

/* The parts of a process. The benchmarks of single calls number their own. */
enum { PART_NONE, PART_START, PART_WORK, PART_END };
