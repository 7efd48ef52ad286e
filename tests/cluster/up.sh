#!/bin/bash
# Starts a throwaway one-node Kubernetes: up.sh STATE, a folder that is new or empty.
# It has namespaces of its own, so no firewall rule, route or kernel setting of the host changes.
# `STATE/enter COMMAND...` then runs a command in its network, under the shipped role.
set -euo pipefail
state=$(realpath -m "${1:?usage: up.sh STATE}")
here=$(dirname "$(realpath "$0")")
programs=$(realpath -e "$here/../../.tools/kubernetes/bin")
source "$here/../support/namespaces.sh"

check_host "The test cluster"
[[ -z $(ls -A "$state" 2>/dev/null) ]] || fail "$state is not empty. Name a new folder."
mkdir -p "$state"/{sysctl,cni,var-lib,var-log}
chmod 700 "$state"
trap stop EXIT
launch PATH="$programs:/usr/sbin:/usr/bin:/sbin:/bin" bash "$here/node.sh" "$state"

load() { ctr --address "$state/containerd.sock" --namespace k8s.io images import - >/dev/null; }

# Busybox with other settings: derive NAME CONFIG.
derive() {
    local folder=$state/image-$1
    mkdir "$folder"
    tar -C "$folder" -xf "$state/busybox.tar" --exclude index.json --exclude oci-layout
    python3 - "$folder" "anyruntime-test:$1" "$2" <<'PYTHON'
import json, os, sys
from pathlib import Path

os.chdir(sys.argv[1])
(image,) = json.loads(Path("manifest.json").read_text())
described = json.loads(Path(image["Config"]).read_text())
described["config"] |= json.loads(sys.argv[3])
Path("config.json").write_text(json.dumps(described))
image |= {"Config": "config.json", "RepoTags": [sys.argv[2]]}
Path("manifest.json").write_text(json.dumps([image]))
PYTHON
    (cd "$folder" && tar -c -- *) | load
}

docker save anyruntime-test:busybox >"$state/busybox.tar"
wait_for "$state/containerd.sock"
derive pause '{"Cmd": ["sh", "-c", "trap exit TERM INT; sleep 2147483647 & wait"]}'
touch "$state/has-pause"
derive settings '{"User": "1234", "WorkingDir": "/tmp", "Env": ["PATH=/bin", "FROM_IMAGE=yes"]}'
load <"$state/busybox.tar"
docker save anyruntime-test:debian | load
wait_for "$state/ready"

cat >"$state/enter" <<SCRIPT
#!/bin/sh
export ANYRUNTIME_TEST_CLUSTER="$state" KUBECONFIG="$state/role.kubeconfig" PATH="$programs:\$PATH"
exec nsenter --net=/proc/$pid/ns/net "\$@"
SCRIPT
chmod +x "$state/enter"
trap - EXIT
