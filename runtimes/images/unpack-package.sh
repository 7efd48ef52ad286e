#!/bin/sh
# Usage: unpack-package.sh PACKAGE FOLDER. Fetches a Debian package, and installs nothing.
set -eu
mkdir -p "$2/lists/partial" "$2/cache"
cd "$2"
apt() { apt-get -qq -o "Dir::State::lists=$PWD/lists" -o "Dir::Cache=$PWD/cache" "$@"; }
# One unreachable source among several is no reason to stop.
apt update || true
apt download "$1"
dpkg-deb -x ./*.deb .
