#!/bin/sh
# Usage: engine.sh ROOT SCRATCH. Adds a Docker engine to ROOT, which holds the debian image.
set -eu
mkdir -p "$2/lists/partial" "$2/cache/archives/partial" "$2/none"
# The image's own sources and package list, so that what is fetched fits it whatever the host is.
cat > "$2/apt.conf" <<END
Dir::Etc::sourcelist "$1/etc/apt/sources.list";
Dir::Etc::sourceparts "$2/none";
Dir::Etc::trustedparts "$1/etc/apt/trusted.gpg.d";
Dir::State::status "$1/var/lib/dpkg/status";
Dir::State::lists "$2/lists";
Dir::Cache "$2/cache";
APT::Sandbox::User "root";
END
apt-get -qq -c "$2/apt.conf" update
apt-get -qq -c "$2/apt.conf" install --download-only --no-install-recommends docker.io
for package in "$2"/cache/archives/*.deb; do
    dpkg-deb --fsys-tarfile "$package" | tar -x --keep-directory-symlink -C "$1"
done
cd "$1"
# The links that the package's install script would make.
for program in iptables iptables-save iptables-restore ip6tables; do
    ln -s xtables-nft-multi "usr/sbin/$program"
done
rm -rf usr/share/doc/* usr/share/locale/* usr/share/man/* usr/bin/ctr usr/bin/containerd-shim \
    usr/bin/containerd-shim-runc-v1
