#!/bin/bash
# Installs what the test cluster lacks: install.sh FOLDER. Needs Debian, and conda or one like it.
set -euo pipefail
missing=()
need() { command -v "$1" >/dev/null || missing+=("$2"); }
need ctr containerd
need runc runc
need ip iproute2
need openssl openssl
need /usr/lib/cni/bridge containernetworking-plugins
if ((${#missing[@]})); then
    apt-get update -qq
    apt-get install -y -qq --no-install-recommends "${missing[@]}"
fi

[[ ! -x $1/bin/kubelet ]] || exit 0
installer=$(command -v micromamba || command -v mamba || command -v conda) ||
    { echo "Install micromamba: Kubernetes comes from conda-forge." >&2; exit 1; }
# Newer kubelets are giving up cgroup v1 and containerd 1.
"$installer" create --yes --quiet --override-channels --channel conda-forge \
    --prefix "$(realpath -m "$1")" kubernetes-{server,node,client}=1.34.3 etcd=3.4.16
