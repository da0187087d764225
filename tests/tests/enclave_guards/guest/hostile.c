/* Enclaves that attack the gate, Linux and each other. Each attempt must be only their own fault. */
#include "probe.h"

#define PRIVATE (MAP_KIND_PRIVATE | READ_WRITE)

#define INVALID_OPCODE (FAULTED + 6)
#define PROTECTION_FAULT (FAULTED + 13)
#define PAGE_FAULT (FAULTED + 14)
#define INTERCEPTED (FAULTED + 29)

#define RETURNS_7 "\xb8\x07\x00\x00\x00\xc3"
#define TRY(thread, code) RUN_CODE(thread, code RETURNS_7, DATA + 64, 0)

SCENARIO(privileged_instructions_are_the_threads_own_fault)
{
	struct thread it = new_enclave();

	SAME(TRY(&it, "\x90"), 7);
	SAME(TRY(&it, "\xf4"), PROTECTION_FAULT);		/* hlt */
	SAME(TRY(&it, "\xfa"), PROTECTION_FAULT);		/* cli */
	SAME(TRY(&it, "\x0f\x20\xd8"), PROTECTION_FAULT);	/* mov %cr3, %rax */
	SAME(TRY(&it, "\x0f\x22\xd8"), PROTECTION_FAULT);	/* mov %rax, %cr3 */
	SAME(TRY(&it, "\x0f\x23\xf8"), PROTECTION_FAULT);	/* mov %rax, %dr7 */
	SAME(TRY(&it, "\x0f\x01\x1f"), PROTECTION_FAULT);	/* lidt (%rdi) */
	SAME(TRY(&it, "\x0f\x01\xf8"), PROTECTION_FAULT);	/* swapgs */
	SAME(TRY(&it, "\x0f\x30"), PROTECTION_FAULT);		/* wrmsr */
	SAME(TRY(&it, "\xe6\x80"), PROTECTION_FAULT);		/* out %al, $0x80 */
	SAME(TRY(&it, "\xf3\x0f\x01\xfe"), PROTECTION_FAULT);	/* rmpadjust */
	SAME(TRY(&it, "\xf2\x0f\x01\xff"), PROTECTION_FAULT);	/* pvalidate */
	SAME(TRY(&it, "\x0f\x01\xfe"), PROTECTION_FAULT);	/* invlpgb */
	SAME(TRY(&it, "\xcd\x1c"), PROTECTION_FAULT);		/* int $28, to pose as the host */
	SAME(TRY(&it, "\xcd\x0e"), PROTECTION_FAULT);		/* int $14 */
	SAME(TRY(&it, "\xcd\x80"), PROTECTION_FAULT);		/* int $0x80 */
	SAME(TRY(&it, "\x6a\x08\x57\x48\xcb"), PROTECTION_FAULT); /* lretq to ring 0 */
	SAME(TRY(&it, "\x0f\x05"), INVALID_OPCODE);		/* syscall */
	SAME(TRY(&it, "\x0f\x01\xd9"), INTERCEPTED);		/* vmmcall */
	SAME(TRY(&it, "\x0f\xa2"), INTERCEPTED);		/* cpuid */
	CHECK(TRY(&it, "\x0f\x34") != 7);			/* sysenter */
	SAME(TRY(&it, "\x90"), 7);
}

SCENARIO(vmgexit_asks_the_host_for_nothing_new)
{
	struct thread it = new_enclave();

	/* Ring 3 cannot write the request, so the host sees the gate's last one, or its reply. */
	for (int i = 0; i < 20; i++) {
		u64 result = TRY(&it, "\xf3\x0f\x01\xd9");

		CHECK(result == 7 || result >> 8 == FAULTED >> 8);
	}
	SAME(TRY(&it, "\x90"), 7);
}

#define SET_TRAP_FLAG "\x9c\x81\x0c\x24\x00\x01\x00\x00\x9d"
#define SAVE_SS "\x8c\xd1"
#define LOAD_SS "\x8e\xd1"
#define UNKNOWN_OP "\xb8\x63\x00\x00\x00"

/* Loading SS puts the trap off by one instruction, which is the gate's first. */
SCENARIO(a_single_step_into_the_gate_harms_nobody)
{
	const char *const entries[] = { "\xcd\x20", "\xcc\x90", "\xf1\x90", "\x0f\x05" };
	struct thread it = new_enclave();

	SAME(TRY(&it, SAVE_SS UNKNOWN_OP LOAD_SS "\xcd\x20"), 7);
	for (size_t i = 0; i < LENGTH(entries); i++) {
		char code[] = SAVE_SS UNKNOWN_OP SET_TRAP_FLAG LOAD_SS ".." RETURNS_7;

		memcpy(code + sizeof(code) - sizeof(".." RETURNS_7), entries[i], 2);
		SAME(RUN_CODE(&it, code, 0, 0) >> 8, FAULTED >> 8);
	}
	SAME(TRY(&it, "\x90"), 7);
}

