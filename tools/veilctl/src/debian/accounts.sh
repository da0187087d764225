#!/bin/sh
# Gives each user and group of a new root the number that it had in earlier ones, since the files on
# a data disk belong to numbers. Reads and extends /tmp/ids, whose lines are KIND:NAME:NUMBER.
set -eu
cp /tmp/ids /tmp/known

# plan KIND FILE: prints KIND:NAME:NUMBER:PRESENT for each account. No number is ever given twice.
plan() {
	awk -F: -v OFS=: -v kind="$1" '
		FILENAME == ARGV[1] { if ($1 == kind) { known[$2] = $3; taken[$3] } next }
		{ name[++count] = $1; present[count] = $3; used[$3] }
		END {
			for (i = 1; i <= count; i++) {
				id = present[i]
				if (name[i] in known)
					id = known[name[i]]
				else if (id in taken)
					while (id in taken || id in used)
						id += present[i] > 500 && present[i] < 1000 ? -1 : 1
				used[id]
				print kind, name[i], id, present[i]
			}
		}' /tmp/known "$2"
}
plan user /etc/passwd >/tmp/plan
plan group /etc/group >>/tmp/plan
cut -d: -f1-3 /tmp/plan | sort -u - /tmp/known >/tmp/ids

# renumber USER GROUP [changed]: rewrites those fields, and prints all lines or the changed ones.
renumber() {
	awk -F: -v OFS=: -v user="$1" -v group="$2" -v only="${3-}" '
		FILENAME == ARGV[1] { new[$1, $4] = $3; next }
		{ line = $0 }
		user && ("user", $user) in new { $user = new["user", $user] }
		("group", $group) in new { $group = new["group", $group] }
		!only || line != $0' /tmp/plan -
}
find / -xdev \( -path /dev -o -path /proc -o -path /sys \) -prune -o -printf '%U:%G:%m:%p\n' |
	renumber 1 2 changed >/tmp/changed
while IFS=: read -r user group mode file; do
	if [ -L "$file" ] || [ ! -f "$file" ]; then
		chown -h "$user:$group" "$file"
		continue
	fi
	# A regular file loses its capabilities and its set-ID bits with its owner.
	rm -f /tmp/attributes
	cp --attributes-only --preserve=xattr "$file" /tmp/attributes
	chown "$user:$group" "$file"
	cp --attributes-only --preserve=xattr /tmp/attributes "$file"
	chmod "$mode" "$file"
done </tmp/changed
renumber 3 4 </etc/passwd >/tmp/passwd
cat /tmp/passwd >/etc/passwd
renumber 0 3 </etc/group >/tmp/group
cat /tmp/group >/etc/group
