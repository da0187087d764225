# shellcheck shell=sh
# Mounts the disk of suites at /suites, with what they need of the guest.
set -e
modprobe ext4
mkdir /suites
mount -t ext4 /dev/vda /suites
cp /usr/bin/veil /mnt/share/posix_runner /mnt/share/cpython.py /suites/usr/bin
for folder in dev dev/pts proc sys; do
	mount --bind /$folder /suites/$folder
done
mkdir -p /dev/shm /suites/logs /suites/jobs
mount -t tmpfs none /suites/logs
mount -t tmpfs none /suites/jobs
# The selftest of copy-on-write changes these, and needs root for nothing else.
find /sys/kernel/mm/transparent_hugepage -type f -exec chmod a+w {} +
