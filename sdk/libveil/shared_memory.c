/* Linked for --veil-shared-memory: makes /dev/shm and System V objects Linux's, before main runs. */
#include <unistd.h>

__attribute__((constructor(101))) static void use_linuxs_memory(void)
{
	syscall(ABI_CALL_USE_LINUXS_MEMORY);
}
