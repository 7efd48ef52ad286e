#!/bin/bash
# Stops the cluster that up.sh started: down.sh STATE. Its logs stay in STATE/log.
set -euo pipefail
source "$(dirname "$0")/../support/namespaces.sh"
state=$(realpath -m "${1:?usage: down.sh STATE}")
stop
