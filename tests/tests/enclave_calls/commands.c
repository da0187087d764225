/* The optional commands of ioctl, fcntl, the socket options and System V's calls. */
#include "transcript.h"

#include <netinet/in.h>
#include <sched.h>
#include <sys/socket.h>

#include <asm/ioctls.h>
#include <asm/termbits.h>
#include <linux/blkpg.h>
#include <linux/blkzoned.h>
#include <linux/ethtool.h>
#include <linux/fiemap.h>
#include <linux/filter.h>
#include <linux/fs.h>
#include <linux/fsmap.h>
#include <linux/hdreg.h>
#include <linux/if.h>
#include <linux/if_packet.h>
#include <linux/if_tun.h>
#include <linux/loop.h>
#include <linux/netlink.h>
#include <linux/nsfs.h>
#include <linux/random.h>
#include <linux/rtc.h>
#include <linux/serial.h>
#include <linux/sockios.h>
#include <linux/vm_sockets.h>
#include <linux/watchdog.h>
#include <sys/msg.h>
#include <sys/sem.h>
#include <sys/shm.h>
#include <sys/sysmacros.h>

/* The headers of Linux 6.1 lack these. */
#define EXT4_IOC_GETVERSION _IOR('f', 3, long)
#define EXT4_IOC_SETVERSION _IOW('f', 4, long)
#define EXT4_IOC_GROUP_EXTEND _IOW('f', 7, long)
#define EXT4_IOC_ALLOC_DA_BLKS _IO('f', 12)
#define EXT4_IOC_MOVE_EXT _IOWR('f', 15, char[40])
#define EXT4_IOC_RESIZE_FS _IOW('f', 16, long)
#define EXT4_IOC_PRECACHE_EXTENTS _IO('f', 18)
#define EXT4_IOC_GET_ES_CACHE _IOWR('f', 42, struct fiemap)
#define EXT4_IOC_GETFSUUID _IOR('f', 44, long)
#define EXT4_IOC_SETFSUUID _IOW('f', 44, long)
#ifndef SO_PEERPIDFD
#define SO_PEERPIDFD 77
#endif
#ifndef FS_IOC_GETFSUUID
#define FS_IOC_GETFSUUID _IOR(0x15, 0, char[17])
#define FS_IOC_GETFSSYSFSPATH _IOR(0x15, 1, char[129])
#endif
#ifndef NS_GET_MNTNS_ID
#define NS_GET_MNTNS_ID _IOR(NSIO, 5, long)
#define NS_GET_PID_FROM_PIDNS _IOR(NSIO, 6, int)
#define NS_GET_TGID_FROM_PIDNS _IOR(NSIO, 7, int)
#define NS_GET_PID_IN_PIDNS _IOR(NSIO, 8, int)
#define NS_GET_TGID_IN_PIDNS _IOR(NSIO, 9, int)
#endif

