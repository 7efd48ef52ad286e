#!/bin/bash
# Runs a command in a new cluster, which is stopped however the command ends: run.sh COMMAND...
set -euo pipefail
here=$(dirname "$0")
state=$(mktemp -d /tmp/cluster-XXXXXX) # Short, because the path of a unix socket must be.
trap '"$here/down.sh" "$state"' EXIT
echo "Starting a one-node cluster. If this fails, its logs stay in $state/log."
"$here/up.sh" "$state"
"$state/enter" "$@"
"$here/down.sh" "$state"
rm -r "$state"
