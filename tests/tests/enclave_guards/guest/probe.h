/* Drives /dev/veil by hand. `probe NAME` runs one scenario, and fails with a line that says why. */
#include <errno.h>
#include <fcntl.h>
#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

#include "inside.h"
#include "veil_enc.h"

#define READ_WRITE (PROT_READ | PROT_WRITE)
#define KILLED (128 + SIGKILL)
#define LENGTH(array) (sizeof(array) / sizeof(*(array)))
/* Places in the window, after the threads' orders. */
#define FLAG (WINDOW + PAGE_SIZE)
#define SPARE (WINDOW + 16 * PAGE_SIZE)

#define SAME(actual, expected) same((u64)(actual), (u64)(expected), #actual, __FILE__, __LINE__)
#define CHECK(condition) SAME(!!(condition), 1)
#define FAILS(call, error) SAME((call) == -1 ? errno : 0, error)

#define SCENARIO(name) \
	static void name(void); \
	static const struct scenario name##_entry __attribute__((used, section("scenarios"))) = \
		{ #name, name }; \
	static void name(void)

struct scenario {
	const char *name;
	void (*run)(void);
};

struct thread {
	int file;
	/* Chooses its stacks and the place of its orders. */
	unsigned int number;
	struct veil_enc_run run;
};

/* What follows the scenario's name on the command line, or 0. */
extern u64 size_argument;

void same(u64 actual, u64 expected, const char *what, const char *file, int line);

int create_enclave(u64 flags);
void fill_enclave(int file);
struct thread start_enclave(int file);
struct thread new_enclave(void);
struct thread new_thread(struct thread *parent, unsigned int number);

/* Returns as the ioctl does, but never for a signal. */
int resume(struct thread *thread);
void place_order(struct thread *thread, struct order order);
u64 give_order(struct thread *thread, struct order order);
#define ORDER(thread, ...) give_order(thread, (struct order){ __VA_ARGS__ })
#define OPERATE(thread, ...) ORDER(thread, ORDER_OPERATE, __VA_ARGS__)
void map_inside(struct thread *thread, u64 address, u64 pages, u64 kind);
/* Forks the enclave, and not the process. */
struct thread fork_enclave(struct thread *thread);
/* Puts machine code in the thread's page of private memory, and gives its address. */
u64 load_code(struct thread *thread, const char *code, size_t size);
#define RUN_CODE(thread, code, ...) \
	ORDER(thread, ORDER_CALL, load_code(thread, code, sizeof(code)), __VA_ARGS__)

/* The number after `key` in a file such as /proc/self/status. */
u64 number_in(const char *path, const char *key);
void write_file(const char *path, const char *text);
/* Moves the process into a new control group. */
void confine(const char *memory, const char *swap);
/* As a shell gives it. */
int status_of(pid_t child);
/*
 * Kills `size_argument` children and their groups, at seeded moments after their start or after
 * the first byte that they write to `output`.
 */
void kill_at_many_moments(pid_t (*start)(int output));
