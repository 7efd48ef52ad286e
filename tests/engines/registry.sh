#!/bin/bash
# Stops the registry of a running test engine, or starts it again: registry.sh STATE stop|start.
# Stopping cuts its connections at once. It keeps its images.
set -euo pipefail
source "$(dirname "$0")/../support/namespaces.sh"
state=${1:?usage: registry.sh STATE stop|start}

is_listening() { "$state/enter" bash -c ': </dev/tcp/10.200.0.1/5000'; }
is_silent() { ! is_listening; }

# node.sh reads the pipe, so that the registry stays in the engine's namespaces and cgroups.
case ${2:-} in
start) echo start >"$state/registry.pipe" && wait_until is_listening ;;
stop) echo stop >"$state/registry.pipe" && wait_until is_silent ;;
*) fail "usage: registry.sh STATE stop|start" ;;
esac
