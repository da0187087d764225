/* What forks share: pages until they are written, the family's area, and a lock in it. */
#include "probe.h"

#define PRIVATE (MAP_KIND_PRIVATE | READ_WRITE)
#define PAGE_FAULT (FAULTED + 14)
#define FAMILY_PAGES ((ADDRESS_END - FAMILY) / PAGE_SIZE)
#define FAR ((u64)HEAP << 8)

static volatile u64 *const flag = (void *)FLAG;
static volatile u64 *const spare = (void *)SPARE;

static u64 frames(void)
{
	return number_in("/proc/self/status", "RssAnon:") / 4;
}

static struct thread founder(void)
{
	struct thread it = new_enclave();

	map_inside(&it, FAMILY, FAMILY_PAGES, MAP_KIND_FAMILY);
	return it;
}

static struct thread running_fork(struct thread *thread)
{
	struct thread copy = fork_enclave(thread);

	SAME(resume(&copy), 0);
	return copy;
}

SCENARIO(a_family_shares_its_area_and_a_stranger_sees_nothing)
{
	struct thread it = founder(), stranger = founder(), copy = running_fork(&it);

	SAME(ORDER(&copy, ORDER_FILL, FAMILY, 100, 7), 0);
	SAME(ORDER(&it, ORDER_CHECK, FAMILY, 100, 7), 0);
	SAME(ORDER(&stranger, ORDER_CHECK, FAMILY, 100, 7), 100);
	SAME(ORDER(&it, ORDER_READ, ADDRESS_END), PAGE_FAULT);

	/* Code runs from an alias that allows it, and never from the area itself. */
	ORDER(&it, ORDER_WRITE, FAMILY, 0xc300000007b8);
	SAME(ORDER(&it, ORDER_CALL, FAMILY), PAGE_FAULT);
	SAME(ORDER(&copy, ORDER_CALL, HEAP), PAGE_FAULT);
	SAME(OPERATE(&copy, OP_MAP, HEAP, 1, MAP_KIND_ALIAS | PROT_EXEC, FAMILY), 0);
	SAME(ORDER(&copy, ORDER_CALL, HEAP), 7);
	SAME(ORDER(&copy, ORDER_WRITE, HEAP, 0), PAGE_FAULT);

	SAME(OPERATE(&copy, OP_MAP, HEAP, 2, MAP_KIND_COPY | READ_WRITE, FAMILY), 0);
	SAME(ORDER(&copy, ORDER_READ, HEAP + PAGE_SIZE), 7 + FAMILY + PAGE_SIZE);
	ORDER(&copy, ORDER_WRITE, HEAP + PAGE_SIZE, 1);
	SAME(ORDER(&copy, ORDER_READ, HEAP + PAGE_SIZE), 1);
	close(it.file);
	SAME(ORDER(&copy, ORDER_CHECK, FAMILY + PAGE_SIZE, 99, 7), 0);
}

static void *scribble(void *thread)
{
	/* 1: movq $1, (%rdi); cmpq $0, (%rsi); je 1b; ret */
	RUN_CODE(thread, "\x48\xc7\x07\x01\x00\x00\x00\x48\x83\x3e\x00\x74\xf3\xc3", FAMILY, FLAG);
	return NULL;
}

/* The frame that is discarded is the next that the pool hands out. */
SCENARIO(no_member_reaches_a_discarded_frame)
{
	struct thread it = founder(), other;
	pthread_t task;

	ORDER(&it, ORDER_WRITE, FAMILY + PAGE_SIZE, 1);
	map_inside(&it, HEAP, 200, PRIVATE);
	ORDER(&it, ORDER_WRITE, HEAP, 0);
	other = running_fork(&it);
	other.number = 1;
	SAME(pthread_create(&task, NULL, scribble, &other), 0);

	for (u64 page = HEAP + PAGE_SIZE; page < HEAP + 100 * PAGE_SIZE; page += PAGE_SIZE) {
		SAME(ORDER(&it, ORDER_AWAIT, FAMILY, 5), 5);
		map_inside(&it, FAMILY, 1, MAP_KIND_NONE);
		SAME(ORDER(&it, ORDER_READ, page), 0);
		SAME(ORDER(&it, ORDER_READ, page), 0);
	}
	*flag = 1;
	pthread_join(task, NULL);
}

