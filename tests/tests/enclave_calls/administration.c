/* The calls for privileges, keys, mounts and the whole system. */
#include "transcript.h"

#include <linux/capability.h>
#include <linux/fanotify.h>
#include <linux/kcmp.h>
#include <linux/keyctl.h>
#include <linux/landlock.h>
#include <linux/mount.h>
#include <linux/prctl.h>
#include <linux/quota.h>
#include <linux/dqblk_xfs.h>
#include <linux/reboot.h>
#include <sched.h>
#include <sys/timex.h>
#include <sys/utsname.h>

/* The headers of Linux 6.1 lack these. */
#define LSM_ATTR_CURRENT 100
#define LSM_FLAG_SINGLE 1
#define LSM_ID_APPARMOR 104
#define LANDLOCK_RULE_NET_PORT 2
#define FSCONFIG_CMD_CREATE_EXCL 8
#ifndef PR_GET_MDWE
#define PR_GET_MDWE 66
#endif

enum {
	SYSLOG_ACTION_CLOSE,
	SYSLOG_ACTION_OPEN,
	SYSLOG_ACTION_READ,
	SYSLOG_ACTION_READ_ALL,
	SYSLOG_ACTION_READ_CLEAR,
	SYSLOG_ACTION_CLEAR,
	SYSLOG_ACTION_CONSOLE_OFF,
	SYSLOG_ACTION_CONSOLE_ON,
	SYSLOG_ACTION_CONSOLE_LEVEL,
	SYSLOG_ACTION_SIZE_UNREAD,
	SYSLOG_ACTION_SIZE_BUFFER,
};

static void capabilities(void)
{
	static const unsigned constant[2] = { _LINUX_CAPABILITY_VERSION_3 };
	unsigned header[2] = { 0 }, sets[6];

	SAME(capget, header, NULL);
	SHOW(header[0]);
	header[0] = 7;
	SAME(capget, header, fresh());
	SHOW(header[0]);
	SAME(capget, constant, fresh());
	BYTES(buffer, 28);
	SAME(capget, constant, BAD);
	SAME(capget, BAD, buffer);
	header[0] = _LINUX_CAPABILITY_VERSION_1;
	SAME(capget, header, fresh());
	BYTES(buffer, 28);
	SAME(capset, header, AT_EDGE(((unsigned[]){ ~0, ~0, 0 })));
	header[0] = 7;
	SAME(capset, header, BAD);
	SAME(capget, header, sets);
	sets[2] = 1 << CAP_KILL;
	SAME(capset, header, sets);
	SAME(prctl, PR_CAP_AMBIENT, PR_CAP_AMBIENT_RAISE, CAP_KILL);
	SAME(prctl, PR_CAP_AMBIENT, PR_CAP_AMBIENT_IS_SET, CAP_KILL);
	SAME(prctl, PR_CAP_AMBIENT, PR_CAP_AMBIENT_IS_SET, CAP_KILL, 1L << 40);
	SAME(prctl, PR_CAPBSET_DROP, CAP_MKNOD);
	SAME(prctl, PR_CAPBSET_READ, CAP_MKNOD);
	SAME(prctl, PR_SET_SECUREBITS, 16);
	SAME(prctl, PR_GET_SECUREBITS);
}

static void options(void)
{
	SAME(prctl, PR_SET_NAME, memset(edge - 15, 'n', 15));
	SAME(prctl, PR_SET_NO_NEW_PRIVS, 1, 1);
	SAME(prctl, PR_SET_PTRACER, PR_SET_PTRACER_ANY);
	SAME(prctl, PR_GET_SECCOMP);
	SAME(prctl, PR_SET_TIMING, 1);
	SAME(prctl, PR_GET_TIMING);
	SAME(prctl, PR_GET_TSC, fresh());
	BYTES(buffer, 8);
	SAME(prctl, PR_MCE_KILL, PR_MCE_KILL_SET, PR_MCE_KILL_EARLY);
	SAME(prctl, PR_MCE_KILL_GET);
	SAME(prctl, PR_SET_THP_DISABLE, 1);
	SAME(prctl, PR_GET_THP_DISABLE);
	SAME(prctl, PR_SET_IO_FLUSHER, 1);
	SAME(prctl, PR_GET_IO_FLUSHER);
	SAME(prctl, PR_GET_MDWE);
	SAME(prctl, PR_SCHED_CORE, PR_SCHED_CORE_GET, 0, 0, buffer);
	SAME(prctl, PR_TASK_PERF_EVENTS_DISABLE);
	SAME(prctl, PR_TASK_PERF_EVENTS_ENABLE);
}

