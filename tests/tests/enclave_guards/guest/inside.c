/*
 * An enclave with no runtime, which does as it is told. Each thread yields the result of its last
 * order, and is resumed with the address of the next. It leaves the vector registers alone.
 */
#include "inside.h"

#define TEXT(value) #value
#define NUMBER(name) TEXT(name)

static volatile struct record *const record = (void *)DATA;

/* A signal is counted. Any other upcall abandons the order, for the stack below the upcall's. */
asm(".section .entry, \"ax\"\n"
    "	cmpq $" NUMBER(VECTOR_SIGNAL) ", (%rsp)\n"
    "	jne 1f\n"
    "	lock incq " NUMBER(DATA) " + 16\n"
    "	add $24, %rsp\n"
    "	iretq\n"
    "1:	mov %rsp, %rdi\n"
    "	and $-" NUMBER(PAGE_SIZE) ", %rsp\n"
    "	call serve\n"
    ".text");

static u64 operate(u64 op, u64 a, u64 b, u64 c, u64 d)
{
	register u64 r10 asm("r10") = d;

	asm volatile("int $" NUMBER(VECTOR_OP) : "+a"(op), "+D"(a), "+S"(b), "+r"(r10) : "d"(c)
		     : "memory");
	return op;
}

/* Writes a word at each end of each page, or counts the pages that lack theirs. */
static u64 pattern(u64 address, u64 pages, u64 seed, int write)
{
	u64 wrong = 0;

	for (; pages--; address += PAGE_SIZE) {
		volatile u64 *words = (void *)address;
		u64 value = seed + address;

		if (write) {
			words[0] = value;
			words[PAGE_SIZE / 8 - 1] = ~value;
		}
		wrong += words[0] != value || words[PAGE_SIZE / 8 - 1] != ~value;
	}
	return wrong;
}

/* Mostly near the bounds that the gate checks, and never within the enclave's own parts. */
static u64 wild_address(u64 *state)
{
	static const u64 bases[] = {
		HEAP, HEAP + 0x1ff000, 0x7fffffe000, ADDRESS_END - 0x8000, ADDRESS_END,
		DIRECT_MAP, GATE_ENTRY, CPUID_PAGE, -0x8000, FAMILY - 0x4000, FAMILY,
	};
	u64 random = next_random(state);

	return bases[random % 11] + (random >> 8 & 7) * PAGE_SIZE + (random >> 16 & 15 ? 0 : 8);
}

static u64 wild(u64 state, u64 count)
{
	static const u64 ops[] = {
		OP_MAP, OP_MAP, OP_MAP, OP_PROTECT, OP_NEW_THREAD, 8, 0xff, OP_IDENTITY, OP_KEY,
		OP_SECRET, OP_EXTEND, OP_VM_EVIDENCE, OP_READ_STATE, OP_RECEIVE, 0x1ff, -1,
		OP_MOVE, OP_MOVING, OP_HOLDERS,
	};
	static const u64 sizes[] = { 0, 1, 2, 9, 512, 0x40001, 1UL << 35, 1UL << 52, -1 };
	u64 refused = 0;

	if (state & 1)
		operate(OP_MAP, FAMILY, (ADDRESS_END - FAMILY) / PAGE_SIZE, MAP_KIND_FAMILY, 0);
	while (count--) {
		u64 random = next_random(&state), op = ops[random % 19];
		u64 address = wild_address(&state), source = wild_address(&state);
		u64 kind = (random >> 8) % 8 << 8 | (random >> 16) % 9;
		/* These take frames at once, so they must stay small. */
		u64 size = sizes[(random >> 24) % (kind >= MAP_KIND_ALIAS ? 5 : 9)];

		if (op == OP_PROTECT)
			kind &= 0xff;
		if (op == OP_MOVE || op == OP_MOVING)
			kind = wild_address(&state);
		refused += (int64_t)operate(op, address, op == OP_NEW_THREAD ? source : size, kind,
					    source) < 0;
		if (op == OP_MAP && kind >> 8 < MAP_KIND_OUTSIDE >> 8 &&
		    !operate(OP_MAP, address, 1, (kind & ~0xffUL) | PROT_ALL, 0) && kind >> 8)
			*(volatile u64 *)address = random;
	}
	return refused;
}

static void work_under_lock(volatile u64 *lock, u64 address, u64 pages)
{
	for (;; address += pages * PAGE_SIZE) {
		lock[0] = 1;
		while (!lock[1])
			;
		pattern(address, pages, 7, 1);
		lock[0] = 0;
		for (volatile u64 turns = 10000000; turns--;)
			;
	}
}

static u64 obey(struct order it)
{
	switch (it.kind) {
	case ORDER_OPERATE:
		return operate(it.a, it.b, it.c, it.d, it.e);
	case ORDER_READ:
		return *(volatile u64 *)it.a;
	case ORDER_WRITE:
		return *(volatile u64 *)it.a = it.b;
	case ORDER_CALL:
		return ((u64 (*)(u64, u64))it.a)(it.b, it.c);
	case ORDER_FILL:
	case ORDER_CHECK:
		return pattern(it.a, it.b, it.c, it.kind == ORDER_FILL);
	case ORDER_AWAIT:
		while (!*(volatile u64 *)it.a)
			;
		return it.b;
	case ORDER_LOCKED:
		work_under_lock((void *)it.a, it.b, it.c);
	default:
		return wild(it.a, it.b);
	}
}

void serve(const u64 *upcall)
{
	u64 result = FAULTED + upcall[0];

	record->fault_error = upcall[1];
	record->fault_address = upcall[2];
	if (upcall[0] == VECTOR_START && (u64)upcall < STACKS + 2 * PAGE_SIZE)
		operate(OP_MAP, WINDOW, WINDOW_PAGES, MAP_KIND_OUTSIDE | PROT_ALL, WINDOW);
	for (;;) {
		const struct order *order = (void *)operate(OP_YIELD, result, 0, 0, 0);

		result = order ? obey(*order) : 0;
	}
}