SCENARIO(the_gate_and_all_frames_are_out_of_reach)
{
	struct thread it = new_enclave(), victim = new_enclave();
	u64 places[] = {
		GATE_ENTRY, GATE_IDT, GATE_CPU_DATA, GATE_NOTICE, DIRECT_MAP + it.run.thread,
		DIRECT_MAP + victim.run.thread, ADDRESS_END,
	};

	SAME(ORDER(&it, ORDER_WRITE, DATA + 64, 7), 7);
	CHECK(ORDER(&it, ORDER_READ, CPUID_PAGE) < PAGE_SIZE);
	SAME(ORDER(&it, ORDER_WRITE, CPUID_PAGE, 0), PAGE_FAULT);

	for (size_t i = 0; i < LENGTH(places); i++) {
		u64 page = places[i] & -PAGE_SIZE;

		SAME(ORDER(&it, ORDER_READ, places[i]), PAGE_FAULT);
		SAME(ORDER(&it, ORDER_WRITE, places[i], 0), PAGE_FAULT);
		SAME(ORDER(&it, ORDER_CALL, places[i]), PAGE_FAULT);
		SAME(OPERATE(&it, OP_MAP, page, 1, PRIVATE), ERROR_BAD_REQUEST);
		SAME(OPERATE(&it, OP_PROTECT, page, 1, PROT_ALL), ERROR_BAD_REQUEST);
		SAME(OPERATE(&it, OP_NEW_THREAD, page, page + PAGE_SIZE), ERROR_BAD_REQUEST);
		SAME(OPERATE(&it, OP_IDENTITY, page), ERROR_BAD_REQUEST);

		/* Nor will Linux lend what lies at such an address of its own. */
		SAME(OPERATE(&it, OP_MAP, HEAP, 1, MAP_KIND_OUTSIDE | PROT_READ, page), 0);
		SAME(ORDER(&it, ORDER_READ, HEAP), FAULTED + VECTOR_NO_LOAN);
	}
	SAME(ORDER(&victim, ORDER_WRITE, DATA + 64, 7), 7);
}

SCENARIO(an_enclave_sees_nothing_of_another)
{
	static const char swap_vector[] = "\x66\x4c\x0f\x7e\xf8\x66\x4c\x0f\x6e\xff\xc3";
	struct thread victim = new_enclave(), it = new_enclave();

	map_inside(&victim, HEAP, 200, PRIVATE);
	ORDER(&victim, ORDER_FILL, HEAP, 200, 7);
	SAME(RUN_CODE(&victim, swap_vector, 0x5ec, 0), 0);

	SAME(ORDER(&it, ORDER_READ, HEAP), PAGE_FAULT);
	SAME(RUN_CODE(&it, swap_vector, 1, 0), 0);
	SAME(RUN_CODE(&victim, swap_vector, 0x5ec, 0), 0x5ec);
	SAME(ORDER(&victim, ORDER_CHECK, HEAP, 200, 7), 0);

	/* Linux hands the frames that it freed last out first. */
	close(victim.file);
	map_inside(&it, HEAP, 200, PRIVATE);
	for (u64 page = 0; page < 200; page++)
		SAME(ORDER(&it, ORDER_READ, HEAP + (page + 1) * PAGE_SIZE - 8), 0);
}

SCENARIO(linuxs_memory_is_never_executed_inside)
{
	struct thread it = new_enclave();

	SAME(TRY(&it, ""), 7);
	SAME(mprotect((void *)SPARE, PAGE_SIZE, PROT_ALL), 0);
	memcpy((void *)SPARE, RETURNS_7, sizeof(RETURNS_7));
	SAME(((int (*)(void))SPARE)(), 7);

	SAME(ORDER(&it, ORDER_CALL, SPARE), PAGE_FAULT);
	SAME(ORDER(&it, ORDER_READ, SPARE), *(u64 *)SPARE);
	SAME(OPERATE(&it, OP_PROTECT, SPARE, 1, PROT_ALL), 0);
	SAME(ORDER(&it, ORDER_CALL, SPARE), PAGE_FAULT);
}

SCENARIO(a_fault_with_no_private_stack_ends_only_that_enclave)
{
	struct thread bystander = new_enclave();
	u64 stacks[] = { SPARE, CODE, HEAP };

	for (size_t i = 0; i < LENGTH(stacks); i++) {
		struct thread it = new_enclave(), bad = it;

		bad.run.thread = OPERATE(&it, OP_NEW_THREAD, stacks[i], stacks[i] + PAGE_SIZE);
		SAME(resume(&bad), 0);
		SAME(bad.run.exit, VEIL_EXIT_ENDED);
		SAME(bad.run.value, END_BAD_STACK);
		SAME(resume(&it), 0);
		SAME(it.run.exit, VEIL_EXIT_ENDED);
		SAME(((u64 *)SPARE)[PAGE_SIZE / 8 - 8], 0);
	}
	new_thread(&bystander, 1);
}

SCENARIO(seeded_wild_operations)
{
	struct thread bystander = new_enclave();

	for (u64 seed = 1; seed <= size_argument; seed++) {
		struct thread it = new_enclave();
		u64 refused = ORDER(&it, ORDER_WILD, 0x9e3779b97f4a7c15 * seed, 200);

		CHECK(refused > 0 && refused < 200);
		close(it.file);
	}
	SAME(TRY(&bystander, ""), 7);
}