static void keys(void)
{
	int ring = VARIES(keyctl, KEYCTL_JOIN_SESSION_KEYRING, NULL);
	int key = VARIES(add_key, "user", "calls", "secret", 6, ring);
	int inner = VARIES(add_key, "keyring", "inner", NULL, 0, ring);

	SAME(add_key, "user", "calls", BAD, 6, ring);
	SHOW(VARIES(request_key, "user", "calls", NULL, 0) == key);
	SAME(request_key, "user", "none", NULL, 0);
	SHOW(VARIES(keyctl, KEYCTL_GET_KEYRING_ID, KEY_SPEC_SESSION_KEYRING, 0) == ring);
	SHOW(VARIES(keyctl, KEYCTL_SEARCH, ring, "user", "calls", 0) == key);
	SAME(keyctl, KEYCTL_UPDATE, key, "another", 7);
	for (int room = 0; room < 12; room += 4) {
		SAME(keyctl, KEYCTL_READ, key, fresh(), room);
		BYTES(buffer, 12);
	}
	SAME(keyctl, KEYCTL_READ, key, NULL, 99);
	SAME(keyctl, KEYCTL_READ, key, BAD, 99);
	SAME(keyctl, KEYCTL_CHOWN, key, -1, 7);
	SAME(keyctl, KEYCTL_SETPERM, key, 0x3f3f0000);
	SAME(keyctl, KEYCTL_DESCRIBE, key, fresh(), 99);
	BYTES(buffer, 32);
	SAME(keyctl, KEYCTL_GET_SECURITY, key, fresh(), 9);
	BYTES(buffer, 4);
	SAME(keyctl, KEYCTL_CAPABILITIES, fresh(), 5);
	BYTES(buffer, 8);
	SAME(keyctl, KEYCTL_SET_TIMEOUT, key, 999);
	SAME(keyctl, KEYCTL_LINK, key, inner);
	SAME(keyctl, KEYCTL_UNLINK, key, ring);
	SAME(keyctl, KEYCTL_MOVE, key, inner, ring, 0);
	SAME(keyctl, KEYCTL_RESTRICT_KEYRING, inner, NULL, NULL);
	SAME(keyctl, KEYCTL_SET_REQKEY_KEYRING, KEY_REQKEY_DEFL_SESSION_KEYRING);
	SAME(keyctl, KEYCTL_ASSUME_AUTHORITY, 0);
	SAME(keyctl, KEYCTL_INSTANTIATE, key, "x", 1, 0);
	SAME(keyctl, KEYCTL_NEGATE, key, 1, 0);
	SAME(keyctl, KEYCTL_REJECT, key, 1, EIO, 0);
	VARIES(keyctl, KEYCTL_GET_PERSISTENT, -1, ring);
	SAME(keyctl, KEYCTL_REVOKE, key);
	SAME(keyctl, KEYCTL_INVALIDATE, inner);
	SAME(keyctl, KEYCTL_CLEAR, ring);
	SAME(keyctl, 999);
	fflush(stdout);
	if (!fork()) {
		SAME(keyctl, KEYCTL_SESSION_TO_PARENT);
		exit(0);
	}
	wait(NULL);
}

static void scheduling(void)
{
	unsigned attributes[16] = { 48, SCHED_BATCH, 0, 0, 3 };
	int child, handle;

	SAME(sched_setattr, 0, attributes, 0);
	SAME(sched_getattr, 0, fresh(), 99, 0);
	BYTES(buffer, 24);
	FOOTPRINT();
	SAME(sched_getattr, 0, edge - 56, 99, 0);
	SAME(sched_getattr, 0, buffer, 8, 0);
	attributes[0] = sizeof(attributes);
	attributes[15] = 1;
	SAME(sched_setattr, 0, attributes, 0);
	SHOW(attributes[0]);
	SAME(ioprio_set, 1, 0, 2 << 13 | 5);
	SAME(ioprio_set, 9, 0, 0);
	SAME(ioprio_get, 1, 0);
	SAME(ioprio_get, 9, 0);
	SAME(personality, 8);
	SAME(personality, 0xffffffff);
	uname(fresh());
	puts(((struct utsname *)buffer)->machine);

	fflush(stdout);
	child = fork();
	while (!child)
		pause();
	handle = syscall(SYS_pidfd_open, child, 0);
	SAME(kcmp, getpid(), child, KCMP_FILE, 1, 1);
	SAME(kcmp, getpid(), child, KCMP_FILE, 1, CLOSED);
	SAME(kcmp, child, child, KCMP_FS);
	SAME(kcmp, child, child, KCMP_EPOLL_TFD, 1, BAD);
	SHOW(fcntl(SAME(pidfd_getfd, handle, 1, 0), F_GETFD));
	SAME(pidfd_getfd, handle, CLOSED, 0);
	SAME(process_mrelease, handle, 0);
	kill(child, SIGKILL);
	wait(NULL);
}

