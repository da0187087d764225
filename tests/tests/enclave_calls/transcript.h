/* Makes raw system calls, and prints of each what must be the same in every run. */
#pragma once

#define _GNU_SOURCE
#include <errno.h>
#include <fcntl.h>
#include <signal.h>
#include <stddef.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/uio.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

/* Older versions of musl lack these. */
#ifndef SYS_fchmodat2
#define SYS_fchmodat2 452
#endif
#ifndef SYS_cachestat
#define SYS_cachestat 451
#endif
#ifndef SYS_process_mrelease
#define SYS_process_mrelease 448
#endif
#ifndef SYS_quotactl_fd
#define SYS_quotactl_fd 443
#endif
#ifndef SYS_statmount
#define SYS_statmount 457
#define SYS_listmount 458
#define SYS_lsm_get_self_attr 459
#define SYS_lsm_set_self_attr 460
#define SYS_lsm_list_modules 461
#endif
#ifndef F_DUPFD_QUERY
#define F_DUPFD_QUERY 1027
#define F_CREATED_QUERY 1028
#endif
#ifndef AT_HANDLE_MNT_ID_UNIQUE
#define AT_HANDLE_MNT_ID_UNIQUE 1
#endif
#ifndef RWF_APPEND
#define RWF_APPEND 16
#endif
#ifndef RENAME_EXCHANGE
#define RENAME_NOREPLACE 1
#define RENAME_EXCHANGE 2
#endif

#define SIX(a, b, c, d, e, f, ...) (long)(a), (long)(b), (long)(c), (long)(d), (long)(e), (long)(f)
#define NOTE(varies, name, number, text, ...) \
	note(varies, name, text, syscall(number, SIX(__VA_ARGS__, 0, 0, 0, 0, 0, 0)))
/* Prints the result or the error. */
#define SAME(name, ...) NOTE(0, #name, SYS_##name, #__VA_ARGS__, __VA_ARGS__)
/* Prints the error, but of a result only that there was one. */
#define VARIES(name, ...) NOTE(1, #name, SYS_##name, #__VA_ARGS__, __VA_ARGS__)
#define SHOW(value) printf("  %s: %ld\n", #value, (long)(value))
#define BYTES(pointer, size) show_bytes(#pointer, pointer, size)
/* Prints how far into `buffer` a call has written. */
#define FOOTPRINT() SHOW(written())
/* Copies a value to the end of memory, so that reading more of it fails. */
#define AT_EDGE(value) memcpy(edge - sizeof(value), &(value), sizeof(value))

/* No mapping is here, and no descriptor has this number. */
#define BAD ((void *)8)
#define KERNEL ((void *)-4096L)
#define CLOSED 99
#define NOBODY 0x3ffffff

/* Where accessible memory ends. */
extern char *edge;
/* Refilled by `fresh`, so that a call's writes show, and no others. */
extern char buffer[4096];

long note(int varies, const char *name, const char *text, long result);
void show_bytes(const char *name, const void *pointer, size_t size);
void *fresh(void);
size_t written(void);
int file_with(const char *name, const char *text);
/* Catches the signal without SA_RESTART. */
void catch_signal(int number);
/* Interrupts the calls that follow, until called with 0. */
void interrupt_every(long microseconds);

void transfers(void);
void descriptors(void);
void files(void);
void sockets(void);
void polling(void);
void clocks(void);
void signals(void);
void processes(void);
void ipc(void);
void privileges(void);
void mounts(void);
void whole_system(void);
void disks(void);
void devices(void);
