#!/bin/bash
# Unpacks a current Docker Engine and its companions in .tools/engine, unless they are there.
# They come from Debian sid, by the mirror that apt uses. No package is installed on the host.
set -euo pipefail
here=$(dirname "$(realpath "$0")")
source "$here/../support/namespaces.sh"
tools=$(realpath -m "$here/../../.tools/engine")
[[ ! -e $tools/versions ]] || exit 0

mirror=$(apt-get indextargets --no-release-info --format '$(REPO_URI)' | grep -m1 '/debian/$') ||
    fail "The test engine comes from Debian's packages, and apt names no Debian mirror."
echo "Unpacking the test engine in $tools. This happens once."
umask 022
rm -rf "$tools"
mkdir -p "$tools"/{apt/{lists,archives}/partial,root,bin,client}
cd "$tools"

: >apt/status
for suite in sid trixie; do
    echo "deb [signed-by=/usr/share/keyrings/debian-archive-keyring.gpg target=Packages]" \
        "$mirror $suite main"
done >apt/sources.list
cat >apt/conf <<END
Dir::Etc::SourceList "$tools/apt/sources.list";
Dir::Etc::SourceParts "-";
Dir::State "$tools/apt";
Dir::State::status "$tools/apt/status";
Dir::Cache "$tools/apt";
APT::Sandbox::User "root";
APT::Install-Recommends "false";
#clear APT::Update::Post-Invoke;
#clear APT::Update::Post-Invoke-Success;
END
apt=(apt-get -qq -c "$tools/apt/conf")
"${apt[@]}" update --error-on=any
"${apt[@]}" install --download-only runc uidmap slirp4netns patchelf # With their libraries.
# Sid's build of runsc panics.
(cd apt/archives && "${apt[@]}" download docker.io docker-cli docker-buildx docker-compose \
    containerd tini-static docker-registry rootlesskit runsc/trixie)
for package in apt/archives/*.deb; do dpkg -x "$package" root; done
chmod -R ug-s root

libraries=$(dirname root/usr/lib/*/libc.so.6)
loader=$(echo "$libraries"/ld-linux*)

# Makes a program of sid's run here: adopt PROGRAM FOLDER_WHEN_RUN. The newer C library is written
# into the program itself, because runc executes itself again and so would escape a wrapper.
adopt() {
    [[ $(ldd "$1" 2>&1) == *"not found"* ]] || return 0
    "$loader" --library-path "$libraries" root/usr/bin/patchelf --set-interpreter "$2/$loader" \
        --force-rpath --set-rpath "$2/$libraries" "$1"
}

# The engine sees this folder as /run/tools, which the rootless user can reach wherever it lies.
for name in dockerd docker-proxy containerd containerd-shim-runc-v2 runc runsc docker-registry \
    rootlesskit slirp4netns newuidmap newgidmap tini-static dockerd-rootless.sh; do
    program=$(find root/usr/{bin,sbin,libexec,share/docker.io} -type f -name $name -print -quit)
    [[ -n $program ]] || fail "Debian's packages no longer hold $name."
    adopt "$program" /run/tools
    ln -s "../$program" bin/${name/tini-static/docker-init}
done
for program in root/usr/bin/docker root/usr/libexec/docker/cli-plugins/docker-{buildx,compose}; do
    adopt "$program" "$tools"
done
ln -s ../root/usr/bin/docker client/docker

(cd apt/archives && ls -- *.deb) >versions
rm -r apt
