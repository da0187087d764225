#!/bin/sh
# Appends a dm-verity hash tree to a disk image that holds one ext4 file system, and prints the
# words for guest.command_line that boot it. Run it again after any change to the file system.
set -eu

disk=${1:?usage: verity.sh DISK}
export LC_ALL=C PATH="$PATH:/usr/sbin:/sbin"

# field NAME: its value in the report on standard input.
field() {
    sed -n "s/^$1:[[:space:]]*//p"
}

# A journal that needs recovery could not be replayed on a read-only device.
e2fsck -p "$disk" >&2 || [ $? = 1 ]
header=$(dumpe2fs -h "$disk" 2>/dev/null)
if [ "$(echo "$header" | field 'Block size')" != 4096 ]; then
    echo "verity.sh: the file system must have blocks of 4096 bytes (mke2fs -b 4096)" >&2
    exit 1
fi
blocks=$(echo "$header" | field 'Block count')

tree=$(veritysetup format --no-superblock --salt=- --hash=sha256 --data-blocks="$blocks" \
    --hash-offset=$((blocks * 4096)) "$disk" "$disk")
table="0 $((blocks * 8)) verity 1 /dev/vda /dev/vda 4096 4096 $blocks $blocks sha256"
table="$table $(echo "$tree" | field 'Root hash') - 1 panic_on_corruption"
echo "root=/dev/dm-0 dm-mod.create=\"root,,,ro,$table\""