static void security_modules(void)
{
	struct landlock_ruleset_attr handled = { LANDLOCK_ACCESS_FS_MAKE_DIR };
	struct landlock_path_beneath_attr rule = { LANDLOCK_ACCESS_FS_MAKE_DIR };
	unsigned size = 1;
	int rules;

	SAME(lsm_list_modules, fresh(), &size, 0);
	SHOW(size);
	SAME(lsm_list_modules, buffer, &size, 0);
	BYTES(buffer, size + 4);
	size = 8;
	SAME(lsm_get_self_attr, LSM_ATTR_CURRENT, fresh(), &size, 0);
	SAME(lsm_get_self_attr, LSM_ATTR_CURRENT, buffer, &size, 0);
	BYTES(buffer, size + 4);
	*(long *)fresh() = LSM_ID_APPARMOR;
	SAME(lsm_get_self_attr, LSM_ATTR_CURRENT, buffer, &size, LSM_FLAG_SINGLE);
	BYTES(buffer, size + 4);
	SAME(lsm_set_self_attr, LSM_ATTR_CURRENT, buffer, 8, 0);

	mkdir("allowed", 0700);
	rule.parent_fd = open("allowed", O_PATH);
	SAME(landlock_create_ruleset, NULL, 0, LANDLOCK_CREATE_RULESET_VERSION);
	SAME(landlock_create_ruleset, BAD, 0, LANDLOCK_CREATE_RULESET_VERSION);
	rules = SAME(landlock_create_ruleset, &handled, sizeof(handled), 0);
	SHOW(fcntl(rules, F_GETFD));
	SAME(landlock_add_rule, rules, LANDLOCK_RULE_PATH_BENEATH, AT_EDGE(rule), 0);
	SAME(landlock_add_rule, rules, LANDLOCK_RULE_NET_PORT, AT_EDGE(((long[]){ 1, 80 })), 0);
	SAME(landlock_restrict_self, CLOSED, 0);
	SAME(landlock_restrict_self, rules, 0);
	SAME(mkdir, "allowed/a", 0700);
	SAME(mkdir, "b", 0700);
}

void privileges(void)
{
	options();
	keys();
	scheduling();
	security_modules();
	capabilities();
}

static void handles(void)
{
	struct file_handle *handle = fresh();
	long mount[2] = { -1, -1 };
	int folder = open(".", O_RDONLY), watcher;

	close(file_with("file", "text"));
	handle->handle_bytes = 0;
	SAME(name_to_handle_at, AT_FDCWD, "file", handle, mount, 0);
	SHOW(handle->handle_bytes);
	SHOW(mount[0] >> 32 == -1 && (int)mount[0] != -1);
	SAME(name_to_handle_at, AT_FDCWD, "file", handle, mount, AT_HANDLE_MNT_ID_UNIQUE);
	SHOW(mount[0] > 0);
	BYTES(buffer + 8 + handle->handle_bytes, 4);
	SAME(read, SAME(open_by_handle_at, folder, handle, O_RDONLY), buffer + 200, 9);
	handle->handle_bytes = 999;
	SAME(open_by_handle_at, folder, handle, O_RDONLY);
	SAME(name_to_handle_at, AT_FDCWD, "file", handle, mount, 0);

	watcher = SAME(fanotify_init, FAN_CLOEXEC | FAN_NONBLOCK, O_RDONLY);
	SHOW(fcntl(watcher, F_GETFD));
	SAME(fanotify_init, -1, 0);
	SAME(fanotify_mark, watcher, FAN_MARK_ADD, FAN_OPEN, AT_FDCWD, "file");
	SAME(fanotify_mark, watcher, FAN_MARK_ADD, FAN_OPEN, AT_FDCWD, "none");
	close(open("file", O_RDONLY));
	SAME(read, watcher, buffer, 99);
	SAME(read, ((struct fanotify_event_metadata *)buffer)->fd, buffer + 200, 9);
	close(watcher);
}

