"""From a config to a pod, and the small Python programs that it runs. This is free of I/O."""

from __future__ import annotations

import json
import math
import posixpath
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import PurePosixPath
from typing import Any

from .. import NAME_LABEL, GuestPython, owner_labels
from ..options import DEFAULT_IMAGE, GIB, overlaid, parse_tmpfs_options
from ._config import ARCH_LABEL, CONTAINER, DNS_NAME, SHM, KubernetesConfig

_PYTHON_COPIER = "lend-python"
# Kubernetes restricts the characters of a label, so this annotation holds all labels as JSON.
LABELS_ANNOTATION = "anyruntime.labels"
_RESTRICTED_WORKDIR = "/sandbox"
NOBODY = 65534

_PULL_POLICIES = {"missing": "IfNotPresent", "never": "Never", "always": "Always"}
_LABEL_WORD = re.compile(r"[A-Za-z0-9]([\w.-]{0,61}[A-Za-z0-9])?", re.ASCII)
# These stop the cluster autoscaler and Karpenter from evicting the pod to free its node.
_KEEP_NODE = {
    "cluster-autoscaler.kubernetes.io/safe-to-evict": "false",
    "karpenter.sh/do-not-disrupt": "true",
}
_LOCKED_DOWN = {"allowPrivilegeEscalation": False, "capabilities": {"drop": ["ALL"]}}
# The pod's first process exits, and so ends the pod, once the guest drops its socket to it. It also
# does if the guest stays stopped, as that then keeps no deadline. No command can signal PID 1.
_PID_1 = """
import _signal, _socket, os, select
_signal.signal(_signal.SIGINT, _signal.SIG_DFL)
_signal.signal(_signal.SIGCHLD, _signal.SIG_IGN)
try:
    exec({hiding!a})
except (ImportError, SyntaxError):  # The guest will find that it cannot run on this Python.
    pass
door = _socket.socket(_socket.AF_UNIX)
door.bind({address!r})
door.listen(1)
if select.select([door], [], [], {patience})[0]:
    guest = door._accept()[0]
    door.close()
    pid, stops = int(os.read(guest, 32) or 0), 0
    while stops < 2 and not select.select([guest], [], [], {patience} / 2)[0]:
        with open("/proc/%d/stat" % pid, "rb") as file:
            stops = stops + 1 if file.read().rpartition(b")")[2][1:2] in b"Tt" else 0
"""

# This runs before the guest's loader, as an image's user and folder show only from inside.
# A runtime may kill an exec whose stream is cut, so the guest is its child. The parent passes the
# exit code on. It holds stderr open, as containerd closes an exec's stdin when either output ends.
_PRELUDE = """
import _socket, os, time
if os.fork():
    os.close(0), os.close(1)
    try:
        exec({hiding!a})
    finally:
        status = os.wait()[1]
        os._exit(128 + status % 128 if status % 128 else status >> 8)
os.setsid()
keeper = _socket.socket(_socket.AF_UNIX)
while keeper.connect_ex({address!r}):
    time.sleep(0.01)
keeper.send(b"%d" % os.getpid())
os.write(1, b"%d %d %b\\0" % (os.getuid(), os.getgid(), os.getcwdb()))
"""


@dataclass(frozen=True)
class PodNeeds:
    """What the image and the namespace turn out to need."""

    is_restricted: bool = False
    python: GuestPython = field(default_factory=GuestPython)
    image_user: str | None = None
    """It is set if that user is not root. The pod then runs as root, so the guest can switch."""
    lacks_workdir: bool = False
    """Whether the image names no workdir. That matters only where the root is read-only."""

    def fallback_workdir(self, config: KubernetesConfig) -> str:
        return _RESTRICTED_WORKDIR if self.is_restricted else config.fallback_workdir


def manifest(
    config: KubernetesConfig, name: str, needs: PodNeeds, own_labels: Mapping[str, str] = {}
) -> dict[str, Any]:
    labels = {**config.labels, **own_labels, **owner_labels(name)}
    pod = {
        "apiVersion": "v1",
        "kind": "Pod",
        "metadata": {
            "labels": {key: value for key, value in config.labels.items() if _is_label(key, value)},
            "annotations": _KEEP_NODE,
        },
        "spec": _spec(config, name, needs),
    }
    # The overlay must not change these, as clean-up finds the pod by them.
    identity = {
        "name": name,
        "labels": {NAME_LABEL: name},
        "annotations": {LABELS_ANNOTATION: json.dumps(labels)},
    }
    merged: dict[str, Any] = overlaid(overlaid(pod, config.pod_overlay), {"metadata": identity})
    return merged


def _is_label(key: str, value: str) -> bool:
    prefix, slash, name = key.rpartition("/")
    is_key = _LABEL_WORD.fullmatch(name) and (not slash or DNS_NAME.fullmatch(prefix))
    return bool(is_key and (not value or _LABEL_WORD.fullmatch(value)))


