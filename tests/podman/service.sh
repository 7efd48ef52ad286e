#!/bin/bash
# A throwaway Podman, cut off from the host. It needs root, cgroup v1 and nft, and Docker's images.
#   service.sh start [--iptables] [--rootless] PREFIX STATE [IMAGE...]
#   service.sh stop STATE
#   service.sh run PREFIX "IMAGE..." COMMAND...   starts one, runs the command, and always stops it
# PREFIX holds conda-forge's Podman. --rootless takes newuidmap from the programs of `make engine`.
# The API's socket is STATE/podman.sock, and STATE/pid names a process in its network.
set -euo pipefail
self=$(realpath "$0")
source "$(dirname "$self")/../support/namespaces.sh"
user=4242

configure() {
    mkdir -p "$state"/{.config/containers,networks,run}
    cd "$state/.config/containers"
    echo '{"default": [{"type": "insecureAcceptAnything"}]}' >policy.json
    : >registries.conf
    cat >storage.conf <<END
[storage]
driver = "overlay"
graphroot = "$state/storage"
rootless_storage_path = "$state/storage"
runroot = "$state/run/storage"
END
    cat >containers.conf <<END
[containers]
seccomp_profile = "/var/cache/podman/share/containers/seccomp.json"
default_ulimits = ["nofile=$(ulimit -Hn):$(ulimit -Hn)", "nproc=$(ulimit -Hu):$(ulimit -Hu)"]
[network]
network_backend = "netavark"
firewall_driver = "$firewall"
network_config_dir = "$state/networks"
default_rootless_network_cmd = "slirp4netns"
[engine]
cgroup_manager = "cgroupfs"
events_logger = "file"
runtime = "runc"
conmon_path = ["/var/cache/podman/bin/conmon"]
helper_binaries_dir = ["/var/cache/podman/lib/podman", "/var/cache/podman/bin"]
[engine.runtimes]
runc = ["/var/cache/podman/bin/runc"]
END
    sed -i 's/unlimited/-1/g' containers.conf
    export CONTAINERS_CONF=$PWD/containers.conf CONTAINERS_STORAGE_CONF=$PWD/storage.conf
    export CONTAINERS_REGISTRIES_CONF=$PWD/registries.conf
}

# The account is in a private layer over /etc, and newuidmap is setuid only in our private /run.
add_rootless_user() {
    mkdir /run/{tools,etc,etc-work}
    mount --bind -o ro "$(dirname "$self")/../../.tools/engine" /run/tools
    install -D -m 4755 -t /run/bin /run/tools/bin/new[ug]idmap
    mount -t overlay -o lowerdir=/etc,upperdir=/run/etc,workdir=/run/etc-work overlay /etc
    echo "rootless:x:$user:$user::$state:/bin/sh" >>/etc/passwd
    echo "rootless:x:$user:" >>/etc/group
    echo "rootless:1000000:65536" | tee /etc/subuid >/etc/subgid
    mknod -m 666 /run/tun c 10 200
    mount --bind /run/tun /dev/net/tun
    chown -R $user:$user "$state"
    export XDG_RUNTIME_DIR=$state/run
}

prepare_system() {
    for folder in /dev/shm /var/lib /var/cache; do mount -t tmpfs tmpfs $folder; done
    mkdir /var/cache/podman # The rootless user can reach it there, and its network hides /run.
    mount --bind -o ro "$prefix" /var/cache/podman
    configure
    if [[ -n $rootless ]]; then add_rootless_user; else protect_sysctls; fi
}

inside() { # As the first process of the new namespaces.
    local podman=(podman)
    prefix=$1 state=$2 firewall=$3 rootless=$4
    isolate prepare_system
    [[ -z $rootless ]] || podman=(setpriv --reuid $user --regid $user --clear-groups podman)
    [[ ! -e $state/images.tar ]] || "${podman[@]}" load --quiet --input "$state/images.tar"
    rm -f "$state/images.tar"
    "${podman[@]}" system service --time=0 "unix://$state/podman.sock" &
    wait $!
}

start() {
    local firewall=nftables rootless= prefix
    while [[ $1 == --* ]]; do
        case $1 in
        --iptables) firewall=iptables ;;
        --rootless) rootless=yes ;;
        *) fail "There is no option $1. See the top of $0." ;;
        esac
        shift
    done
    prefix=$(realpath -e "$1") state=$(realpath -m "$2")
    shift 2
    check_host "The test Podman"
    command -v nft >/dev/null || fail "The test Podman needs nft, from the package nftables."
    mkdir -p -m 700 "$state"
    [[ -z $(ls -A "$state") ]] || fail "$state is not empty. Name a new folder."
    (($# == 0)) || docker save --output "$state/images.tar" "$@"
    launch PATH=/run/bin:/var/cache/podman/bin:/usr/sbin:/usr/bin:/sbin:/bin \
        bash "$self" inside "$prefix" "$state" "$firewall" "$rootless"
    disown # Or bash would report the kill that stops it.
    wait_for "$state/podman.sock"
}

remove() {
    stop
    rm -rf --one-file-system "$state"
}

run() {
    state=$(mktemp -d /tmp/podman-test.XXXXXX) # Short, because the path of a unix socket must be.
    trap remove EXIT
    trap 'exit 130' INT TERM HUP
    start "$1" "$state" $2
    stop_with $$
    ANYRUNTIME_TEST_PODMAN=$state "${@:3}"
}

case ${1:-} in
start | run | inside) "$@" ;;
stop)
    state=$(realpath -m "$2")
    [[ ! -e $state/cgroups ]] || remove
    ;;
*) fail "$(sed -n '3,5s/^# *//p' "$self")" ;;
esac
