// SPDX-License-Identifier: GPL-2.0-only
/*
 * The paths of the measured rules.
 *
 * Linux ties a watch to files that exist when its rule is added. A measured
 * watch follows its path as process 1 sees it: any call that may change where
 * the path leads looks it up again before it returns. It also remembers where
 * the path led before, so that a mount on top does not hide the file. A watch
 * holds no reference, so it keeps nothing from being unmounted.
 */

#include <linux/cred.h>
#include <linux/dcache.h>
#include <linux/file.h>
#include <linux/fs_struct.h>
#include <linux/init_task.h>
#include <linux/mm.h>
#include <linux/namei.h>
#include <linux/nsproxy.h>
#include <linux/pid_namespace.h>
#include <linux/slab.h>

#include "../../fs/mount.h"
#include "internal.h"

/* The oldest are kept, so that nobody can push them out. */
#define FORMER_ROUTES	4
/* A file that lies deeper counts as within every watch. That bounds the time under a lock. */
#define MAX_DEPTH	256

struct place {
	dev_t device;
	/* Tells a file from an earlier one that had its numbers. */
	u32 generation;
	unsigned long inode;
};

/* Where a path led when it was last looked up. */
struct route {
	struct rcu_head rcu;
	/* A later lookup has a higher one. */
	u64 ticket;
	/* How many of the places are the directories that hold the path's parts, from the root. */
	unsigned int steps;
	/* What is left of the path in the last of those directories. */
	const char *rest;
	/* Of the path's last part. Most names differ from it in that. */
	unsigned int last_length;
	/* The path leads through a symbolic link, and so through parts that are not known. */
	bool indirect;
	/* The lookup failed for a reason that will pass. */
	bool doubtful;
	/* If the file exists, it follows the steps, and then the roots of the mounts below it. */
	unsigned int count;
	struct place places[];
};

static struct watch {
	const char *path;
	struct route __rcu *route;
	/* These are never freed. */
	struct route *former[FORMER_ROUTES];
} watches[VEIL_LOG_MAX_WATCHES];

unsigned int veil_audit_watches __ro_after_init;

static DEFINE_SPINLOCK(route_lock);
/* The count of changes to process 1's mounts that the routes reflect. */
static u64 known_mounts;
/* A lookup failed, and the next call that is followed repeats it. */
static bool lookup_failed;

/* Returns the watch's number. */
int __init veil_audit_add_watch(const char *text, size_t length)
{
	char *path = kmemdup_nul(text, length, GFP_KERNEL | __GFP_NOFAIL);

	for (unsigned int i = 0; i < veil_audit_watches; i++) {
		if (!strcmp(watches[i].path, path)) {
			kfree(path);
			return i;
		}
	}
	if (veil_audit_watches == ARRAY_SIZE(watches) || path[0] != '/') {
		kfree(path);
		return -EINVAL;
	}

	watches[veil_audit_watches].path = path;
	return veil_audit_watches++;
}

static struct place place_of(const struct dentry *dentry)
{
	const struct inode *inode = d_inode_rcu(dentry);

	if (!inode)
		return (struct place){};
	return (struct place){ inode->i_sb->s_dev, inode->i_generation, inode->i_ino };
}

static bool same_place(struct place a, struct place b)
{
	return a.inode == b.inode && a.device == b.device && a.generation == b.generation;
}

/* The next in a walk of the tree of mounts under @top, or NULL. */
static struct mount *next_mount(struct mount *mount, struct mount *top)
{
	if (!list_empty(&mount->mnt_mounts))
		return list_first_entry(&mount->mnt_mounts, struct mount, mnt_child);

	for (; mount != top; mount = mount->mnt_parent) {
		if (!list_is_last(&mount->mnt_child, &mount->mnt_parent->mnt_mounts))
			return list_next_entry(mount, mnt_child);
	}
	return NULL;
}

/* Returns how many mounts lie below @path, of which it lists as many as there is @room for. */
static unsigned int list_mounts(const struct path *path, struct place *places, unsigned int room)
{
	unsigned int count = 0;
	struct mount *child;

	read_seqlock_excl(&mount_lock);
	list_for_each_entry(child, &real_mount(path->mnt)->mnt_mounts, mnt_child) {
		if (!is_subdir(child->mnt_mountpoint, path->dentry))
			continue;
		for (struct mount *mount = child; mount; mount = next_mount(mount, child)) {
			if (count < room)
				places[count] = place_of(mount->mnt.mnt_root);
			count++;
		}
	}
	read_sequnlock_excl(&mount_lock);
	return count;
}

/* Returns how many places the route has. It is whole only if there was @room for them. */
static unsigned int walk(const struct path *root, const char *path, char *prefix,
			 struct route *route, unsigned int room)
{
	const char *part = path + 1, *end;
	struct path here = *root;
	unsigned int count = 0;
	int error;

