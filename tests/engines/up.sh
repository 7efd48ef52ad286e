#!/bin/bash
# Starts a throwaway Docker Engine and a registry, cut off from the host:
#   up.sh [--store overlay2|containerd] [--rootless] [--daemon JSON] [--owner PID] STATE [IMAGE...]
# STATE is a folder that is new or empty. The images are copied from the caller's engine. The JSON
# is added to daemon.json. The engine stops when the owner ends, or with down.sh.
# `STATE/enter COMMAND...` then runs a command in its network, with `docker` aimed at it.
set -euo pipefail
here=$(dirname "$(realpath "$0")")
source "$here/../support/namespaces.sh"

store=overlay2 rootless= daemon={} owner=
while [[ ${1:-} == --* ]]; do
    case $1 in
    --store) store=$2 && shift ;;
    --daemon) daemon=$2 && shift ;;
    --owner) owner=$2 && shift ;;
    --rootless) rootless=yes ;;
    *) fail "There is no option $1. See the top of $0." ;;
    esac
    shift
done
state=$(realpath -m "${1:?usage: up.sh [OPTION...] STATE [IMAGE...]}")
shift
tools=$(realpath -m "$here/../../.tools/engine")

check_host "The test engine"
[[ -e $tools/versions ]] || fail "The test engine is not installed. Run: make engine"
[[ $store == overlay2 || $store == containerd ]] || fail "The store is overlay2 or containerd."
((${#state} <= 40)) || fail "$state is too long for the sockets below it. Use 40 characters at most."
[[ -z $(ls -A "$state" 2>/dev/null) ]] || fail "$state is not empty. Name a new folder."
umask 022
mkdir -p "$state"/{tls,client}
chmod 755 "$state" # For the rootless user.
trap stop EXIT

python3 - "$state" "$tools" "$store" "$daemon" <<'PYTHON'
import json, sys
from pathlib import Path

state, tools, store, more = sys.argv[1:]
# This runsc refuses its own network stack on kernels that show net.core.* in every namespace.
runsc = {"runsc": ["--network=none"], "runsc-no-overlay": ["--network=none", "--overlay2=none"]}
daemon = {
    "data-root": f"{state}/data",
    "features": {"containerd-snapshotter": store == "containerd"},
    "runtimes": {
        name: {"path": "/run/tools/bin/runsc", "runtimeArgs": args} for name, args in runsc.items()
    },
}
for key, value in json.loads(more).items():
    daemon[key] = daemon.get(key, {}) | value if isinstance(value, dict) else value
Path(state, "daemon.json").write_text(json.dumps(daemon))
client = {"cliPluginsExtraDirs": [f"{tools}/root/usr/libexec/docker/cli-plugins"]}
Path(state, "client/config.json").write_text(json.dumps(client))
PYTHON

launch PATH=/run/tools/bin:/usr/sbin:/usr/bin:/sbin:/bin \
    bash "$here/node.sh" "$state" "$tools" "$rootless"
[[ -z $owner ]] || stop_with "$owner"
cat >"$state/enter" <<SCRIPT
#!/bin/sh
unset DOCKER_CONTEXT DOCKER_TLS DOCKER_TLS_VERIFY DOCKER_CERT_PATH DOCKER_API_VERSION
export ANYRUNTIME_TEST_ENGINE="$state" PATH="$tools/client:\$PATH"
export DOCKER_HOST="unix://$state/docker.sock" DOCKER_CONFIG="$state/client"
exec nsenter --net=/proc/$pid/ns/net "\$@"
SCRIPT
chmod +x "$state/enter"
wait_for "$state/ready"
"$here/registry.sh" "$state" start
(($# == 0)) || docker save "$@" | "$state/enter" docker load --quiet >/dev/null
trap - EXIT