SCENARIO(a_holder_no_longer_counts_once_it_is_a_zombie)
{
	struct thread it = founder();

	SAME(OPERATE(&it, OP_MAP, HEAP, 1, MAP_KIND_ALIAS, FAMILY), 0);
	for (int round = 0; round < 12; round++) {
		struct thread copy = fork_enclave(&it);
		pid_t child = fork();

		if (!child) {
			close(it.file);
			/* It is killed before its first run, while idle, or while inside. */
			if (round % 3)
				SAME(resume(&copy), 0);
			if (round % 3 == 2)
				ORDER(&copy, ORDER_AWAIT, FLAG);
			pause();
		}
		close(copy.file);
		usleep(round * 3000);
		SAME(OPERATE(&it, OP_HOLDERS, FAMILY), 2);
		kill(child, SIGKILL);
		SAME(status_of(child), KILLED);
		SAME(OPERATE(&it, OP_HOLDERS, FAMILY), 1);
	}
}

/* If a sandbox copied a page at its first write, Linux would see the frames that this takes. */
SCENARIO(a_vaults_fork_shares_nothing_that_it_can_write)
{
	for (u64 flags = 0; flags <= VEIL_ENC_FLAG_VAULT; flags += VEIL_ENC_FLAG_VAULT) {
		int file = create_enclave(flags);
		struct thread it, copy;
		u64 before;

		fill_enclave(file);
		it = start_enclave(file);
		SAME(resume(&it), 0);
		map_inside(&it, HEAP, 1000, PRIVATE);
		ORDER(&it, ORDER_FILL, HEAP, 1000, 7);
		before = frames();
		copy = running_fork(&it);
		SAME(frames() - before > 500, !!flags);

		before = frames();
		SAME(ORDER(&copy, ORDER_FILL, HEAP, 1000, 8), 0);
		SAME(frames() > before + 500, !flags);
		SAME(ORDER(&it, ORDER_CHECK, HEAP, 1000, 7), 0);
		SAME(OPERATE(&copy, OP_MAP, FAMILY, FAMILY_PAGES, MAP_KIND_FAMILY),
		     flags ? ERROR_BAD_REQUEST : 0);
		close(copy.file);
		close(it.file);
	}
}

SCENARIO(a_move_takes_loans_along)
{
	struct thread it = new_enclave();

	SAME(OPERATE(&it, OP_MAP, HEAP, 4, MAP_KIND_OUTSIDE | READ_WRITE, SPARE), 0);
	ORDER(&it, ORDER_WRITE, HEAP + PAGE_SIZE, 1);
	SAME(OPERATE(&it, OP_MOVE, HEAP, 4, FAR), 0);
	SAME(ORDER(&it, ORDER_READ, HEAP + PAGE_SIZE), PAGE_FAULT);
	SAME(ORDER(&it, ORDER_READ, FAR + PAGE_SIZE), 1);
	ORDER(&it, ORDER_WRITE, FAR, 2);
	SAME(spare[0], 2);
	SAME(munmap((void *)SPARE, 4 * PAGE_SIZE), 0);
	SAME(ORDER(&it, ORDER_READ, FAR + PAGE_SIZE), FAULTED + VECTOR_NO_LOAN);
}

SCENARIO(page_tables_go_with_their_last_page)
{
	struct thread it = new_enclave();
	u64 before = frames();

	for (u64 page = HEAP; page < HEAP + (size_argument << 30); page += 1 << 30) {
		map_inside(&it, page, 1, PRIVATE);
		ORDER(&it, ORDER_WRITE, page, 1);
		map_inside(&it, page, 1, MAP_KIND_NONE);
	}
	CHECK(frames() < before + 100);
}

