#!/bin/sh
# Runs as root in a new Debian root, and makes it a Veil guest. The owner's files and script come
# after Veil's settings, so that they can replace them.
set -eu
export LC_ALL=C
umask 022
cd /

# put FILE: writes standard input to it.
put() {
	mkdir -p "${1%/*}"
	cat >"$1"
}

# enable_unit UNIT: unlike systemctl, this enables no unit that waits for a second card.
enable_unit() {
	mkdir -p /etc/systemd/system/multi-user.target.wants
	ln -sf "/lib/systemd/system/$1" /etc/systemd/system/multi-user.target.wants/
}

# The initrd mounts on the first, and the agent on the second.
mkdir -p /lib/modules /mnt/share /usr/local/bin
ln -s /run/veil/veil /usr/local/bin/veil
# This copy of the builder's has its mode too.
rm -f /etc/hostname
echo veil >/etc/hostname
printf '127.0.0.1 localhost veil\n::1 localhost\n' >/etc/hosts

# Changes to the root are kept in RAM. Users must not be able to take all of it.
put /etc/fstab <<'END'
tmpfs /tmp tmpfs nosuid,nodev,mode=1777,size=20% 0 0
tmpfs /var/tmp tmpfs nosuid,nodev,mode=1777,size=10% 0 0
END
rm -rf /var/log/journal

put /etc/udev/rules.d/10-veil-disks.rules <<'END'
# The host writes these disks. It must not get to name devices, or to have LVM or mdadm start them.
SUBSYSTEM=="block", KERNEL=="vd*", ENV{UDEV_DISABLE_PERSISTENT_STORAGE_RULES_FLAG}="1"
END

# Otherwise journald turns auditing off, and logins go unrecorded.
put /etc/systemd/journald.conf.d/veil.conf <<'END'
[Journal]
Audit=yes
END

put /etc/systemd/network/80-tap.network <<'END'
# The card of `veilctl run --tap`. The initrd sets eth0 up.
[Match]
Name=eth1

[Network]
DHCP=yes

[DHCPv4]
ClientIdentifier=mac
UseHostname=no
END
enable_unit systemd-networkd.service

# The host can read the disk, so keys that the packages made are made again at each boot.
rm -f /etc/ssh/ssh_host_*
if [ -e /etc/ssl/private/ssl-cert-snakeoil.key ]; then
	find /etc/ssl -name 'ssl-cert-snakeoil.*' -delete -o -lname 'ssl-cert-snakeoil.*' -delete
	put /lib/systemd/system/veil-snakeoil.service <<-'END'
		[Unit]
		Description=Self-signed certificate for this boot
		DefaultDependencies=no
		After=sysinit.target
		Before=basic.target

		[Service]
		Type=oneshot
		ExecStart=make-ssl-cert generate-default-snakeoil
	END
	enable_unit veil-snakeoil.service
fi

# A cluster is partly random, and each server should have its own. So it is made at its first start.
if [ -d /etc/postgresql ]; then
	rm -rf /var/lib/postgresql/*/main /var/log/postgresql/*
	put /usr/lib/veil/first-cluster <<-'END'
		#!/bin/sh -e
		data=/var/lib/postgresql/$1
		[ "${1#*/}" = main ] && [ ! -e "$data/PG_VERSION" ] || exit 0
		for other in /var/lib/postgresql/*/main; do
			[ -e "$other" ] || continue
			echo "veil: $other is in the way of a new cluster. Upgrade it, or move it aside" >&2
			exit 1
		done
		rm -rf "$data.partial"
		runuser -u postgres -- "/usr/lib/postgresql/${1%/*}/bin/initdb" --locale=C.UTF-8 \
			--auth=reject --no-instructions --no-sync "$data.partial"
		rm "$data.partial/pg_hba.conf" "$data.partial/pg_ident.conf" "$data.partial/postgresql.conf"
		sync -f "$data.partial"
		mv -T "$data.partial" "$data"
		sync -f "$data"
	END
	chmod +x /usr/lib/veil/first-cluster
	put /etc/systemd/system/postgresql@.service.d/veil.conf <<-'END'
		[Service]
		ExecStartPre=/usr/lib/veil/first-cluster %I
	END
fi

# The script may need the builder's name server, but the digest must not depend on it.
[ -L /etc/resolv.conf ] || { touch /etc/resolv.conf && cp /etc/resolv.conf /tmp/; }
if [ -s /tmp/files.tar ]; then
	tar --extract --file=/tmp/files.tar --keep-directory-symlink --no-overwrite-dir
fi
env -i HOME=/root PATH=/usr/sbin:/usr/bin:/sbin:/bin SOURCE_DATE_EPOCH="$SOURCE_DATE_EPOCH" \
	sh -e /tmp/setup.sh </dev/null >&2 || {
	echo "veilctl: image.setup failed" >&2
	exit 1
}
if [ ! -L /etc/resolv.conf ] && cmp -s /etc/resolv.conf /tmp/resolv.conf; then
	rm /etc/resolv.conf
	echo 'nameserver 10.0.2.3' >/etc/resolv.conf
fi

# dkms builds its modules when the headers come. veilctl signs them, so dkms must make no key.
if [ -e /tmp/headers.deb ]; then
	echo 'sign_file=none' | put /etc/dkms/framework.conf.d/veil.conf
	dpkg --install /tmp/headers.deb >&2
	if dkms status | grep -v ': installed' >&2; then
		echo "veilctl: dkms has not installed those modules" >&2
		exit 1
	fi
	find /var/lib/dkms -name make.log -delete
fi
sh /tmp/acls.sh
[ ! -e /tmp/ids ] || sh /tmp/accounts.sh
rm -rf /etc/apt/sources.list /etc/apt/sources.list.d/0000* /var/cache/debconf/*-old

# The key may be indented, or in a JSON string. One that a package has just so is public anyway.
pattern='-----BEGIN [A-Z ]*PRIVATE KEY-----(\s|\\[nr])*[A-Za-z0-9+/]{40}'
# In a user namespace, the devices in /dev look like regular files.
find / -xdev \( -path /dev -o -path /tmp -o -name __pycache__ \) -prune -o -type f \
	-exec sh -c 'grep -lzP -e "$0" "$@"; [ $? -le 1 ]' "$pattern" {} + >/tmp/keys
while read -r file; do
	sum=$(md5sum <"$file")
	if ! grep -qF "${sum%% *}" /var/lib/dpkg/status /var/lib/dpkg/info/*.md5sums; then
		echo "veilctl: $file holds a private key, and the host can read the root disk." \
			"Leave it out, or remove it in image.setup, and deliver it as a [[secret]]" >&2
		exit 1
	fi
done </tmp/keys
