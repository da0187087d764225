/*
 * One thread changes an instruction that another keeps executing. Once the change is announced and
 * the other has serialized, it must see the new instruction. Prints how often it did not.
 */
#include <pthread.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

static const unsigned char return_zero[] = { 0xb0, 0x00, 0xc3 }; /* mov $0, %al; ret */
static volatile unsigned char *code;
static atomic_uint announced, checked;
static unsigned rounds, stale;

static void serialize(void)
{
	__asm__ volatile("mov %%rsp, %%rax; sub $128, %%rsp; mov %%ss, %%ecx; push %%rcx; push %%rax;"
			 "pushfq; mov %%cs, %%ecx; push %%rcx; lea 1f(%%rip), %%rax; push %%rax;"
			 "iretq; 1:" ::: "rax", "rcx", "memory");
}

static void *execute(void *unused)
{
	unsigned char (*function)(void) = (unsigned char (*)(void))code;

	for (unsigned round = 1; round <= rounds; round++) {
		while (announced != round)
			function();
		serialize();
		stale += function() != (unsigned char)round;
		checked = round;
	}
	return unused;
}

int main(int argc, char **argv)
{
	pthread_t other;

	rounds = atoi(argv[argc - 1]);
	code = mmap(NULL, 4096, PROT_READ | PROT_WRITE | PROT_EXEC, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
	memcpy((void *)code, return_zero, sizeof(return_zero));
	pthread_create(&other, NULL, execute, NULL);
	for (unsigned round = 1; round <= rounds; round++) {
		/* Each store throws the translation away, so the last may meet a new one half made. */
		for (unsigned step = round % 16; step > 0; step--)
			code[1] = round + step;
		code[1] = round;
		announced = round;
		while (checked != round)
			;
	}
	pthread_join(other, NULL);
	printf("%u of %u stale\n", stale, rounds);
	return 0;
}
