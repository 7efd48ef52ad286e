#!/bin/bash
# Runs a command on a new engine, which is stopped however the command ends: run.sh COMMAND...
# It gets a copy of the test images from the caller's engine. IMAGES="debian bash" copies fewer.
set -euo pipefail
here=$(dirname "$0")
source "$here/../support/namespaces.sh"
(($#)) || fail "usage: run.sh COMMAND..."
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
