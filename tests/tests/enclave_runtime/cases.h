/* `cases NAME [NUMBER]` runs one case, which ends with status 0 if all its checks held. */

#define _GNU_SOURCE
#include <errno.h>
#include <fcntl.h>
#include <pthread.h>
#include <signal.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/time.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

#define PAGE 4096L
#define READ_WRITE (PROT_READ | PROT_WRITE)

#define CHECK(condition) ((condition) ? (void)0 : failed(__FILE__, __LINE__, #condition))
#define FAILS(call, error) CHECK((errno = 0, (long)(call)) == -1 && errno == (error))

#define CASE(name)                                                  \
	static void name(void);                                     \
	__attribute__((constructor)) static void add_##name(void)   \
	{                                                           \
		add_case(#name, name);                              \
	}                                                           \
	static void name(void)

extern long number;
extern char *own_path;

void add_case(const char *name, void (*run)(void));
_Noreturn void failed(const char *file, int line, const char *condition);

char *map_zeros(size_t size, int sharing);
/* An unlinked file of `size` zeros. */
int new_file(size_t size);
/* Gives the child's wait status. */
int status_of(pid_t child);
void on_signal(int signal, void (*handler)(int, siginfo_t *, void *), int flags);
/* Sends SIGALRM at this interval; 0 stops it. */
void tick_every(long microseconds);
int64_t nanoseconds(clockid_t clock);
pthread_t start(void *(*run)(void *), void *argument);
void *join(pthread_t thread);