def _spec(config: KubernetesConfig, name: str, needs: PodNeeds) -> dict[str, Any]:
    wanted = {config.gpu_label: config._gpu_request()[0], ARCH_LABEL: config._arch()}
    main = _container(config, needs, CONTAINER, config.image or DEFAULT_IMAGE)
    main["command"] = [*needs.python.command(_pid_1_program(name, config.orphan_timeout))]
    main["workingDir"] = folder_to_make(config, needs)
    spec: dict[str, Any] = {
        "restartPolicy": "Never",
        "automountServiceAccountToken": False,
        "enableServiceLinks": False,
        "terminationGracePeriodSeconds": 1,
        "runtimeClassName": config.runtime_class,
        "nodeSelector": {**{k: v for k, v in wanted.items() if v}, **config.node_selector},
        "tolerations": list(config.tolerations),
        "imagePullSecrets": [{"name": secret} for secret in config.pull_secrets],
        "hostAliases": [{"ip": ip, "hostnames": [host]} for host, ip in config.extra_hosts.items()],
        "containers": [main],
        "volumes": [],
    }
    for number, (path, options) in enumerate(_tmpfs(config).items()):
        volume, size = f"anyruntime-tmpfs-{number}", options.get("size")
        spec["volumes"].append(
            {"name": volume, "emptyDir": {"medium": "Memory", "sizeLimit": size}}
        )
        access = [option for option in options if option in ("ro", "rw")][-1:]
        main["volumeMounts"].append(
            {"name": volume, "mountPath": path, "readOnly": access == ["ro"]}
        )
    if needs.is_restricted:
        uid, gid = config._numeric_user() or (NOBODY, NOBODY)
        spec["securityContext"] = {
            "runAsNonRoot": True,
            "runAsUser": uid,
            "runAsGroup": gid,
            "seccompProfile": {"type": "RuntimeDefault"},
        }
        if not (config.read_only or _RESTRICTED_WORKDIR in config.tmpfs):
            work = {"name": "anyruntime-work"}
            spec["volumes"].append({**work, "emptyDir": {}})
            main["volumeMounts"].append({**work, "mountPath": _RESTRICTED_WORKDIR})
    elif needs.image_user:
        main["securityContext"].update(runAsUser=0, runAsGroup=0)
    if needs.python.is_copy:
        mount = {"name": "anyruntime-python", "mountPath": GuestPython.folder}
        copier = _container(config, needs, _PYTHON_COPIER, config.guest_image)
        copier["command"] = [*GuestPython().command(GuestPython.copy_program())]
        copier["volumeMounts"].append(mount)
        main["volumeMounts"].append({**mount, "readOnly": True})
        spec["initContainers"] = [copier]
        spec["volumes"].append({"name": mount["name"], "emptyDir": {}})
    return spec


def _tmpfs(config: KubernetesConfig) -> dict[str, dict[str, str]]:
    shm = {SHM: {"size": str(math.ceil(config.shm_gb * GIB))}} if config.shm_gb else {}
    return {**shm, **{path: parse_tmpfs_options(text) for path, text in config.tmpfs.items()}}


def folder_to_make(config: KubernetesConfig, needs: PodNeeds) -> str | None:
    """Return the workdir if the node must make it, which it does before the root is read-only.

    A workdir on a tmpfs is left to the guest, which gives it to the default user.
    """
    workdir = config.workdir or (needs.lacks_workdir and needs.fallback_workdir(config))
    if not (config.read_only and workdir):
        return None
    folder = PurePosixPath(posixpath.normpath(workdir))
    return None if any(map(folder.is_relative_to, (SHM, *config.tmpfs))) else str(folder)


def _container(config: KubernetesConfig, needs: PodNeeds, name: str, image: str) -> dict[str, Any]:
    amounts = {
        "cpu": config.cpus and f"{math.ceil(config.cpus * 1000)}m",
        "memory": config.memory_gb and round(config.memory_gb * GIB),
        "ephemeral-storage": config.disk_gb and round(config.disk_gb * GIB),
        config.gpu_resource: config._gpu_request()[1],
    }
    return {
        "name": name,
        "image": image,
        "imagePullPolicy": _PULL_POLICIES[config.pull],
        # Requests default to the limits. A quota wants them of the init container too.
        "resources": {"limits": {key: str(amount) for key, amount in amounts.items() if amount}},
        "securityContext": {
            **(_LOCKED_DOWN if needs.is_restricted else {"capabilities": {"drop": ["NET_RAW"]}}),
            "readOnlyRootFilesystem": config.read_only or None,
        },
        "terminationMessagePolicy": "FallbackToLogsOnError",
        "volumeMounts": [],
    }


def _pid_1_program(sandbox: str, patience: float) -> str:
    hiding = GuestPython.hiding_program()
    return _PID_1.format(address=f"\0{sandbox}", patience=patience, hiding=hiding)


def with_prelude(sandbox: str, loader: str) -> str:
    return _PRELUDE.format(address=f"\0{sandbox}", hiding=GuestPython.hiding_program()) + loader


def argv_later(pod: dict[str, Any]) -> tuple[str, ...]:
    """Return what starts the guest's Python again in this running pod."""
    (main,) = (each for each in pod["spec"]["containers"] if each["name"] == CONTAINER)
    context = (pod["spec"].get("securityContext") or {}) | (main.get("securityContext") or {})
    python = GuestPython(is_copy=main["command"][0].startswith(GuestPython.folder))
    return python.argv_later(as_root=not context.get("runAsUser"))
