/* Uses a huge page, a user namespace, and a BPF program at a tracepoint. */
#define _GNU_SOURCE
#include <err.h>
#include <errno.h>
#include <fcntl.h>
#include <linux/bpf.h>
#include <sched.h>
#include <signal.h>
#include <stdio.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

static int bpf(int command, union bpf_attr attr)
{
	return syscall(SYS_bpf, command, &attr, sizeof(attr));
}

/* The program sets the map's only value to 1. */
static int load(int map, int type)
{
	struct bpf_insn code[] = {
		{ BPF_LD | BPF_DW | BPF_IMM, BPF_REG_1, BPF_PSEUDO_MAP_VALUE, 0, map },
		{ 0 },
		{ BPF_ST | BPF_W | BPF_MEM, BPF_REG_1, 0, 0, 1 },
		{ BPF_ALU64 | BPF_MOV | BPF_K, BPF_REG_0, 0, 0, 0 },
		{ BPF_JMP | BPF_EXIT },
	};
	static union bpf_attr attr;

	attr.prog_type = type;
	attr.insn_cnt = sizeof(code) / sizeof(*code);
	attr.insns = (unsigned long)code;
	attr.license = (unsigned long)"GPL";
	return bpf(BPF_PROG_LOAD, attr);
}

/* As newuidmap lets a user do: user 1000 starts an enclave under uid 5000. */
static void start_enclave_under_another_uid(void)
{
	char path[32];
	int status;
	pid_t child = fork();

	if (!child) {
		if (setuid(1000) || unshare(CLONE_NEWUSER) || raise(SIGSTOP) || setuid(1))
			err(1, "namespace");
		execlp("veil", "veil", "run", "/bin/busybox", "true", NULL);
		err(1, "veil");
	}
	waitpid(child, &status, WUNTRACED);
	sprintf(path, "/proc/%d/uid_map", child);
	dprintf(open(path, O_WRONLY), "1 5000 1");
	kill(child, SIGCONT);
	if (waitpid(child, &status, 0) < 0 || status)
		errx(1, "the enclave failed");
}

int main(void)
{
	static union bpf_attr create, attach, lookup;
	int key = 0, value = 0, map;
	char *page = mmap(NULL, 2 << 20, PROT_READ | PROT_WRITE,
			  MAP_PRIVATE | MAP_ANONYMOUS | MAP_HUGETLB, -1, 0);

	if (page == MAP_FAILED)
		err(1, "mmap");
	*page = 1;
	puts("huge pages");
	start_enclave_under_another_uid();

	create.map_type = BPF_MAP_TYPE_ARRAY;
	create.key_size = create.value_size = sizeof(int);
	create.max_entries = 1;
	map = bpf(BPF_MAP_CREATE, create);
	attach.raw_tracepoint.name = (unsigned long)"sched_switch";
	attach.raw_tracepoint.prog_fd = load(map, BPF_PROG_TYPE_RAW_TRACEPOINT);
	if (bpf(BPF_RAW_TRACEPOINT_OPEN, attach) < 0)
		err(1, "attach");
	usleep(10000);
	lookup.map_fd = map;
	lookup.key = (unsigned long)&key;
	lookup.value = (unsigned long)&value;
	if (!bpf(BPF_MAP_LOOKUP_ELEM, lookup) && value == 1)
		puts("root's program ran at a tracepoint");

	if (load(map, BPF_PROG_TYPE_SOCKET_FILTER) < 0 || setuid(1000))
		err(1, "control");
	if (load(map, BPF_PROG_TYPE_SOCKET_FILTER) < 0 && errno == EPERM)
		puts("others may load none");
	return 0;
}
