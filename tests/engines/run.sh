#!/bin/bash
# Runs a command on a new engine, which is stopped however the command ends:
#   run.sh [--or-own] COMMAND...
# It gets a copy of the test images from the caller's engine. IMAGES="debian bash" copies fewer.
# With --or-own, the command runs on the caller's engine where no other can be started.
set -euo pipefail
here=$(dirname "$0")
source "$here/../support/namespaces.sh"
if [[ ${1:-} == --or-own ]]; then
    shift
    [[ -z ${ANYRUNTIME_TEST_ENGINE:-} ]] || exec "$@"
    if ! (check_host "The test engine") || ! "$here/install.sh"; then
        echo "Your own engine is used instead." >&2
        exec "$@"
    fi
fi
(($#)) || fail "usage: run.sh [--or-own] COMMAND..."
check_host "The test engine"
"$here/install.sh"
images=()
for tag in ${IMAGES-debian busybox bash engine}; do images+=("anyruntime-test:$tag"); done
state=$(mktemp -d /tmp/engine-XXXXXX) # Short, because the path of a unix socket must be.
trap 'stop; echo "The logs of the engine are in $state/log." >&2' EXIT
"$here/up.sh" --owner $$ "$state" "${images[@]}"
"$state/enter" "$@"
stop
trap - EXIT
rm -r "$state"
