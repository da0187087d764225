# shellcheck shell=sh
# Sourced by /init when the measured command line has root=. Makes that disk the root, and starts
# its init. Any failure ends the first process, and so the VM: nothing else is tried.
# The arguments are those of `veil init`.

fail() {
	echo "veil: $*" >&2
	exit 1
}

access=ro flags='' type=ext4 init=/sbin/init is_image=false has_disks=false
for word in ${command_line:?}; do
	case $word in
	ro | rw) access=$word ;;
	rootflags=*) flags=,${word#*=} ;;
	rootfstype=*) type=${word#*=} ;;
	init=*) init=${word#*=} ;;
	veil.root=image) is_image=true ;;
	veil.disk=*) has_disks=true ;;
	esac
done
set +f

new=/mnt/root
mkdir -p $new
case ${root:?} in
/dev/*) device=$root ;;
*) device=$(findfs "$root") ;;
esac
[ -b "$device" ] || fail "root=$root: there is no such disk"
mount -t "$type" -o "$access$flags" "$device" $new || fail "root=$root: cannot mount it as $type"
# A disk from `veilctl image` cannot be written, so all changes outside /usr are kept in RAM.
if $is_image; then
	mkdir /mnt/ram /mnt/merged
	mount -t tmpfs -o mode=755,size=25% changes /mnt/ram
	mkdir /mnt/ram/upper /mnt/ram/work
	mount -t overlay -o lowerdir=$new,upperdir=/mnt/ram/upper,workdir=/mnt/ram/work root /mnt/merged ||
		fail "the root disk needs a kernel with overlayfs"
	mount --bind $new/usr /mnt/merged/usr
	new=/mnt/merged
fi
mount -t tmpfs -o nosuid,nodev,mode=755 tmpfs $new/run || fail "root=$root: it has no /run"
kept=$new/run/veil
units=$new/run/systemd/system
mkdir -p $kept $units/multi-user.target.wants $units/basic.target.wants $units/sysinit.target.wants
mkdir -m 700 $kept/secrets $kept/ssh
cp /usr/bin/veil $kept/
cp -a /etc/veil/units/* $units/
if [ -e $new/etc/systemd/system/ssh.service ]; then
	rm -r $units/ssh.service.d
fi

# shellcheck source=guest/root/etc/veil/keep-modules.sh
. /etc/veil/keep-modules.sh

# These take the place of the guest tools' units, which may be older.
sed 's|/usr/bin/veil|/run/veil/veil|' /etc/veil/veil-relay.service >$units/veil-relay.service
cp /etc/veil/veil-relay.socket $units/
ln -s ../veil-relay.service $units/sysinit.target.wants/

if $has_disks; then
	mkdir $units/local-fs.target.wants
	ln -s ../veil-disks.service $units/local-fs.target.wants/
fi
if [ -e /etc/veil/run ]; then
	cp /etc/veil/run $kept/
	if [ -e /etc/veil/run-early ]; then
		ln -s ../veil-run-early.service $units/basic.target.wants/
	else
		ln -s ../veil-run.service $units/multi-user.target.wants/
	fi
fi
if [ "$1" = --agent ]; then
	ln -s ../veil-agent.service $units/multi-user.target.wants/
else
	# The host types on every serial port, and can cause an emergency by withholding a device.
	ln -s /dev/null $units/serial-getty@.service
	for unit in emergency rescue; do
		mkdir $units/$unit.service.d
		cat >$units/$unit.service.d/veil.conf <<-END
			[Service]
			ExecStart=
			ExecStart=/bin/echo veil: no $unit shell without guest.host_access
		END
	done
fi

for folder in /dev /proc /sys; do
	mount --move $folder $new$folder || fail "root=$root: it has no $folder"
done
exec switch_root $new "$init"
