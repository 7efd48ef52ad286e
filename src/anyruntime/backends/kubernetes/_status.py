"""What a pod's status means. This is free of I/O."""

from __future__ import annotations

import re
from typing import Any

from .. import blames_program
from ..errors import printable
from ._config import CONTAINER

_Json = dict[str, Any]

_PULL_ERRORS = ("ErrImagePull", "RegistryUnavailable")
_BAD_IMAGES = ("ErrImageNeverPull", "InvalidImageName", "SignatureValidationFailed")
# Another pull would not cure these errors. Each has a space, so no image's name can match.
_PULL_REFUSALS = re.compile(
    r": not found|(manifest|name) unknown|no match for platform|no image found in"
    r"|access denied|: denied: |is denied|401 unauthorized|403 forbidden|: unauthorized: "
    r"|authentication required|no basic auth credentials|x509: ",
    re.IGNORECASE,
)
_THROTTLED = re.compile(r"pull QPS exceeded|429 Too Many Requests|: toomanyrequests: ")
_CREATE_FAILURES = ("CreateContainerConfigError", "CreateContainerError", "RunContainerError")


def _reason(part: _Json) -> str:
    text = ": ".join(filter(None, (part.get("reason"), part.get("message"))))
    return printable(text or f"exit code {part.get('exitCode')}", 1000).rstrip(".")


def _condition(pod: _Json, kind: str, value: str) -> _Json:
    conditions = pod.get("status", {}).get("conditions", ())
    return next((c for c in conditions if (c["type"], c["status"]) == (kind, value)), {})


def _containers(pod: _Json) -> list[_Json]:
    status = pod.get("status", {})
    return [*status.get("initContainerStatuses", ()), *status.get("containerStatuses", ())]


def _state(pod: _Json, state: str) -> _Json:
    """Return the details of this state, if the sandbox's own container is in it."""
    states = {found["name"]: found["state"] for found in _containers(pod)}
    return dict(states.get(CONTAINER, {}).get(state) or {})


def is_running(pod: _Json) -> bool:
    return bool(_state(pod, "running"))


def has_ended(pod: _Json) -> bool:
    return bool(exit_of(pod)) or pod.get("status", {}).get("phase") in ("Succeeded", "Failed")


def unschedulable(pod: _Json) -> str | None:
    condition = _condition(pod, "PodScheduled", "False")
    return _reason(condition) if condition.get("reason") == "Unschedulable" else None


def disruption(pod: _Json) -> str | None:
    """Say why the cluster has ended the pod or is ending it, as by an eviction."""
    if (status := pod.get("status", {})).get("reason"):
        return _reason(status)
    if condition := _condition(pod, "DisruptionTarget", "True"):
        return _reason(condition)
    return "its pod was deleted" if pod["metadata"].get("deletionTimestamp") else None


def exit_of(pod: _Json) -> str | None:
    return _reason(ended) if (ended := _state(pod, "terminated")) else None


def is_out_of_memory(pod: _Json) -> bool:
    return _state(pod, "terminated").get("reason") == "OOMKilled"


def lacks_program(pod: _Json, program: str) -> bool:
    said = (_state(pod, "terminated") or _state(pod, "waiting")).get("message", "")
    return blames_program(said, program)


def pull_error(pod: _Json) -> str | None:
    """Say why a pull has just failed. This is None again while the kubelet waits to retry."""
    for found in _containers(pod):
        if (found["state"].get("waiting") or {}).get("reason") in _PULL_ERRORS:
            return _not_pulled(found)
    return None


def is_throttled(pull_error: str) -> bool:
    return bool(_THROTTLED.search(pull_error))


def _not_pulled(container: _Json) -> str:
    cause = _reason(container["state"]["waiting"])
    return f"{printable(container['image'], 300)} could not be pulled: {cause}"


def start_failure(pod: _Json) -> str | None:
    """Say what will keep the pod from running, and what to do about that."""
    if cause := disruption(pod):
        return f"{cause}. Check the node's room, and try again"
    if is_out_of_memory(pod):
        return "OOMKilled. Raise `memory_gb`"
    for found in _containers(pod):
        waiting, ended = (found["state"].get(key) or {} for key in ("waiting", "terminated"))
        image = printable(found["image"], 300)
        reason, said = waiting.get("reason"), waiting.get("message", "")
        was_tried = reason in (*_PULL_ERRORS, "ImagePullBackOff")
        if reason in _BAD_IMAGES or (was_tried and _PULL_REFUSALS.search(said)):
            return f"{_not_pulled(found)}. Check it, and `pull_secrets`"
        has_failed = ended and (ended["exitCode"] or found["name"] == CONTAINER)
        if has_failed or reason in _CREATE_FAILURES:
            cause = _reason(ended or waiting)
            return f"its container {found['name']}, of {image}, failed: {cause}. Check that image"
    return None
