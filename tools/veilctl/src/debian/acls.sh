#!/bin/sh
# SquashFS keeps no ACL, and would leave a file's group with all that the ACL's mask allows. So this
# moves the ACLs of a new root into a list, from which each boot sets them. The list has names, so it
# holds whatever numbers the accounts get.
set -eu
list=/usr/lib/veil/acls

find / -xdev -regex '/\(dev\|proc\|run\|sys\|tmp\|var/tmp\)' -prune -o ! -type l -print0 | sort -z >/tmp/all
xargs -0 getfacl --skip-base --absolute-names </tmp/all >/tmp/acls
[ -s /tmp/acls ] || exit 0
if grep -E '^# file: /usr(/|$)' /tmp/acls >&2; then
	echo "veilctl: the root disk cannot keep an ACL in /usr. Remove those in image.setup, with setfacl -b" >&2
	exit 1
fi
install -D -m 644 /tmp/acls $list
perl -ne 's/^# file: (.*)\n/$1\0/ or next; s/\\(\\|[0-7]{3})/$1 eq "\\" ? $1 : chr oct $1/ge; print' $list >$list.files
xargs -0 setfacl --remove-all <$list.files

cat >/lib/systemd/system/veil-acls.service <<END
[Unit]
Description=ACLs of the root disk's files
DefaultDependencies=no
# A new data disk starts with a copy of the files, and keeps its own ACLs from then on.
Before=veil-disks.service local-fs-pre.target
Wants=local-fs-pre.target
# An ACL may also take rights away.
FailureAction=poweroff

[Service]
Type=oneshot
RemainAfterExit=yes
# The overlay sets an ACL only on a file that it has copied into RAM.
ExecStart=xargs -0 -a $list.files touch -a
ExecStart=setfacl --restore=$list
ExecStopPost=/run/veil/veil after-unit %n
END
mkdir -p /lib/systemd/system/sysinit.target.wants
ln -s ../veil-acls.service /lib/systemd/system/sysinit.target.wants/
