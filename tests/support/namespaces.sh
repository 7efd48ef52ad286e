# Shell functions that run a throwaway service in namespaces and cgroups of its own, so that it
# changes no firewall rule, route, mount or kernel setting of the host. One kill ends all of it.
# They keep their records in the folder $state.

fail() { echo "$1" >&2; exit 1; }

wait_until() {
    local deadline=$((SECONDS + 180))
    until "$@" >/dev/null 2>&1; do
        ((SECONDS < deadline)) || fail "Timed out: $*"
        sleep 0.2
    done
}

check_host() { # WHAT
    ((EUID == 0)) || fail "$1 needs root."
    [[ -d /sys/fs/cgroup/memory ]] || fail "$1 needs cgroup v1."
}

# Starts the first process of the new namespaces: launch [VARIABLE=VALUE...] COMMAND...
launch() {
    local controllers path parent cgroup file
    mkdir -p "$state/log"
    # A new cgroup below ours in each hierarchy, so that the caller's limits still hold.
    while IFS=: read -r _ controllers path; do
        parent=/sys/fs/cgroup/${controllers#name=}${path%/}
        [[ -n $controllers && -d $parent ]] || continue
        cgroup=$parent/anyruntime-test-$$
        mkdir "$cgroup"
        echo "$controllers $cgroup" >>"$state/cgroups"
        if [[ $controllers == cpuset ]]; then # It takes no process until these are set.
            for file in cpuset.cpus cpuset.mems; do cat "$parent/$file" >"$cgroup/$file"; done
        fi
    done </proc/self/cgroup
    (
        while read -r _ cgroup; do echo $BASHPID >"$cgroup/cgroup.procs"; done <"$state/cgroups"
        exec setsid unshare --net --mount --pid --uts --ipc --cgroup --kill-child --mount-proc \
            --propagation private env -i HOME="$state" "$@"
    ) </dev/null >"$state/log/node.log" 2>&1 &
    pid=$!
    echo $pid >"$state/pid"
}

# Waits for a file that the launched process makes.
wait_for() {
    until [[ -e $1 ]]; do
        kill -0 "$pid" 2>/dev/null || fail "It did not start. $(tail "$state"/log/*.log)"
        sleep 0.1
    done
}

# Stops the service if that process ends first, as one that is killed cannot do so itself.
stop_with() { # PID
    (
        trap '' INT HUP TERM
        while kill -0 "$pid" && kill -0 "$1"; do sleep 1; done
        kill -0 "$1" || stop
    ) </dev/null >/dev/null 2>&1 &
}

# For the launched process, before anything else. The function makes the service's own mounts.
isolate() { # FUNCTION
    local controllers
    (($$ == 1)) || fail "Run up.sh instead: this would change the host's mounts."
    # Mounted afresh in a cgroup namespace, our subtree looks like the root.
    umount --recursive --lazy /sys/fs/cgroup
    mount -t sysfs sysfs /sys
    mount -t tmpfs -o mode=755 tmpfs /sys/fs/cgroup
    while read -r controllers _; do
        mkdir "/sys/fs/cgroup/${controllers#name=}"
        mount -t cgroup -o "${controllers/#name=/none,name=}" cgroup \
            "/sys/fs/cgroup/${controllers#name=}"
    done <"$state/cgroups"
    mount -t tmpfs -o mode=755 tmpfs /run # It hides the host's engine.
    ip link set lo up                     # There is no route to the host or beyond.
    "$1"
    mount --make-rshared / # Among our own mounts only: unshare has made them private.
}

# Makes the kernel's settings read-only, except net.*, which are the namespace's own.
protect_sysctls() {
    mount --bind /proc/sys /proc/sys
    mount --bind /proc/sys/net /proc/sys/net
    mount -o remount,bind,ro /proc/sys
}

# Writes ca.pem, server.pem and server.key, and a client's cert.pem and key.pem, in this folder.
make_keys() { # SERVER_NAMES CLIENT_SUBJECT
    local new=(openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 7)
    local signed=(-CA ca.pem -CAkey ca.key -addext basicConstraints=CA:FALSE)
    "${new[@]}" -subj /CN=test-ca -addext keyUsage=keyCertSign -keyout ca.key -out ca.pem
    "${new[@]}" "${signed[@]}" -subj /CN=server -keyout server.key -out server.pem \
        -addext "subjectAltName=IP:127.0.0.1,DNS:localhost,$1"
    "${new[@]}" "${signed[@]}" -subj "$2" -keyout key.pem -out cert.pem
}

members() {
    find "$(awk '$1 == "pids" {print $2}' "$state/cgroups")" -name cgroup.procs \
        -exec cat {} + 2>/dev/null || true
}

has_no_members() { [[ -z $(members) ]]; }

remove_cgroup() { [[ ! -d $1 ]] || find "$1" -depth -type d -exec rmdir {} +; }

# Ends all that `launch` started, and deletes all but the logs.
stop() {
    local pid cgroup
    [[ -e $state/cgroups ]] || return 0
    # With it goes the first process, and so every other, and every mount.
    pid=$(cat "$state/pid" 2>/dev/null || true)
    if [[ -n $pid ]] && grep -qx "$pid" <<<"$(members)"; then kill -KILL "$pid"; fi
    wait_until has_no_members
    while read -r _ cgroup; do wait_until remove_cgroup "$cgroup"; done <"$state/cgroups"
    find "$state" -mindepth 1 -maxdepth 1 ! -name log -exec rm -rf --one-file-system {} +
}