	path_get(&here);
	route->rest = part;
	for (; *part; part = end + !!*end) {
		route->places[count++] = place_of(here.dentry);
		route->steps = count;
		route->rest = part;
		path_put(&here);

		end = strchrnul(part, '/');
		strscpy(prefix, path, end - path + 1);
		error = vfs_path_lookup(root->dentry, root->mnt, prefix, 0, &here);
		/* As with Linux's watches, a link at the end is itself the file. */
		if (!error && *end && d_is_symlink(here.dentry)) {
			route->indirect = true;
			path_put(&here);
			error = vfs_path_lookup(root->dentry, root->mnt, prefix, LOOKUP_FOLLOW,
						&here);
		}
		route->doubtful = error == -ENOMEM || error == -EINTR || error == -ERESTARTSYS;
		if (error)
			return count;
	}

	route->places[count++] = place_of(here.dentry);
	if (d_is_dir(here.dentry))
		count += list_mounts(&here, route->places + count, room - count);
	path_put(&here);
	return count;
}

static struct route *find_route(const struct path *root, const char *path, char *prefix)
{
	/* A part takes two bytes or more. */
	unsigned int room = strlen(path) / 2 + 2;

	for (;;) {
		struct route *route = kvzalloc(struct_size(route, places, room),
					       GFP_KERNEL | __GFP_NOFAIL);

		route->count = walk(root, path, prefix, route, room);
		if (route->count <= room)
			return route;
		room = route->count;
		kvfree(route);
	}
}

/* Whether both routes reach the directory that would hold the file, and it is the same one. */
static bool same_directory(const struct route *a, const struct route *b)
{
	return a->steps == b->steps &&
	       same_place(a->places[a->steps - 1], b->places[b->steps - 1]);
}

/* Returns whether the watch now keeps @old, because the path has left its directory. */
static bool remember(struct watch *watch, struct route *old, const struct route *new)
{
	if (!old->steps || strchr(old->rest, '/') || same_directory(old, new))
		return false;

	for (int i = 0; i < FORMER_ROUTES; i++) {
		if (!watch->former[i]) {
			/* Pairs with the load in covers(). */
			smp_store_release(&watch->former[i], old);
			return true;
		}
		if (same_directory(watch->former[i], old))
			break;
	}
	return false;
}

static void set_route(struct watch *watch, struct route *route)
{
	if (route->doubtful)
		WRITE_ONCE(lookup_failed, true);

	scoped_guard(spinlock, &route_lock) {
		struct route *old = rcu_dereference_protected(watch->route,
							      lockdep_is_held(&route_lock));

		if (!old || (old->ticket < route->ticket && !route->doubtful)) {
			/* Remembered first, so that the file is never without a watch. */
			bool kept = old && remember(watch, old, route);

			rcu_assign_pointer(watch->route, route);
			route = kept ? NULL : old;
		}
	}
	if (route)
		kvfree_rcu(route, rcu);
}

/* Gives the count of changes to process 1's mounts, and its root unless @root is NULL. */
static bool look_at_init(u64 *mounts, struct path *root)
{
	struct task_struct *init;
	bool alive;

	guard(rcu)();
	init = READ_ONCE(init_pid_ns.child_reaper);
	task_lock(init);
	alive = init->fs && init->nsproxy;
	if (alive) {
		*mounts = READ_ONCE(init->nsproxy->mnt_ns->event);
		if (root)
			get_fs_root(init->fs, root);
	}
	task_unlock(init);
	return alive;
}

/* Has every watch looked up again when the call is over. */
void veil_audit_doubt_watches(struct audit_context *ctx)
{
	bitmap_fill(ctx->veil.stale, veil_audit_watches);
	ctx->veil.call.moved = true;
}

static bool may_have_moved_paths(struct audit_context *ctx)
{
	u64 mounts;

	switch (veil_audit_native_call(ctx)) {
	case __NR_mount:
	case __NR_umount2:
	case __NR_move_mount:
	case __NR_pivot_root:
		return look_at_init(&mounts, NULL) && mounts != READ_ONCE(known_mounts);
	case __NR_chroot:
	case __NR_setns:
		return is_global_init(current);
	default:
		return false;
	}
}

void veil_audit_note_result(struct audit_context *ctx)
{
	if (may_have_moved_paths(ctx) || (READ_ONCE(lookup_failed) && xchg(&lookup_failed, false)))
		veil_audit_doubt_watches(ctx);
}

/* It takes no lock around the lookups, so a slow file system holds up only this task. */
void veil_audit_resolve_watches(struct audit_context *ctx)
{
	static atomic64_t tickets;
	u64 mounts, ticket = atomic64_inc_return(&tickets);
	const struct cred *own;
	struct path root;
	unsigned int i;
	char *prefix;

	if (!look_at_init(&mounts, &root))
		return;

	prefix = kmalloc(PATH_MAX + 1, GFP_KERNEL | __GFP_NOFAIL);
	own = override_creds(&init_cred);
	for_each_set_bit(i, ctx->veil.stale, veil_audit_watches) {
		struct route *route = find_route(&root, watches[i].path, prefix);

		route->ticket = ticket;
		route->last_length = strlen(kbasename(watches[i].path));
		set_route(&watches[i], route);
	}
	revert_creds(own);
	kfree(prefix);
	path_put(&root);
	if (bitmap_full(ctx->veil.stale, veil_audit_watches))
		WRITE_ONCE(known_mounts, mounts);
	bitmap_zero(ctx->veil.stale, VEIL_LOG_MAX_WATCHES);
}

