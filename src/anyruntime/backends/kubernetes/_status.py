"""What a pod's status means. Free of I/O."""

from __future__ import annotations

from typing import Any

from ..._core.errors import printable
from ._manifest import CONTAINER

Json = dict[str, Any]

_PULL_FAILURES = ("ErrImagePull", "ImagePullBackOff", "ErrImageNeverPull", "InvalidImageName")
_CREATE_FAILURES = ("CreateContainerConfigError", "CreateContainerError", "RunContainerError")


def _reason(part: Json) -> str:
    text = ": ".join(filter(None, (part.get("reason"), part.get("message"))))
    return printable(text or f"exit code {part.get('exitCode')}", 1000).rstrip(".")


def _condition(pod: Json, kind: str, value: str) -> Json:
    conditions = pod.get("status", {}).get("conditions", ())
    return next((c for c in conditions if (c["type"], c["status"]) == (kind, value)), {})


def _containers(pod: Json) -> list[Json]:
    status = pod.get("status", {})
    return [*status.get("initContainerStatuses", ()), *status.get("containerStatuses", ())]


def _state(pod: Json, state: str) -> Json:
    """Of the sandbox's own container."""
    states = {found["name"]: found["state"] for found in _containers(pod)}
    return dict(states.get(CONTAINER, {}).get(state) or {})


def is_running(pod: Json) -> bool:
    return bool(_state(pod, "running"))


def unschedulable(pod: Json) -> str | None:
    condition = _condition(pod, "PodScheduled", "False")
    return _reason(condition) if condition.get("reason") == "Unschedulable" else None


def taken_away(pod: Json) -> str | None:
    """Why the cluster has ended it or is doing so, as by an eviction."""
    if (status := pod.get("status", {})).get("reason"):
        return _reason(status)
    if condition := _condition(pod, "DisruptionTarget", "True"):
        return _reason(condition)
    return "its pod was deleted" if pod["metadata"].get("deletionTimestamp") else None


def exit_of(pod: Json) -> str | None:
    return _reason(ended) if (ended := _state(pod, "terminated")) else None


def is_out_of_memory(pod: Json) -> bool:
    return _state(pod, "terminated").get("reason") == "OOMKilled"


def lacks_program(pod: Json, program: str) -> bool:
    said = (_state(pod, "terminated") or _state(pod, "waiting")).get("message", "")
    return f'"{program}"' in said


def start_failure(pod: Json) -> str | None:
    """What will keep it from running, and what to do about that."""
    if cause := taken_away(pod):
        return f"{cause}. Check the node's room, and try again"
    if is_out_of_memory(pod):
        return "OOMKilled. Raise `memory_gb`"
    for found in _containers(pod):
        waiting, ended = (found["state"].get(key) or {} for key in ("waiting", "terminated"))
        image = printable(found["image"], 300)
        if waiting.get("reason") in _PULL_FAILURES:
            return f"{image} could not be pulled: {_reason(waiting)}. Check it, and `pull_secrets`"
        has_failed = ended and (ended["exitCode"] or found["name"] == CONTAINER)
        if has_failed or waiting.get("reason") in _CREATE_FAILURES:
            cause = _reason(ended or waiting)
            return f"its container {found['name']}, of {image}, failed: {cause}. Check that image"
    return None
