#!/bin/bash
# Runs a command as the rootless engine's user: as-user.sh HOME PATH... -- COMMAND...
# HOME is an empty folder that anyone can reach. The user can also reach each PATH, even below a
# folder that only root may enter. That takes mounts, which are made in a namespace of our own.
set -euo pipefail
user=4242
[[ ${1:-} == --inside ]] || exec unshare --mount --propagation private bash "$0" --inside "$@"
[[ $(readlink /proc/$$/ns/mnt) != $(readlink /proc/$PPID/ns/mnt) ]] ||
    { echo "Leave out --inside: this would change the caller's mounts." >&2; exit 1; }
home=$2
shift 2
umask 022

paths=()
while [[ $1 != -- ]]; do
    mount --mkdir --rbind "$1" "$home/${#paths[@]}"
    paths+=("$1")
    shift
done
shift

# An empty folder covers each closed one, and gets back only what was asked for.
for number in "${!paths[@]}"; do
    folder=
    IFS=/ read -ra names <<<"$(dirname "${paths[number]}")"
    for name in "${names[@]:1}"; do
        folder+=/$name
        mkdir -p "$folder"
        [[ $(stat -L -c %A "$folder") == *[xt] ]] || mount -t tmpfs -o mode=755 tmpfs "$folder"
    done
    mount --mkdir --move "$home/$number" "${paths[number]}"
done

chown $user:$user "$home"
cd "$home"
export HOME=$home TMPDIR=$home
exec setpriv --reuid $user --regid $user --clear-groups "$@"
