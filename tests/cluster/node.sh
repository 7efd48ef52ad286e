#!/bin/bash
# The first process in the cluster's namespaces. Only up.sh starts it.
set -euo pipefail
source "$(dirname "$0")/../support/namespaces.sh"
state=$1
role=$(dirname "$0")/../../runtimes/kubernetes-rbac.yaml
address=10.200.0.1
cd "$state"

prepare_system() {
    protect_sysctls
    # Plain files cover the six settings that kubelet checks.
    for setting in vm/overcommit_memory=1 vm/panic_on_oom=0 kernel/panic=10 kernel/panic_on_oops=1 \
        kernel/keys/root_maxkeys=1000000 kernel/keys/root_maxbytes=25000000; do
        file=$state/sysctl/$(basename "${setting%=*}")
        echo "${setting#*=}" >"$file"
        mount --bind "$file" "/proc/sys/${setting%=*}"
    done

    # Paths that are fixed in kubelet, containerd and the network plugins.
    mount --bind var-lib /var/lib
    mount --bind var-log /var/log

    # No default route: nothing in here reaches the host or beyond.
    hostname node1
    ip link add cni0 type bridge
    ip address add $address/24 dev cni0
    ip link set cni0 up
}

write_kubeconfig() { # NAME CREDENTIALS
    cat >"$1.kubeconfig" <<YAML
apiVersion: v1
kind: Config
current-context: test
clusters:
  - {name: test, cluster: {server: "https://127.0.0.1:6443", certificate-authority: $state/ca.crt}}
users:
  - {name: $1, user: {$2}}
contexts:
  - {name: test, context: {cluster: test, user: $1, namespace: sandboxes}}
YAML
}

configure() {
    : >resolv.conf
    cat >cni/10-bridge.conflist <<JSON
{"cniVersion": "1.0.0", "name": "pods", "plugins": [{"type": "bridge", "bridge": "cni0", "ipam":
  {"type": "host-local", "ranges": [[{"subnet": "10.200.0.0/24", "gateway": "$address"}]]}}]}
JSON
    cat >containerd.toml <<TOML
version = 2
root = "$state/containerd"
state = "/run/containerd"
[grpc]
address = "$state/containerd.sock"
[plugins."io.containerd.internal.v1.opt"]
path = "$state/opt"
[plugins."io.containerd.grpc.v1.cri"]
sandbox_image = "docker.io/library/anyruntime-test:pause"
restrict_oom_score_adj = true # Root may lack CAP_SYS_RESOURCE.
disable_apparmor = true
[plugins."io.containerd.grpc.v1.cri".cni]
bin_dir = "/usr/lib/cni"
conf_dir = "$state/cni"
TOML
    cat >kubelet.yaml <<YAML
apiVersion: kubelet.config.k8s.io/v1beta1
kind: KubeletConfiguration
containerRuntimeEndpoint: unix://$state/containerd.sock
authentication:
  anonymous: {enabled: false}
  webhook: {enabled: false}
  x509: {clientCAFile: $state/ca.crt}
authorization: {mode: AlwaysAllow}
tlsCertFile: $state/server.pem
tlsPrivateKeyFile: $state/server.key
cgroupDriver: cgroupfs
failCgroupV1: false
failSwapOn: false
protectKernelDefaults: true
oomScoreAdj: 0
maxOpenFiles: $(ulimit -Hn)
makeIPTablesUtilChains: false
resolvConf: $state/resolv.conf
volumePluginDir: $state/volume-plugins
imageGCHighThresholdPercent: 100 # There is no registry to get an image back from.
evictionHard: {memory.available: 100Mi}
YAML
}

start() { "$@" >"log/$1.log" 2>&1 & }

# For a program that the tests kill. One that fails by itself stays down.
start_again_if_killed() { while "$@" || (($? == 137)); do :; done >"log/$1.log" 2>&1 & }

node_is_usable() {
    local fields='{.spec.taints}{.status.conditions[?(@.type=="Ready")].status}'
    [[ $(kubectl get node node1 --output "jsonpath=$fields") == True ]]
}

isolate prepare_system
make_keys IP:$address /O=system:masters/CN=admin
cp ca.pem ca.crt # As Kubernetes names it.
openssl genrsa -out accounts.key 2048
configure
write_kubeconfig admin "client-certificate: $state/cert.pem, client-key: $state/key.pem"
export KUBECONFIG=$state/admin.kubeconfig

start containerd --config containerd.toml
start etcd --data-dir etcd --listen-client-urls http://127.0.0.1:2379 \
    --advertise-client-urls http://127.0.0.1:2379 --listen-peer-urls http://127.0.0.1:2380
start_again_if_killed kube-apiserver --etcd-servers http://127.0.0.1:2379 \
    --advertise-address $address \
    --tls-cert-file server.pem --tls-private-key-file server.key --client-ca-file ca.crt \
    --authorization-mode RBAC --service-cluster-ip-range 10.201.0.0/24 \
    --service-account-issuer https://localhost --service-account-key-file accounts.key \
    --service-account-signing-key-file accounts.key --kubelet-preferred-address-types InternalIP \
    --kubelet-client-certificate cert.pem --kubelet-client-key key.pem \
    --kubelet-certificate-authority ca.crt
wait_until kubectl get --raw /readyz

alone=(--kubeconfig "$KUBECONFIG" --leader-elect=false --secure-port 0)
start kube-controller-manager "${alone[@]}" --service-account-private-key-file accounts.key \
    --root-ca-file ca.crt --flex-volume-plugin-dir "$state/volume-plugins"
start kube-scheduler "${alone[@]}"
wait_until test -e has-pause # Or containerd would try to pull it.
start_again_if_killed kubelet --config kubelet.yaml --kubeconfig "$KUBECONFIG" --node-ip $address

kubectl create namespace sandboxes
kubectl apply --filename "$role"
write_kubeconfig role "token: $(kubectl create token anyruntime --duration 24h)"
wait_until node_is_usable
wait_until kubectl get serviceaccount/default configmap/kube-root-ca.crt
touch ready
wait
