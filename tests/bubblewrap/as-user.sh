#!/bin/bash
# Runs a command from the project's folder as an ordinary user: as-user.sh [--no-ids] COMMAND...
# The user has subordinate ids, unless --no-ids is given, and may open /dev/net/tun. The account
# and the device exist only in a mount namespace of our own. It needs root.
set -euo pipefail
project=$(cd "$(dirname "$0")/../.." && pwd)
source "$project/tests/support/namespaces.sh"
user=4242

if [[ ${1:-} != --inside ]]; then
    ((EUID == 0)) || fail "Acting as another user needs root."
    state=$(mktemp -d /var/tmp/ordinary-user.XXXXXX)
    trap 'rm -rf --one-file-system "$state"' EXIT
    unshare --mount --propagation private bash "$0" --inside "$state" "$@"
    exit
fi
[[ $(readlink /proc/$$/ns/mnt) != $(readlink /proc/$PPID/ns/mnt) ]] ||
    fail "Leave out --inside: this would change the caller's mounts."
state=$2
shift 2
chmod 755 "$state"
mkdir "$state"/{home,own}
mount -t tmpfs -o mode=755 tmpfs "$state/own"

ids="ordinary:1000000:65536"
[[ $1 != --no-ids ]] || { ids= && shift; }
{ cat /etc/passwd && echo "ordinary:x:$user:$user::$state/home:/bin/sh"; } >"$state/own/passwd"
{ cat /etc/group && echo "ordinary:x:$user:"; } >"$state/own/group"
echo "$ids" | tee "$state/own/subuid" >"$state/own/subgid"
for file in passwd group subuid subgid; do mount --bind "$state/own/$file" "/etc/$file"; done
mknod -m 666 "$state/own/tun" c 10 200
mount --bind "$state/own/tun" /dev/net/tun

needed=("$project" "$("$project/.venv/bin/python" -c 'import sys; print(sys.base_prefix)')")
exec "$project/tests/engines/as-user.sh" "$state/home" "${needed[@]}" -- \
    env --chdir "$project" PYTHONDONTWRITEBYTECODE=1 PYTEST_ADDOPTS="-p no:cacheprovider" \
    ANYRUNTIME_STORE_DIR="$state/home/store" "$@"
