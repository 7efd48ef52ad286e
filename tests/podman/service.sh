#!/bin/bash
# A throwaway Podman in namespaces of its own, so that it changes no firewall rule, route or kernel
# setting of the host. It needs root, cgroup v1 and iptables, and Docker for the images.
#   service.sh start PREFIX STATE [IMAGE...]    PREFIX holds conda-forge's Podman
#   service.sh stop STATE
#   service.sh run PREFIX "IMAGE..." COMMAND...   starts one, runs the command, and always stops it
# The API's socket is STATE/podman.sock, and STATE/pid names a process in its network.
set -euo pipefail
SELF=$(realpath "$0")

fail() { echo "$*" >&2; exit 1; }

isolate() {
    # In a cgroup namespace, fresh mounts make our subtree look like the root.
    umount -R -l /sys/fs/cgroup
    mount -t sysfs sysfs /sys
    mount -t tmpfs -o mode=755 tmpfs /sys/fs/cgroup
    while read -r controller _; do
        mkdir "/sys/fs/cgroup/${controller#name=}"
        [[ $controller == name=* ]] && options=none,$controller || options=$controller
        mount -t cgroup -o "$options" cgroup "/sys/fs/cgroup/${controller#name=}"
    done <"$STATE/cgroups"
    # Only net.* belongs to the namespace.
    mount --bind /proc/sys /proc/sys
    mount --bind /proc/sys/net /proc/sys/net
    mount -o remount,bind,ro /proc/sys
    for folder in /run /dev/shm /var/lib /var/cache; do mount -t tmpfs tmpfs $folder; done
    mount --make-rshared / # Among our own mounts: unshare has made them private first.
}

configure() {
    mkdir -p "$STATE/.config/containers" "$STATE/networks"
    cd "$STATE/.config/containers"
    echo '{"default": [{"type": "insecureAcceptAnything"}]}' >policy.json
    : >registries.conf
    cat >storage.conf <<END
[storage]
driver = "overlay"
graphroot = "$STATE/storage"
runroot = "/run/containers/storage"
END
    cat >containers.conf <<END
[containers]
seccomp_profile = "$PREFIX/share/containers/seccomp.json"
default_ulimits = ["nofile=$(ulimit -Hn):$(ulimit -Hn)", "nproc=$(ulimit -Hu):$(ulimit -Hu)"]
[network]
network_backend = "netavark"
firewall_driver = "nftables"
network_config_dir = "$STATE/networks"
[engine]
cgroup_manager = "cgroupfs"
events_logger = "file"
runtime = "runc"
conmon_path = ["$PREFIX/bin/conmon"]
helper_binaries_dir = ["$PREFIX/lib/podman"]
[engine.runtimes]
runc = ["$PREFIX/bin/runc"]
END
    sed -i 's/unlimited/-1/g' containers.conf
    export CONTAINERS_CONF=$PWD/containers.conf CONTAINERS_STORAGE_CONF=$PWD/storage.conf
    export CONTAINERS_REGISTRIES_CONF=$PWD/registries.conf
}

inside() { # As PID 1 of the new namespaces.
    PREFIX=$1 STATE=$2
    isolate
    configure
    [[ ! -e $STATE/images.tar ]] || podman load --quiet --input "$STATE/images.tar"
    rm -f "$STATE/images.tar"
    podman system service --time=0 "unix://$STATE/podman.sock" &
    wait $!
}

start() {
    PREFIX=$(realpath -e "$1") STATE=$(realpath -m "$2")
    shift 2
    [[ $EUID == 0 && -d /sys/fs/cgroup/memory ]] || fail "The test Podman needs root and cgroup v1."
    mkdir -p -m 700 "$STATE"
    [[ -z $(ls -A "$STATE") ]] || fail "$STATE is not empty. Run: $0 stop $STATE"
    : >"$STATE/cgroups"
    (($# == 0)) || docker save --output "$STATE/images.tar" "$@"
    # Below our own cgroups, so that the caller's limits still hold.
    while IFS=: read -r _ controller path; do
        parent=/sys/fs/cgroup/${controller#name=}${path%/}
        [[ -n $controller && -d $parent ]] || continue
        mkdir "$parent/podman-test-$$"
        echo "$controller $parent/podman-test-$$" >>"$STATE/cgroups"
        [[ $controller == cpuset ]] || continue
        for file in cpuset.{cpus,mems}; do cat "$parent/$file" >"$parent/podman-test-$$/$file"; done
    done </proc/self/cgroup
    (
        while read -r _ cgroup; do echo $BASHPID >"$cgroup/cgroup.procs"; done <"$STATE/cgroups"
        exec env -i HOME="$STATE" PATH="$PREFIX/bin:/usr/sbin:/usr/bin:/sbin:/bin" setsid unshare \
            --net --mount --pid --uts --ipc --cgroup --kill-child --mount-proc \
            --propagation private bash "$SELF" inside "$PREFIX" "$STATE"
    ) </dev/null >"$STATE/log" 2>&1 &
    echo $! >"$STATE/pid"
    disown
    until [[ -S $STATE/podman.sock ]]; do
        kill -0 $! 2>/dev/null && ((SECONDS < 300)) || fail "No Podman: $(tail "$STATE/log")"
        sleep 0.1
    done
}

members() {
    local cgroup
    cgroup=$(awk '$1 == "pids" {print $2}' "$STATE/cgroups")
    [[ -z $cgroup ]] || find "$cgroup" -name cgroup.procs -exec cat {} + 2>/dev/null || true
}

stop() {
    STATE=$(realpath -m "$1")
    [[ -e $STATE/cgroups ]] || return 0
    # That process takes PID 1 with it, and so every other process and every mount.
    pid=$(cat "$STATE/pid" 2>/dev/null || true)
    if [[ -n $pid ]] && grep -qx "$pid" <<<"$(members)"; then kill -KILL "$pid"; fi
    for _ in {1..300}; do [[ -n $(members) ]] && sleep 0.1 || break; done
    while read -r _ cgroup; do
        for _ in {1..50}; do
            [[ -d $cgroup ]] || break
            find "$cgroup" -depth -type d -exec rmdir {} + 2>/dev/null || sleep 0.1
        done
        [[ ! -d $cgroup ]] || fail "$cgroup could not be removed."
    done <"$STATE/cgroups"
    rm -rf --one-file-system "$STATE"
}

run() {
    # Short, because the path of a unix socket must be.
    STATE=$(mktemp -d /tmp/podman-test.XXXXXX)
    trap 'stop "$STATE"; [[ ! -d $STATE ]] || rmdir "$STATE"' EXIT
    trap 'exit 130' INT TERM HUP
    start "$1" "$STATE" $2
    ANYRUNTIME_TEST_PODMAN=$STATE "${@:3}"
}

case ${1:-} in
start | stop | run | inside) "$@" ;;
*) fail "$(sed -n '4,6s/^# *//p' "$SELF")" ;;
esac
