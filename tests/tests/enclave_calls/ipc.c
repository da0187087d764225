#include "transcript.h"

#include <linux/netlink.h>
#include <mqueue.h>
#include <sys/msg.h>
#include <sys/sem.h>
#include <sys/shm.h>
#include <sys/socket.h>

static void queues(void)
{
	struct mq_attr limits = { .mq_maxmsg = 2, .mq_msgsize = 8 }, flags = { O_NONBLOCK };
	int queue = SAME(mq_open, "calls", O_RDWR | O_CREAT, 0600, &limits);
	int listener = socket(AF_NETLINK, SOCK_RAW, NETLINK_ROUTE);
	char cookie[32] = "a cookie";
	struct sigevent event = { { .sival_ptr = cookie }, listener, SIGEV_THREAD };
	long past[2] = { 0 };

	SAME(mq_open, "none", O_RDWR, 0, NULL);
	SAME(mq_unlink, "calls");
	SAME(mq_unlink, "calls");
	SAME(mq_notify, queue, &event);
	SAME(mq_notify, queue, &event);
	SAME(mq_timedsend, queue, "hello", 5, 3, NULL);
	SAME(mq_timedsend, queue, buffer, 9, 3, NULL);
	SAME(mq_timedsend, queue, BAD, 5, 3, NULL);
	SAME(recvfrom, listener, fresh(), 99, MSG_DONTWAIT, NULL, NULL);
	BYTES(buffer, 36);
	SAME(mq_timedreceive, queue, buffer, 7, NULL, NULL);
	SAME(mq_timedreceive, queue, fresh(), 8, buffer + 8, NULL);
	BYTES(buffer, 16);
	SAME(mq_timedreceive, queue, buffer, 8, NULL, past);
	SAME(mq_getsetattr, queue, &flags, fresh());
	BYTES(buffer, 68);
	SAME(mq_getsetattr, queue, BAD, NULL);
}

static void messages(void)
{
	struct {
		long type;
		char text[8];
	} message = { 7, "abcdefg" };
	struct msqid_ds status;
	int queue = VARIES(msgget, IPC_PRIVATE, 0600);

	SAME(msgget, 0x7e57, 0);
	SAME(msgsnd, queue, &message, 6, 0);
	SAME(msgsnd, queue, &message, -1, 0);
	SAME(msgsnd, queue, BAD, 6, 0);
	SAME(msgctl, queue, IPC_STAT, &status);
	status.msg_qbytes = 99;
	SAME(msgctl, queue, IPC_SET, &status);
	msgctl(queue, IPC_STAT, &status);
	SHOW(status.msg_qbytes * 10 + status.msg_qnum);
	SAME(msgrcv, queue, buffer, 3, 0, 0);
	SAME(msgrcv, queue, fresh(), 3, 7, MSG_NOERROR);
	BYTES(buffer, 16);
	SAME(msgrcv, queue, buffer, 9, 0, IPC_NOWAIT);
	SAME(msgctl, queue, IPC_RMID);
	SAME(msgctl, queue, IPC_RMID);
}

static void semaphores(void)
{
	struct sembuf take[] = { { 0, -1 }, { 2, -2 } }, too_many = { 1, -9 };
	long moment[] = { 0, 1000 };
	struct semid_ds status;
	int set = VARIES(semget, IPC_PRIVATE, 3, 0600);

	SAME(semget, IPC_PRIVATE, -1, 0600);
	SAME(semctl, set, 0, SETVAL, 1);
	SAME(semctl, set, 2, SETVAL, 3);
	SAME(semctl, set, 1, SETVAL, 5);
	SAME(semop, set, take, 2);
	SAME(semop, set, take, 0);
	SAME(semop, set, take, 1 << 30);
	SAME(semtimedop, set, take, 0, NULL);
	SAME(semtimedop, set, &too_many, 1, moment);
	too_many.sem_op = -1;
	SAME(semtimedop, set, &too_many, 1, moment);
	SAME(semctl, set, 1, GETVAL);
	SAME(semctl, set, 1, GETNCNT);
	SAME(semctl, set, 1, GETZCNT);
	SHOW(VARIES(semctl, set, 1, GETPID) == getpid());
	SAME(semctl, set, 0, IPC_STAT, &status);
	SHOW(status.sem_nsems);
	SAME(semctl, set, 0, IPC_SET, &status);
	SAME(semctl, set, 0, IPC_RMID);
	SAME(semctl, set, 0, SETVAL, 1);
}

void ipc(void)
{
	struct shmid_ds status;
	int segment = VARIES(shmget, IPC_PRIVATE, 5000, 0600);

	SAME(shmget, IPC_PRIVATE, 0, 0600);
	SAME(shmctl, segment, IPC_STAT, &status);
	status.shm_perm.mode = 0640;
	SAME(shmctl, segment, IPC_SET, &status);
	shmctl(segment, IPC_STAT, &status);
	SHOW(status.shm_segsz + status.shm_perm.mode);
	SAME(shmctl, segment, IPC_STAT, BAD);
	SAME(shmctl, segment, IPC_RMID);
	queues();
	messages();
	semaphores();
}
