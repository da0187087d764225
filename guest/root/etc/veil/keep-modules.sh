# shellcheck shell=sh
# Sourced by switch-root.sh. Shows the initrd's signed modules in the new root, with the disk's own.

# The disk's /lib may be a link that only makes sense inside it.
inside() { chroot "${new:?}" /run/veil/busybox "$@"; }

merge_modules() {
	inside test -d "$modules" && has_own=true || has_own=false
	if [ "${access:?}" = rw ]; then
		# What dkms installs must reach the disk.
		inside mkdir -p /lib/modules /lib/.veil-overlay
		layers=lowerdir=/run/veil/modules,upperdir=/lib/modules,workdir=/lib/.veil-overlay
	elif $has_own; then
		mkdir "${kept:?}/index" "$kept/overlay"
		layers=lowerdir=/lib/modules:/run/veil/modules,upperdir=/run/veil/index,workdir=/run/veil/overlay
	fi
	if [ -z "${layers-}" ] || ! inside mount -t overlay -o "$layers" modules /lib/modules; then
		! $has_own && inside mount --bind /run/veil/modules /lib/modules || return
		access=ro
	elif $has_own; then
		chroot "$new" depmod || echo "veil: depmod failed, so modprobe misses some modules" >&2
	fi
	# A module that was installed into RAM would be lost without a word.
	[ "$access" = rw ] || inside mount -o remount,bind,ro modules /lib/modules
}

modules=/lib/modules/$(uname -r)
if [ -d "$modules" ]; then
	cp -a /lib/modules /bin/busybox "$kept/"
	# Only a kernel's whole set of modules has this file.
	inside test -e "$modules/modules.order" || merge_modules ||
		echo "veil: cannot mount on the root disk's /lib/modules, so no more modules can load" >&2
	rm "$kept/busybox"
fi
