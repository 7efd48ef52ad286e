#!/bin/sh
# Usage: busybox.sh ROOT SCRATCH. Fills ROOT with the test image with no Python, bash or libc.
set -eu
sh "$(dirname "$0")/unpack-package.sh" busybox-static "$2"
mkdir -p "$1/bin" "$1/etc" "$1/root" "$1/home"
mkdir -m 1777 "$1/tmp"
cp "$(find "$2" -type f -path '*/bin/busybox')" "$1/bin/busybox"
cd "$1"
for program in $(bin/busybox --list); do
    [ -e "bin/$program" ] || ln -s busybox "bin/$program"
done
printf '%s\n' root:x:0:0:root:/root:/bin/sh nobody:x:65534:65534:nobody:/home:/bin/false > etc/passwd
printf '%s\n' root:x:0: nogroup:x:65534: > etc/group