/* A rename can change a name meanwhile, but leaves it terminated. */
static bool is_named(const struct dentry *dentry, const char *name, size_t length)
{
	const char *own = READ_ONCE(dentry->d_name.name);

	return dentry->d_name.len == length && !strncmp(own, name, length);
}

/* This finds a file that did not exist at the lookup, even in directories that did not. */
static bool is_at_end_of(const struct route *route, const struct dentry *dentry)
{
	const char *end = route->rest + strlen(route->rest), *part;

	for (; end > route->rest; end = part - 1) {
		for (part = end; part[-1] != '/'; part--)
			;
		if (!is_named(dentry, part, end - part))
			return false;
		dentry = READ_ONCE(dentry->d_parent);
	}
	return route->steps && same_place(place_of(dentry), route->places[route->steps - 1]);
}

static bool is_target(const struct route *route, const struct dentry *dentry, struct place place)
{
	return (route->count > route->steps && same_place(place, route->places[route->steps])) ||
	       (dentry->d_name.len == route->last_length && is_at_end_of(route, dentry));
}

static bool is_mounted_below(const struct route *route, struct place place)
{
	for (unsigned int i = route->steps + 1; i < route->count; i++) {
		if (same_place(place, route->places[i]))
			return true;
	}
	return false;
}

/* Whether @dentry is one of the path's parts. */
static bool is_on_route(const char *path, const struct route *route, const struct dentry *dentry)
{
	struct place parent = place_of(READ_ONCE(dentry->d_parent));

	for (unsigned int i = 0; i < route->steps; i++) {
		const char *part = path + 1;

		path = strchrnul(part, '/');
		if (same_place(place_of(dentry), route->places[i]) ||
		    (same_place(parent, route->places[i]) && is_named(dentry, part, path - part)))
			return true;
	}
	return false;
}

static bool is_rename(const struct audit_context *ctx)
{
	int number = veil_audit_native_call(ctx);

	return number == __NR_rename || number == __NR_renameat || number == __NR_renameat2;
}

/* Whether @dentry is the file that the watch's path leads to, or once led to. */
static bool covers(const struct watch *watch, const struct dentry *dentry, struct place place)
{
	if (is_target(rcu_dereference(watch->route), dentry, place))
		return true;

	for (int i = 0; i < FORMER_ROUTES; i++) {
		/* Pairs with the store in remember(). */
		const struct route *former = smp_load_acquire(&watch->former[i]);

		if (!former || is_target(former, dentry, place))
			return former;
	}
	return false;
}

static void note_watch(struct audit_context *ctx, unsigned int number, const struct dentry *dentry,
		       bool changes)
{
	const struct watch *watch = &watches[number];
	const struct route *route = rcu_dereference(watch->route);
	bool at = covers(watch, dentry, place_of(dentry));

	if (changes) {
		bool on_route = at || is_on_route(watch->path, route, dentry);

		if (on_route || (route->indirect && (d_is_dir(dentry) || d_is_symlink(dentry)))) {
			__set_bit(number, ctx->veil.stale);
			ctx->veil.call.moved = true;
		}
		/* To move a directory is to move the watched file in it. */
		at |= on_route && is_rename(ctx);
	}
	if (at)
		__set_bit(number, ctx->veil.at);

	for (int depth = 0; !at; depth++) {
		struct place place = place_of(dentry);

		at = covers(watch, dentry, place) || is_mounted_below(route, place) ||
		     depth == MAX_DEPTH;
		if (IS_ROOT(dentry))
			break;
		dentry = READ_ONCE(dentry->d_parent);
	}
	if (at)
		__set_bit(number, ctx->veil.within);
}

/* Notes in @ctx which watches cover a file that the call has reached. */
void veil_audit_note_file(struct audit_context *ctx, const struct dentry *dentry, bool changes)
{
	int sequence = 0;

	guard(rcu)();
	for (;;) {
		read_seqbegin_or_lock(&rename_lock, &sequence);
		for (unsigned int i = 0; i < veil_audit_watches; i++)
			note_watch(ctx, i, dentry, changes);
		if (!need_seqretry(&rename_lock, sequence))
			break;
		sequence = 1;
	}
	done_seqretry(&rename_lock, sequence);
}

/* Whether the current task's program is the watch's file. The caller holds the RCU read lock. */
bool veil_audit_runs(unsigned int watch)
{
	struct file *program = in_task() && current->mm ? get_mm_exe_file(current->mm) : NULL;
	bool runs;

	if (!program)
		return false;

	runs = covers(&watches[watch], program->f_path.dentry, place_of(program->f_path.dentry));
	fput(program);
	return runs;
}
