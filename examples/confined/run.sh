#!/bin/sh
# From a project folder:
#   veilctl run --share THIS_FOLDER -- sh /mnt/share/run.sh
set -eu
policy=$(dirname "$0")/unpack.toml

mkdir -p /tmp/source/notes /tmp/unpacked /tmp/precious
echo hello >/tmp/source/greeting
echo overwritten >/tmp/source/notes/file
tar -C /tmp/source -cf /tmp/archive.tar greeting notes/file

# An earlier archive has left a link that leads out of the folder.
echo kept >/tmp/precious/file
ln -sfn /tmp/precious /tmp/unpacked/notes

veil run --manifest "$policy" tar -C /tmp/unpacked -x </tmp/archive.tar || true
cat /tmp/unpacked/greeting /tmp/precious/file
