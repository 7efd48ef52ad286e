#!/bin/sh
# Usage: debian.sh ROOT SCRATCH. Fills ROOT with the test image that has Python.
set -eu
if ! command -v debootstrap; then
    sh "$(dirname "$0")/unpack-package.sh" debootstrap "$2"
    export PATH="$2/usr/sbin:$PATH" DEBOOTSTRAP_DIR="$2/usr/share/debootstrap"
fi
bootstrap() {
    debootstrap --variant=minbase --include=python3,python3-pip,procps,ca-certificates,curl,git "$@"
}
# One lost download fails it. A later run keeps the packages that have come.
bootstrap --download-only bookworm "$1" || bootstrap --download-only bookworm "$1" || true
bootstrap bookworm "$1"
cd "$1"
rm -rf var/cache/apt/* var/lib/apt/lists/* usr/share/doc/* usr/share/locale/* usr/share/man/*
