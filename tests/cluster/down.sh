#!/bin/bash
# Stops the cluster that up.sh started: down.sh STATE. Its logs stay in STATE/log.
set -euo pipefail
state=$(realpath -m "${1:?usage: down.sh STATE}")
[[ -e $state/cgroups ]] || exit 0

members() {
    find "$(awk '$1 == "pids" {print $2}' "$state/cgroups")" -name cgroup.procs \
        -exec cat {} + 2>/dev/null || true
}

# With it goes the cluster's first process, and so every other, and every mount.
pid=$(cat "$state/pid" 2>/dev/null || true)
if [[ -n $pid ]] && grep -qx "$pid" <<<"$(members)"; then kill -KILL "$pid"; fi
for _ in {1..300}; do
    [[ -n $(members) ]] || break
    sleep 0.1
done
[[ -z $(members) ]] || { echo "Still running: $(members | xargs)" >&2; exit 1; }

while read -r _ cgroup; do
    for _ in {1..50}; do
        [[ -d $cgroup ]] || break
        find "$cgroup" -depth -type d -exec rmdir {} + 2>/dev/null || sleep 0.1
    done
    [[ ! -d $cgroup ]] || { echo "Could not remove $cgroup." >&2; exit 1; }
done <"$state/cgroups"
find "$state" -mindepth 1 -maxdepth 1 ! -name log -exec rm -rf --one-file-system {} +
