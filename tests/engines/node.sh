#!/bin/bash
# The first process in the engine's namespaces. Only up.sh starts it: node.sh STATE TOOLS ROOTLESS.
set -euo pipefail
source "$(dirname "$0")/../support/namespaces.sh"
state=$1 tools=$2 rootless=$3
address=10.200.0.1 # On loopback, but outside 127/8, where the engine would not check certificates.
user=4242
cd "$state"

# Keeps our changes to a folder from the host.
add_private_layer() {
    mkdir -p "/run/layers$1"/{upper,work}
    mount -t overlay -o "lowerdir=$1,upperdir=/run/layers$1/upper,workdir=/run/layers$1/work" \
        overlay "$1"
}

prepare_system() {
    # A rootless engine needs /proc uncovered, and cannot write the kernel's settings anyway.
    [[ -n $rootless ]] || protect_sysctls
    mkdir /run/tools
    mount --bind -o ro "$tools" /run/tools
    add_private_layer /opt # containerd makes /opt/containerd.
    add_private_layer /etc
    rm -rf /etc/{docker,containerd,resolv.conf}
    echo "nameserver 127.0.0.1" >/etc/resolv.conf # Nothing listens, so a lookup fails at once.
    echo "$address registry.test" >>/etc/hosts
    ip address add $address/32 dev lo
}

configure_registry() {
    perl -e 'print "tester:", crypt("secret", q($2b$05$) . "." x 22), "\n"' >htpasswd # bcrypt
    cat >registry.yml <<YAML
version: 0.1
storage: {filesystem: {rootdirectory: $state/registry}, delete: {enabled: true}}
auth: {htpasswd: {realm: test, path: $state/htpasswd}}
http:
  addr: "$address:5000"
  tls: {certificate: $state/tls/server.pem, key: $state/tls/server.key}
YAML
}

# Obeys registry.sh.
supervise_registry() {
    local request registry=
    while read -r request; do
        if [[ $request == start && -z $registry ]]; then
            docker-registry serve registry.yml >>log/registry.log 2>&1 &
            registry=$!
        elif [[ $request == stop && -n $registry ]]; then
            kill -KILL "$registry"
            wait "$registry" || registry=
        fi
    done <>registry.pipe
}

run_rootless() {
    echo "rootless:x:$user:$user::$state/data:/bin/sh" >>/etc/passwd
    echo "rootless:x:$user:" >>/etc/group
    echo "rootless:1000000:65536" | tee /etc/subuid >/etc/subgid
    install -D -m 4755 -t /run/bin /run/tools/bin/new[ug]idmap # Setuid only in our private /run.
    mknod -m 666 /run/tun c 10 200
    mount --bind /run/tun /dev/net/tun
    install -d -m 700 -o $user -g $user data run
    ln -s run/docker.sock docker.sock
    HOME=$state/data XDG_RUNTIME_DIR=$state/run PATH=/run/bin:$PATH \
        setpriv --reuid $user --regid $user --clear-groups \
        sh /run/tools/bin/dockerd-rootless.sh --config-file "$state/daemon.json"
}

run_as_root() {
    dockerd --config-file daemon.json --host "unix://$state/docker.sock" --group 0 \
        --host tcp://127.0.0.1:2376 --tlsverify --tlscacert tls/ca.pem \
        --tlscert tls/server.pem --tlskey tls/server.key
}

is_ready_or_has_ended() {
    ! kill -0 "$engine" || grep -q "API listen on /" log/dockerd.log
}

isolate prepare_system
(cd tls && make_keys IP:$address,DNS:registry.test /CN=client)
export SSL_CERT_FILE=$state/tls/ca.pem
configure_registry
mkfifo -m 600 registry.pipe
supervise_registry &
if [[ -n $rootless ]]; then run_rootless; else run_as_root; fi >log/dockerd.log 2>&1 &
engine=$!
wait_until is_ready_or_has_ended
kill -0 $engine
touch ready
wait
