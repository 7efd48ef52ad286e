"""The cluster of up.sh. kubectl, as its admin, is the witness and stages the faults."""

import asyncio
import json
import os
import signal
import subprocess
from dataclasses import dataclass
from pathlib import Path

import anyruntime as ar

from ..support import leaks
from ..support.specs import DEBIAN

STATE = os.environ.get("ANYRUNTIME_TEST_CLUSTER")
RUNTIMES = Path(__file__).parents[2] / "runtimes"
SERVER = "https://127.0.0.1:6443"
# Busybox with a USER, a WORKDIR and an ENV.
WITH_SETTINGS = "anyruntime-test:settings"

POD = ar.KubernetesConfig(image=DEBIAN, guest_image=DEBIAN, pull="never")


def kubectl(*words, input=None):
    command = ["kubectl", "--kubeconfig", f"{STATE}/admin.kubeconfig", *words]
    text = input and json.dumps(input)
    return subprocess.run(command, input=text, stdout=subprocess.PIPE, text=True, check=True).stdout


def apply(api_version, kind, name, namespace="sandboxes", **fields):
    thing = {"apiVersion": api_version, "kind": kind, "metadata": {"name": name}, **fields}
    kubectl("apply", "--namespace", namespace, "--filename", "-", input=thing)


def pods(namespace=None):
    where = f"/namespaces/{namespace}" if namespace else ""
    return json.loads(kubectl("get", "--raw", f"/api/v1{where}/pods"))["items"]


def pod_of(rt):
    (pod,) = (pod for pod in pods() if pod["metadata"]["name"] == rt.name)
    return pod


def phases(namespace):
    return [pod["status"]["phase"] for pod in pods(namespace)]


def running_containers(namespace):
    """By the node's own account, as the cluster forgets a deleted pod before it has ended."""
    ctr = ["ctr", "--address", f"{STATE}/containerd.sock", "--namespace", "k8s.io"]
    chosen = f'labels."io.kubernetes.pod.namespace"=={namespace},'
    chosen += 'labels."io.kubernetes.container.name"==sandbox'
    ids = subprocess.check_output([*ctr, "containers", "list", "--quiet", chosen], text=True)
    tasks = subprocess.check_output([*ctr, "tasks", "list"], text=True).splitlines()
    return [row[0] for row in map(str.split, tasks) if row[0] in ids and row[-1] == "RUNNING"]


def restart(program):
    """Kill one of this cluster's own programs, which node.sh then starts again."""
    first = Path(STATE, "pid").read_text().strip()
    (pid,) = (
        pid
        for pid, command in leaks.descendants(int(first)).items()
        if command.startswith(f"{program} ")
    )
    os.kill(pid, signal.SIGKILL)


async def soon(condition, seconds=60):
    """As `until`, for a condition that blocks and costs a process."""
    async with asyncio.timeout(seconds):
        while not await asyncio.to_thread(condition):
            await asyncio.sleep(0.3)


def write_kubeconfig(path, user, namespace, server=SERVER):
    """Its context "test" is the current one."""
    cluster = {"server": server, "certificate-authority": f"{STATE}/ca.crt"}
    context = {"cluster": "test", "user": "test", "namespace": namespace}
    content = {
        "apiVersion": "v1",
        "kind": "Config",
        "current-context": "test",
        "clusters": [{"name": "test", "cluster": cluster}],
        "users": [{"name": "test", "user": user}],
        "contexts": [{"name": "test", "context": context}],
    }
    path.write_text(json.dumps(content))
    return path


@dataclass
class Namespace:
    name: str

    def token(self, *options):
        return kubectl("create", "token", "anyruntime", "--namespace", self.name, *options).strip()

    def spec(self, user=None, server=SERVER, **options):
        path = Path(STATE, f"{self.name}-{os.urandom(4).hex()}.kubeconfig")
        write_kubeconfig(path, user or {"token": self.token()}, self.name, server)
        return ar.create(POD, kubeconfig=path, **options).config


def make_namespace():
    name = f"test-{os.urandom(4).hex()}"
    kubectl("create", "namespace", name)
    kubectl("apply", "--namespace", name, "--filename", str(RUNTIMES / "kubernetes-rbac.yaml"))
    kubectl("wait", "--namespace", name, "--for=create", "serviceaccount/default")
    return Namespace(name)
