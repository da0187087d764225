#!/bin/sh
# The profile `enclave`: Debian's own sqlite3 works on salaries that neither Linux nor the host can
# read. Run this in a project folder, with veilctl in PATH.
set -eu
vm="--connect 127.0.0.1:${PORT:=7411} --trust-emulator"
mkdir -p share
rm -rf share/payroll share/go share/up payroll.key

# The measurement covers the program, its libraries, and these arguments.
set -- -csv -init /dev/null db '.import salaries.csv t' '.once report.csv' \
	'select team, count(*), avg(salary) from t group by team'
veilctl enclave manifest sqlite3 -o share/sqlite.toml \
	--protect /tmp/share/payroll=provisioned --start-in /tmp/share/payroll -- "$@"

veilctl files new-key payroll.key
printf 'team,salary\ndesign,70000\nsupport,52000\ndesign,80000\n' |
	veilctl files put share/payroll - salaries.csv --key payroll.key

# shellcheck disable=SC2016 # The guest's shell expands it.
veilctl run --host-root --share share --port "$PORT" --timeout 600 -- sh -ec '
	cp /usr/bin/veil /tmp; mkdir /tmp/share; mount --bind /mnt/share /mnt/host/tmp/share
	touch /mnt/share/up; until [ -e /mnt/share/go ]; do sleep 0.1; done
	chroot /mnt/host /tmp/veil run --manifest /tmp/share/sqlite.toml sqlite3 "$@"' sh "$@" &
until [ -e share/up ]; do
	kill -0 $!
	sleep 0.1
done

# The key goes to an attested VM, and there only to enclaves of this manifest.
# shellcheck disable=SC2086 # They are several options.
veilctl enclave provision $vm --manifest share/sqlite.toml --name payroll payroll.key
touch share/go
wait $!

veilctl files get share/payroll report.csv --key payroll.key