static void list_mounts(void)
{
	enum { TYPE = 9, MOUNT_POINT = 27, STRINGS = 512 };
	/* Its size, a mount (the root), and the bits of the fields that are wanted. */
	long request[] = { 24, -1, 0 }, ids[99];
	int count = SAME(listmount, request, ids, 99, 0), *fields = (int *)buffer;

	SAME(listmount, request, fresh(), 1, 0);
	FOOTPRINT();
	SAME(listmount, BAD, ids, 99, 0);
	request[1] = ids[count - 1];
	request[2] = 0x30;
	SAME(statmount, AT_EDGE(request), fresh(), sizeof(buffer), 0);
	printf("  %s on %s\n", buffer + STRINGS + fields[TYPE], buffer + STRINGS + fields[MOUNT_POINT]);
	FOOTPRINT();
	SAME(statmount, request, buffer, STRINGS, 0);
}

#define QUOTA(command)                                                                          \
	(NOTE(0, "quotactl", SYS_quotactl, #command, (unsigned)command << 8, "none", 0, fresh()), \
	 NOTE(0, "quotactl_fd", SYS_quotactl_fd, #command, 1, (unsigned)command << 8, 0, buffer))

static void quotas(void)
{
	QUOTA(Q_SYNC), QUOTA(Q_QUOTAON), QUOTA(Q_QUOTAOFF), QUOTA(Q_GETFMT), QUOTA(Q_GETINFO);
	QUOTA(Q_SETINFO), QUOTA(Q_GETQUOTA), QUOTA(Q_SETQUOTA), QUOTA(Q_GETNEXTQUOTA);
	QUOTA(Q_XQUOTAON), QUOTA(Q_XQUOTAOFF), QUOTA(Q_XGETQUOTA), QUOTA(Q_XSETQLIM);
	QUOTA(Q_XGETQSTAT), QUOTA(Q_XQUOTARM), QUOTA(Q_XQUOTASYNC), QUOTA(Q_XGETQSTATV);
	QUOTA(Q_XGETNEXTQUOTA);
}

void mounts(void)
{
	struct mount_attr read_only = { MOUNT_ATTR_RDONLY };
	int first = open("/proc/self/ns/mnt", O_RDONLY), context, tree;
	struct stat status;

	/* A burst starts the thread that polls, and Linux allows these only to a lone thread. */
	for (int i = 0; i < 3000; i++)
		lseek(first, 0, SEEK_CUR);
	SAME(setns, first, CLONE_NEWNS);
	SAME(setns, first, CLONE_NEWNET);
	SAME(chdir, "/tmp/calls");
	SAME(unshare, 1);
	if (SAME(unshare, CLONE_NEWNS))
		return;
	SAME(mount, NULL, "/", NULL, MS_REC | MS_PRIVATE, NULL);
	mkdir("a", 0700);
	mkdir("b", 0700);
	SAME(mount, "none", "a", "none", 0, NULL);
	SAME(mount, "none", "a", "tmpfs", 0, BAD);
	SAME(mount, "none", "a", "tmpfs", 0, strcpy(edge - 9, "mode=751"));
	stat("a", &status);
	SHOW(status.st_mode);
	SAME(ustat, status.st_dev, fresh());
	FOOTPRINT();
	SAME(ustat, 0, buffer);
	list_mounts();
	SHOW(fcntl(SAME(open_tree, AT_FDCWD, "a", OPEN_TREE_CLONE | OPEN_TREE_CLOEXEC), F_GETFD));
	SAME(open_tree, AT_FDCWD, "none", 0);
	SAME(umount2, "a", 0);
	SAME(umount2, "a", 0);

	SAME(fsopen, "none", 0);
	context = SAME(fsopen, "tmpfs", FSOPEN_CLOEXEC);
	SHOW(fcntl(context, F_GETFD));
	SAME(fsconfig, context, FSCONFIG_SET_STRING, "mode", "715", 0);
	SAME(fsconfig, context, FSCONFIG_SET_FLAG, "inode64", NULL, 0);
	SAME(fsconfig, context, FSCONFIG_SET_FLAG, "inode64", "x", 0);
	SAME(fsconfig, context, FSCONFIG_SET_BINARY, "mode", "x", 1);
	SAME(fsconfig, context, FSCONFIG_SET_PATH, "mode", "a", AT_FDCWD);
	SAME(fsconfig, context, FSCONFIG_SET_PATH_EMPTY, "mode", "", 1);
	SAME(fsconfig, context, FSCONFIG_SET_FD, "mode", NULL, 1);
	SAME(fsconfig, context, 99, NULL, NULL, 0);
	SAME(fsmount, context, 0, 0);
	SAME(fsconfig, context, FSCONFIG_CMD_CREATE, NULL, NULL, 0);
	SAME(fsconfig, context, FSCONFIG_CMD_CREATE_EXCL, NULL, NULL, 0);
	tree = SAME(fsmount, context, 0, 0);
	SHOW(fcntl(tree, F_GETFD));
	SAME(move_mount, tree, "", AT_FDCWD, "none", MOVE_MOUNT_F_EMPTY_PATH);
	SAME(move_mount, tree, "", AT_FDCWD, "b", MOVE_MOUNT_F_EMPTY_PATH);
	stat("b", &status);
	SHOW(status.st_mode);
	SAME(fspick, AT_FDCWD, "a", 0);
	SAME(fsconfig, SAME(fspick, AT_FDCWD, "b", 0), FSCONFIG_CMD_RECONFIGURE, NULL, NULL, 0);
	chdir("b");
	mkdir("root", 0700);
	SAME(mount, "none", "root", "tmpfs", 0, NULL);
	SAME(mount_setattr, AT_FDCWD, "root", 0, &read_only, 8);
	SAME(mount_setattr, AT_FDCWD, "root", 0, AT_EDGE(read_only), sizeof(read_only));
	SAME(mkdir, "root/a", 0700);
	handles();
	quotas();
	chroot(".");
	SAME(pivot_root, "none", "root");
	SAME(pivot_root, "root", "root");
}

void whole_system(void)
{
	struct timex *clock = fresh();
	struct utsname names;
	int folder = open(".", O_RDONLY), file = file_with("file", "no module");

	if (SAME(unshare, CLONE_NEWUTS))
		return;
	SAME(sethostname, memcpy(edge - 4, "host", 4), 4);
	SAME(sethostname, "host", -1);
	SAME(setdomainname, "domain", 6);
	SAME(setdomainname, BAD, 6);
	uname(&names);
	printf("  %s.%s\n", names.nodename, names.domainname);

	clock->modes = 0;
	SAME(adjtimex, clock);
	SHOW(clock->tick);
	FOOTPRINT();
	clock->modes = ADJ_TICK;
	SAME(clock_adjtime, CLOCK_REALTIME, clock);
	clock->tick = 1;
	SAME(adjtimex, clock);
	SAME(clock_adjtime, CLOCK_MONOTONIC, clock);
	SAME(settimeofday, NULL, NULL);
	SAME(settimeofday, AT_EDGE(((long[]){ 0, -1 })), NULL);

	SAME(getdents, folder, buffer, 8);
	for (long size = SAME(getdents, folder, fresh(), 99), at = 0; at < size; at += buffer[at + 16])
		printf("  %s %d\n", buffer + at + 18, buffer[at + buffer[at + 16] - 1]);
	SAME(sysfs, 3);
	SAME(sysfs, 2, SAME(sysfs, 1, "tmpfs"), fresh());
	BYTES(buffer, 8);
	SAME(cachestat, file, AT_EDGE(((long[]){ 0, 0 })), fresh(), 0);
	BYTES(buffer, 44);
	SAME(cachestat, CLOSED, buffer, buffer, 0);
	SAME(acct, "none");
	SAME(init_module, "no module", 9, "");
	SAME(finit_module, CLOSED, "", 0);
	SAME(delete_module, "none", 0);
	SAME(kexec_file_load, CLOSED, CLOSED, 1, "", 0);
	SAME(reboot, LINUX_REBOOT_MAGIC1, LINUX_REBOOT_MAGIC2, LINUX_REBOOT_CMD_CAD_ON);
	SAME(reboot, 0, 0, LINUX_REBOOT_CMD_RESTART2, "text");
	SAME(syslog, SYSLOG_ACTION_OPEN), SAME(syslog, SYSLOG_ACTION_CLOSE);
	SAME(syslog, SYSLOG_ACTION_SIZE_BUFFER);
	VARIES(syslog, SYSLOG_ACTION_SIZE_UNREAD);
	SHOW(VARIES(syslog, SYSLOG_ACTION_READ_ALL, fresh(), 4000) > 0 && buffer[0] == '<');
	BYTES(buffer + 4000, 4);
	SAME(syslog, SYSLOG_ACTION_READ, buffer, 0);
	SAME(syslog, SYSLOG_ACTION_READ_CLEAR, buffer, -1);
	SAME(syslog, SYSLOG_ACTION_CONSOLE_LEVEL, NULL, 99);
	setsid();
	SAME(vhangup, 0);

	/* The rest would disturb other tests if it succeeded. */
	if (setuid(65534))
		return;
	SAME(vhangup, 0);
	SAME(syslog, SYSLOG_ACTION_CLEAR);
	SAME(syslog, SYSLOG_ACTION_CONSOLE_OFF), SAME(syslog, SYSLOG_ACTION_CONSOLE_ON);
}