#define IOCTL(fd, name, command, argument) \
	NOTE(0, "ioctl", SYS_ioctl, #fd ", " name, fd, command, argument)
/* Prints all that the command writes. */
#define GETS(fd, command) (IOCTL(fd, #command, command, fresh()), BYTES(buffer, written()))
/* Prints only how much. */
#define FILLS(fd, command) (IOCTL(fd, #command, command, fresh()), FOOTPRINT())
/* The value ends where memory does. */
#define SETS(fd, command, ...) IOCTL(fd, #command, command, AT_EDGE((__VA_ARGS__)))
#define DOES(fd, command) IOCTL(fd, #command, command, 0)

#define LOOP 77

static void file_commands(int file)
{
	struct fiemap *map = fresh();
	struct fsmap_head *space = (void *)buffer;
	struct file_dedupe_range *same = (void *)buffer;
	int other = file_with("mounted/other", "text"), block = 0;
	struct fsxattr attributes;

	SAME(ioctl, file, FS_IOC_FIEMAP, map);
	*map = (struct fiemap){ 0, -1, -1 };
	SAME(ioctl, file, FS_IOC_FIEMAP, map);
	SHOW(map->fm_flags);
	*map = (struct fiemap){ 0, -1, FIEMAP_FLAG_SYNC };
	SAME(ioctl, file, FS_IOC_FIEMAP, map);
	BYTES(map, 36);
	map->fm_extent_count = 9;
	SAME(ioctl, file, FS_IOC_FIEMAP, map);
	SHOW(map->fm_extents[0].fe_length);
	FOOTPRINT();
	SAME(ioctl, file, EXT4_IOC_GET_ES_CACHE, map);
	memset(fresh(), 0, sizeof(*space));
	space->fmh_count = 2;
	memset(&space->fmh_keys[1], 0xff, offsetof(struct fsmap, fmr_length));
	SAME(ioctl, file, FS_IOC_GETFSMAP, space);
	BYTES(buffer, written());
	memset(fresh(), 0, sizeof(*same) + sizeof(*same->info));
	same->dest_count = 1, same->src_length = 4, same->info[0].dest_fd = other;
	SAME(ioctl, file, FIDEDUPERANGE, same);
	SAME(ioctl, other, FICLONE, file);
	SETS(other, FICLONERANGE, (struct file_clone_range){ file });
	SETS(file, EXT4_IOC_MOVE_EXT, (int[10]){ 0, CLOSED });
	SAME(ioctl, file, FIBMAP, &block);
	SHOW(block != 0);
	GETS(file, FIOQSIZE), GETS(file, FIGETBSZ);
	SETS(file, FS_IOC_SETFLAGS, (int){ FS_NODUMP_FL | FS_EXTENT_FL }), GETS(file, FS_IOC_GETFLAGS);
	SETS(file, FS_IOC_SETVERSION, (int){ 5 }), FILLS(other, FS_IOC_GETFLAGS);
	SETS(file, EXT4_IOC_SETVERSION, (int){ 7 });
	GETS(file, FS_IOC_GETVERSION), GETS(file, EXT4_IOC_GETVERSION);
	SAME(ioctl, file, FS_IOC_FSGETXATTR, &attributes);
	attributes.fsx_xflags |= FS_XFLAG_NOATIME;
	SETS(file, FS_IOC_FSSETXATTR, attributes), GETS(file, FS_IOC_FSGETXATTR);
	DOES(file, EXT4_IOC_ALLOC_DA_BLKS), DOES(file, EXT4_IOC_PRECACHE_EXTENTS);

	DOES(file, FIFREEZE), DOES(file, FITHAW), DOES(file, FITHAW);
	SETS(file, FITRIM, (struct fstrim_range){ 0, -1 });
	SETS(file, FS_IOC_SETFSLABEL, (char[FSLABEL_MAX]){ "label" });
	SAME(ioctl, file, FS_IOC_GETFSLABEL, fresh());
	puts(buffer);
	SETS(file, EXT4_IOC_SETFSUUID, (int[]){ 16, 0, 1, 2, 3, 4 });
	*(long *)fresh() = 0;
	for (int round = 0; round < 2; round++)
		SAME(ioctl, file, EXT4_IOC_GETFSUUID, buffer), BYTES(buffer, 28);
	GETS(file, FS_IOC_GETFSUUID), GETS(file, FS_IOC_GETFSSYSFSPATH);
	SETS(file, EXT4_IOC_GROUP_EXTEND, (int){ 1 }), SETS(file, EXT4_IOC_RESIZE_FS, (long){ 1 });

	SAME(fcntl, file, F_DUPFD_QUERY, file), SAME(fcntl, file, F_DUPFD_QUERY, other);
	SAME(fcntl, file, F_CREATED_QUERY);
	SAME(fcntl, file, F_NOTIFY, DN_MODIFY);
	SAME(fcntl, file, F_GETOWNER_UIDS, buffer);
	SAME(fcntl, file, F_SET_RW_HINT, AT_EDGE((long){ 2 }));
	SAME(fcntl, file, F_GET_RW_HINT, fresh());
	BYTES(buffer, 12);
	close(other);
}

static void swap(void)
{
	int file = open("mounted/swap", O_WRONLY | O_CREAT, 0600);

	memset(buffer, 0, sizeof(buffer));
	memcpy(buffer + 1024, (int[]){ 1, 15 }, 8);
	memcpy(buffer + 4086, "SWAPSPACE2", 10);
	for (int i = 0; i < 16; i++)
		write(file, buffer, 4096);
	fsync(file);
	close(file);
	SAME(swapon, "mounted/swap", 0), SAME(swapon, "mounted/swap", 0);
	SAME(swapoff, "mounted/swap"), SAME(swapoff, "mounted/swap");
}

static void block_commands(int disk)
{
	struct blkpg_partition partition = { 1 << 20, 1 << 20, 1 };
	struct blkpg_ioctl_arg change = { BLKPG_ADD_PARTITION, 0, sizeof(partition), &partition };
	struct blk_zone_range zones = { 0 };
	long range[] = { 0, 4096 };

	GETS(disk, BLKGETSIZE), GETS(disk, BLKGETSIZE64), FILLS(disk, BLKGETDISKSEQ);
	SAME(ioctl, disk, BLKRASET, 64), GETS(disk, BLKRAGET);
	SAME(ioctl, disk, BLKFRASET, 32), GETS(disk, BLKFRAGET);
	SETS(disk, BLKBSZSET, (int){ 2048 }), GETS(disk, BLKBSZGET);
	GETS(disk, BLKSSZGET), GETS(disk, BLKPBSZGET), GETS(disk, BLKSECTGET), GETS(disk, BLKIOMIN);
	GETS(disk, BLKIOOPT), GETS(disk, BLKALIGNOFF), GETS(disk, BLKROTATIONAL);
	GETS(disk, BLKDISCARDZEROES), GETS(disk, BLKGETZONESZ), GETS(disk, BLKGETNRZONES);
	GETS(disk, HDIO_GETGEO);
	SETS(disk, BLKREPORTZONE, (struct blk_zone_report){ 0 });
	SETS(disk, BLKRESETZONE, zones), SETS(disk, BLKOPENZONE, zones);
	SETS(disk, BLKCLOSEZONE, zones), SETS(disk, BLKFINISHZONE, zones);
	SETS(disk, BLKDISCARD, range), SETS(disk, BLKSECDISCARD, range), SETS(disk, BLKZEROOUT, range);
	DOES(disk, BLKFLSBUF);
	SETS(disk, BLKPG, change);
	SAME(access, "/sys/class/block/loop77p1", F_OK);
	change.data = BAD;
	SETS(disk, BLKPG, change);
	DOES(disk, BLKRRPART);
	SETS(disk, BLKROSET, (int){ 1 }), GETS(disk, BLKROGET), SETS(disk, BLKROSET, (int){ 0 });
}

/* The folder has `image`, an ext4 file system. */
void disks(void)
{
	int control = open("/dev/loop-control", O_RDWR), image = open("image", O_RDWR), disk, file;
	struct loop_config config = { image, .info = { .lo_flags = LO_FLAGS_PARTSCAN } };

	if (unshare(CLONE_NEWNS) || syscall(SYS_mount, NULL, "/", NULL, MS_REC | MS_PRIVATE, NULL))
		abort();
	VARIES(ioctl, control, LOOP_CTL_GET_FREE);
	SAME(ioctl, control, LOOP_CTL_ADD, LOOP);
	disk = open("/dev/loop77", O_RDWR);
	SETS(disk, LOOP_CONFIGURE, config);
	SAME(ioctl, disk, LOOP_SET_FD, image), SAME(ioctl, disk, LOOP_CHANGE_FD, image);
	strcpy((char *)config.info.lo_file_name, "a name");
	SETS(disk, LOOP_SET_STATUS64, config.info);
	SAME(ioctl, disk, LOOP_GET_STATUS64, fresh());
	BYTES(buffer + 24, 212);
	DOES(disk, LOOP_SET_CAPACITY), DOES(disk, LOOP_SET_DIRECT_IO);
	SAME(ioctl, disk, LOOP_SET_BLOCK_SIZE, 1024);

	mkdir("mounted", 0700);
	SAME(mount, "/dev/loop77", "mounted", "ext4", 0, NULL);
	file = file_with("mounted/file", "text");
	file_commands(file);
	close(file);
	swap();
	SAME(umount2, "mounted", 0);
	block_commands(disk);
	DOES(disk, LOOP_CLR_FD);
	close(disk);
	SAME(ioctl, control, LOOP_CTL_REMOVE, LOOP);
}

static void terminal_commands(void)
{
	int master = open("/dev/ptmx", O_RDWR | O_NOCTTY), line;
	struct termios locked = { 0 };
	short modes[9];

	GETS(master, TIOCGPTLCK), SETS(master, TIOCSPTLCK, (int){ 0 });
	line = syscall(SYS_ioctl, master, TIOCGPTPEER, O_RDWR | O_NOCTTY);
	SAME(ioctl, line, TCGETA, modes);
	modes[3] = 0;
	SETS(line, TCSETA, modes), SETS(line, TCSETAW, modes), SETS(line, TCSETAF, modes);
	GETS(line, TCGETA);
	DOES(line, TCSBRKP), DOES(line, TIOCSBRK), DOES(line, TIOCCBRK);
	DOES(line, TIOCEXCL), GETS(line, TIOCGEXCL), DOES(line, TIOCNXCL);
	SETS(line, TIOCSETD, (int){ 0 }), GETS(line, TIOCGETD), FILLS(line, TIOCGDEV);
	SETS(line, TIOCSSOFTCAR, (int){ 1 }), GETS(line, TIOCGSOFTCAR);
	SETS(line, TIOCSLCKTRMIOS, locked), GETS(line, TIOCGLCKTRMIOS);
	GETS(line, TIOCMGET), GETS(line, TIOCGICOUNT), SETS(line, TIOCMSET, (int){ 0 });
	SETS(line, TIOCMBIS, (int){ 0 }), SETS(line, TIOCMBIC, (int){ 0 });
	SETS(master, TIOCPKT, (int){ 1 }), GETS(master, TIOCGPKT);
	SAME(ioctl, master, TIOCSIG, SIGINT), SAME(ioctl, master, TIOCSIG, SIGKILL);
	SETS(line, TIOCSTI, (char){ 'x' }), GETS(line, FIONREAD);
	DOES(CLOSED, TIOCCONS), DOES(line, TIOCVHANGUP);
}

static struct ifreq *named(const char *name)
{
	return (void *)strcpy(fresh(), name);
}

#define OF_INTERFACE(fd, command) (IOCTL(fd, #command, command, named("new")), BYTES(buffer, 44))
#define TO_INTERFACE(fd, command, field, ...) \
	(named("new")->field = __VA_ARGS__, IOCTL(fd, #command, command, buffer))

static void interface_commands(int fd)
{
	struct sockaddr address = { AF_INET, { 0, 0, 127, 1, 0, 1 } };
	struct sockaddr mask = { AF_INET, { 0, 0, -1, -1 } }, link = { AF_UNSPEC, { 1, 0, 94 } };
	struct ifconf list = { 0 };

	strcpy(named("lo")->ifr_newname, "new");
	SAME(ioctl, fd, SIOCSIFNAME, buffer);
	TO_INTERFACE(fd, SIOCSIFFLAGS, ifr_flags, IFF_UP), OF_INTERFACE(fd, SIOCGIFFLAGS);
	TO_INTERFACE(fd, SIOCSIFMTU, ifr_mtu, 9000), OF_INTERFACE(fd, SIOCGIFMTU);
	TO_INTERFACE(fd, SIOCSIFTXQLEN, ifr_qlen, 77), OF_INTERFACE(fd, SIOCGIFTXQLEN);
	TO_INTERFACE(fd, SIOCSIFADDR, ifr_addr, address), OF_INTERFACE(fd, SIOCGIFADDR);
	TO_INTERFACE(fd, SIOCSIFNETMASK, ifr_addr, mask), OF_INTERFACE(fd, SIOCGIFNETMASK);
	TO_INTERFACE(fd, SIOCSIFBRDADDR, ifr_addr, address), OF_INTERFACE(fd, SIOCGIFBRDADDR);
	TO_INTERFACE(fd, SIOCSIFDSTADDR, ifr_addr, address), OF_INTERFACE(fd, SIOCGIFDSTADDR);
	TO_INTERFACE(fd, SIOCSIFHWADDR, ifr_addr, link);
	TO_INTERFACE(fd, SIOCSIFHWBROADCAST, ifr_addr, link);
	TO_INTERFACE(fd, SIOCADDMULTI, ifr_addr, link), TO_INTERFACE(fd, SIOCDELMULTI, ifr_addr, link);
	OF_INTERFACE(fd, SIOCGIFMETRIC), OF_INTERFACE(fd, SIOCGIFMAP), OF_INTERFACE(fd, SIOCGIFINDEX);
	SAME(ioctl, fd, SIOCGIFCONF, &list);
	SHOW(list.ifc_len);
	for (int room = 39; room < 200; room += 99) {
		list = (struct ifconf){ room, { fresh() } };
		SAME(ioctl, fd, SIOCGIFCONF, &list);
		SHOW(list.ifc_len + (list.ifc_buf == buffer));
		BYTES(buffer, 44);
	}
	list.ifc_buf = BAD;
	SAME(ioctl, fd, SIOCGIFCONF, &list);
}

static void socket_options(int fd)
{
	struct sock_filter code[] = { BPF_STMT(BPF_LD | BPF_LEN, 0), BPF_STMT(BPF_RET, 9) };
	struct sock_fprog filter = { 2, AT_EDGE(code) };
	int link = socket(AF_NETLINK, SOCK_RAW, NETLINK_ROUTE), packets = socket(AF_PACKET, SOCK_RAW, 0);
	int local = socket(AF_UNIX, SOCK_STREAM, 0), length = 0, value = 3;

	SAME(setsockopt, fd, SOL_SOCKET, SO_ATTACH_FILTER, &filter, sizeof(filter));
	SAME(setsockopt, fd, SOL_SOCKET, SO_ATTACH_REUSEPORT_CBPF, &filter, sizeof(filter));
	for (int round = 0; round < 2; round++) {
		SAME(getsockopt, fd, SOL_SOCKET, SO_GET_FILTER, fresh(), &length);
		SHOW(length);
		BYTES(buffer, 20);
	}
	filter.len = 3;
	SAME(setsockopt, fd, SOL_SOCKET, SO_ATTACH_FILTER, &filter, sizeof(filter));
	SAME(setsockopt, link, SOL_NETLINK, NETLINK_ADD_MEMBERSHIP, &value, 4);
	length = 6;
	SAME(getsockopt, link, SOL_NETLINK, NETLINK_LIST_MEMBERSHIPS, fresh(), &length);
	SHOW(length);
	BYTES(buffer, 12);
	SAME(setsockopt, packets, SOL_PACKET, PACKET_AUXDATA, &value, 4);
	SAME(getsockopt, packets, SOL_PACKET, PACKET_AUXDATA, fresh(), &length);
	BYTES(buffer, 8);
	SAME(setsockopt, fd, SOL_IP, IP_MSFILTER, memset(buffer, 0, 20), 20);

	socketpair(AF_UNIX, SOCK_STREAM, 0, (int *)buffer);
	SAME(getsockopt, *(int *)buffer, SOL_SOCKET, SO_PEERPIDFD, &value, &length);
	SHOW(value * 10 + fcntl(value, F_GETFD));

	/* The error for an unknown option depends on the socket. */
	for (int *each = (int[]){ fd, local, 1, CLOSED, -1 }; *each >= 0; each++) {
		SAME(setsockopt, *each, 999, 1, &value, 4);
		SAME(getsockopt, *each, 999, 1, &value, &length);
		SAME(setsockopt, *each, SOL_SOCKET, 999, &value, 1);
		SAME(getsockopt, *each, SOL_SOCKET, 999, &value, BAD);
	}
}

static void system_v(void)
{
	int set = semget(IPC_PRIVATE, 1, 0600), queue = msgget(IPC_PRIVATE, 0600);
	int segment = shmget(IPC_PRIVATE, 1, 0600);

	SAME(semctl, 0, 0, IPC_INFO, fresh()), BYTES(buffer, 44);
	VARIES(semctl, 0, 0, SEM_INFO, fresh()), FOOTPRINT();
	SAME(semctl, NOBODY, 0, SEM_STAT, buffer), SAME(semctl, NOBODY, 0, SEM_STAT_ANY, buffer);
	VARIES(msgctl, 0, IPC_INFO, fresh()), BYTES(buffer, 36);
	VARIES(msgctl, 0, MSG_INFO, fresh()), FOOTPRINT();
	VARIES(msgctl, queue, MSG_STAT, fresh()), FOOTPRINT();
	VARIES(msgctl, queue, MSG_STAT_ANY, fresh()), FOOTPRINT();
	VARIES(shmctl, 0, IPC_INFO, fresh()), BYTES(buffer, 76);
	VARIES(shmctl, 0, SHM_INFO, fresh()), FOOTPRINT();
	SAME(shmctl, NOBODY, SHM_STAT, buffer), SAME(shmctl, NOBODY, SHM_STAT_ANY, buffer);
	SAME(shmctl, segment, SHM_LOCK), SAME(shmctl, segment, SHM_UNLOCK);
	semctl(set, 0, IPC_RMID);
}

static void namespace_commands(int fd)
{
	int network = DOES(fd, SIOCGSKNS), user = DOES(network, NS_GET_USERNS);
	int processes = open("/proc/self/ns/pid", O_RDONLY), tree = open("/proc/self/ns/mnt", O_RDONLY);

	SHOW(fcntl(network, F_GETFD) + fcntl(user, F_GETFD));
	DOES(network, NS_GET_NSTYPE), DOES(user, NS_GET_PARENT), GETS(user, NS_GET_OWNER_UID);
	GETS(tree, NS_GET_MNTNS_ID);
	SAME(ioctl, processes, NS_GET_PID_FROM_PIDNS, 1), SAME(ioctl, processes, NS_GET_PID_IN_PIDNS, 1);
	SAME(ioctl, processes, NS_GET_TGID_FROM_PIDNS, 1);
	SAME(ioctl, processes, NS_GET_TGID_IN_PIDNS, 1);
}

void devices(void)
{
	int random = open("/dev/random", O_WRONLY), path = open(".", O_PATH), fd;
	/* Where the guest has no such device, only the errors are compared. */
	int rtc = open("/dev/rtc0", O_RDONLY), tunnel;
	struct ifreq tap = { .ifr_name = "tap%d", .ifr_flags = IFF_TAP };

	if (SAME(unshare, CLONE_NEWNET | CLONE_NEWIPC))
		return;
	fd = socket(AF_INET, SOCK_DGRAM, 0);
	terminal_commands();
	interface_commands(fd);
	socket_options(fd);
	system_v();
	namespace_commands(fd);
	SETS(fd, FIOSETOWN, (int){ 1 }), GETS(fd, SIOCGPGRP);
	SETS(fd, SIOCSPGRP, (int){ 0 }), GETS(fd, FIOGETOWN);
	GETS(fd, SIOCGSTAMP), GETS(fd, SIOCGSTAMPNS);
	GETS(socket(AF_INET, SOCK_STREAM, 0), SIOCOUTQNSD);
	SAME(ioctl, path, 0x7e57), SAME(fcntl, path, 999);

	FILLS(random, RNDGETENTCNT), SETS(random, RNDADDTOENTCNT, (int){ -1 });
	SETS(random, RNDADDENTROPY, (int[]){ 0, 4, 7 }), DOES(random, RNDRESEEDCRNG);
	tunnel = open("/dev/net/tun", O_RDWR);
	SAME(ioctl, tunnel, TUNSETIFF, &tap);
	puts(tap.ifr_name);
	*(int *)(named(tap.ifr_name)->ifr_data = buffer + 64) = ETHTOOL_GDRVINFO;
	SAME(ioctl, fd, SIOCETHTOOL, buffer);
	BYTES(buffer + 64, written() - 64);
	buffer[67] = 0x7e;
	SAME(ioctl, fd, SIOCETHTOOL, buffer);
	GETS(tunnel, TUNGETIFF), GETS(tunnel, TUNGETFEATURES), DOES(tunnel, TUNSETPERSIST);
	DOES(tunnel, TUNSETOWNER), DOES(tunnel, TUNSETGROUP), DOES(tunnel, TUNSETOFFLOAD);
	FILLS(rtc, RTC_RD_TIME), FILLS(rtc, RTC_WKALM_RD), DOES(rtc, RTC_UIE_ON), DOES(rtc, RTC_UIE_OFF);
	SETS(rtc, RTC_SET_TIME, (struct rtc_time){ -1 });
	SETS(rtc, RTC_WKALM_SET, (struct rtc_wkalrm){ .time = { -1 } });
	GETS(open("/dev/vsock", O_RDONLY), IOCTL_VM_SOCKETS_GET_LOCAL_CID);
	/* Opening a watchdog would arm it. */
	GETS(fd, WDIOC_GETSUPPORT), GETS(fd, WDIOC_GETSTATUS), GETS(fd, WDIOC_GETBOOTSTATUS);
	GETS(fd, WDIOC_GETTIMEOUT), GETS(fd, WDIOC_GETPRETIMEOUT), GETS(fd, WDIOC_GETTIMELEFT);
	SETS(fd, WDIOC_SETTIMEOUT, (int){ 9 }), SETS(fd, WDIOC_SETPRETIMEOUT, (int){ 9 });
	SETS(fd, WDIOC_SETOPTIONS, (int){ 0 }), DOES(fd, WDIOC_KEEPALIVE);
}