static struct thread limited_enclave(u64 pages)
{
	struct veil_enc_limit limit = { WINDOW, WINDOW_PAGES * PAGE_SIZE, pages };
	int file = create_enclave(0);
	struct thread it;

	SAME(ioctl(file, VEIL_IOCTL_ENC_LIMIT, &limit), 0);
	fill_enclave(file);
	it = start_enclave(file);
	SAME(resume(&it), 0);
	map_inside(&it, HEAP, 1 << 20, PRIVATE);
	return it;
}

/* Either way, frames that one member was given come back from another. */
SCENARIO(a_limit_is_not_used_up_by_what_relatives_free)
{
	struct thread it = limited_enclave(400), reader;

	map_inside(&it, FAMILY, FAMILY_PAGES, MAP_KIND_FAMILY);
	reader = running_fork(&it);
	for (int round = 0; round < 20; round++) {
		SAME(ORDER(&it, ORDER_FILL, FAMILY, 64, round), 0);
		map_inside(&reader, FAMILY, 64, MAP_KIND_NONE);
	}
	for (int round = 0; round < 5; round++) {
		struct thread copy = running_fork(&it);

		SAME(ORDER(&it, ORDER_FILL, HEAP, 220, round), 0);
		close(copy.file);
	}
	place_order(&it, (struct order){ ORDER_FILL, HEAP, 400 });
	FAILS(resume(&it), ENOMEM);
}

/* The lock's word, and the flag that its holder waits for, are shared with child processes. */
static volatile u64 *const lock = (void *)SPARE, *const go = (void *)SPARE + 8;

static void share_lock(u64 may_go)
{
	SAME(mmap((void *)SPARE, PAGE_SIZE, READ_WRITE, MAP_SHARED | MAP_ANONYMOUS | MAP_FIXED, -1, 0),
	     SPARE);
	*go = may_go;
}

static void work_under_lock(u64 limit, int tells_driver)
{
	struct thread it = limited_enclave(limit);

	it.run.busy = tells_driver ? SPARE : 0;
	place_order(&it, (struct order){ ORDER_LOCKED, SPARE, HEAP, 48 });
	FAILS(resume(&it), ENOMEM);
	close(it.file);
}

SCENARIO(a_kill_waits_for_the_lock_to_be_released_but_not_for_ever)
{
	enum { UNTOLD, RELEASES, NEVER_RELEASES };

	for (int way = UNTOLD; way <= NEVER_RELEASES; way++) {
		pid_t child;

		share_lock(0);
		child = fork();
		if (!child)
			work_under_lock(0, way != UNTOLD);
		while (!*lock)
			usleep(1000);
		kill(child, SIGKILL);
		*go = way == RELEASES;
		SAME(status_of(child), KILLED);
		SAME(*lock, way != RELEASES);
	}
}

SCENARIO(running_out_of_memory_leaves_no_lock_held)
{
	for (int tells_driver = 0; tells_driver <= 1; tells_driver++) {
		pid_t child;

		share_lock(1);
		work_under_lock(200, tells_driver);
		SAME(*lock, !tells_driver);

		child = fork();
		if (!child) {
			confine("3M", "0");
			work_under_lock(0, tells_driver);
		}
		SAME(status_of(child), KILLED);
		SAME(*lock, !tells_driver);
	}
}

SCENARIO(a_run_without_its_last_field_still_works)
{
	struct thread it = new_enclave();
	struct veil_enc_run *run = (void *)SPARE - offsetof(struct veil_enc_run, busy);

	SAME(munmap((void *)SPARE, PAGE_SIZE), 0);
	place_order(&it, (struct order){ ORDER_WRITE, DATA + 64, 7 });
	memcpy(run, &it.run, offsetof(struct veil_enc_run, busy));
	FAILS(ioctl(it.file, VEIL_IOCTL_ENC_RUN, run), EFAULT);
	SAME(ioctl(it.file, 0xc030b913, run), 0);
	SAME(run->value, 7);
}
