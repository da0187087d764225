#!/bin/sh
# Runs in the guest: loads the default guest's modules, and has each do its work.
set -ex
cd /tmp
mkdir mnt
head -c 300000 /dev/urandom >data

# Copies through a file system, and reads the copy back after a new mount.
copy_through() {
	mount "$@" mnt
	cp data mnt/data
	umount mnt
	mount "$@" mnt
	cmp data mnt/data
	umount mnt
}

modprobe loop max_part=3
[ "$(cat /sys/module/loop/parameters/max_part)" = 3 ]
modprobe ext4
copy_through -t ext4 -o loop /mnt/share/ext4.img
dmesg | grep 'mounted filesystem.*with ordered data mode'

modprobe brd rd_size=4096
modprobe vfat
mkdosfs /dev/ram0
copy_through -t vfat /dev/ram0

modprobe binfmt_misc
mount -t binfmt_misc none /proc/sys/fs/binfmt_misc
echo :cat:E::txt::/bin/cat: >/proc/sys/fs/binfmt_misc/register
echo hello >greeting.txt
chmod +x greeting.txt
[ "$(./greeting.txt)" = hello ]

# Nobody answers on these networks, so it is enough that a packet goes out or arrives.
send() {
	ifconfig "$1" "10.$2.0.1" netmask 255.255.255.0 up
	ping -c 1 -W 1 -w 1 "10.$2.0.2" || [ "$(cat "/sys/class/net/$3")" -gt 0 ]
}

modprobe dummy numdummies=2
send dummy1 1 dummy1/statistics/tx_packets

modprobe veth
ip link add type veth
ip link set veth1 up
send veth0 2 veth1/statistics/rx_packets

modprobe tun
/mnt/share/tun

ping -c 1 10.0.2.2
cp data /mnt/share/data
cmp data /mnt/share/data
