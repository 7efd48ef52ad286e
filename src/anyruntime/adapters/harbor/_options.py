"""Reading Harbor's `--ek` options into an unstarted runtime, before a task adds its own."""

from __future__ import annotations

from harbor.environments.options import EnvironmentOptions
from pydantic import ConfigDict, Field

import anyruntime as ar

_FROM_THE_TASK = ("dockerfile", "compose", "snapshot", "network")
# A profile may have these. Harbor takes `mounts` for an argument of its own.
_NOT_AS_KWARGS = {"image": "Set docker_image in task.toml", "mounts": "Use Harbor's --mounts"}


class Options(EnvironmentOptions):
    """Any other key is an option of the backend, such as `guest_image` or `lifetime`."""

    model_config = ConfigDict(extra="allow")

    backend: str = Field(default="docker", description="A backend's name, or a profile's path.")
    trust: bool = Field(
        default=False, description="Let Compose files reach the host and read its variables."
    )
    readable: str | list[str] = Field(
        default_factory=list, description="Further folders that Compose files may read."
    )


def chosen_backend(options: Options) -> ar.Runtime:
    for key in options.model_extra.keys() & _NOT_AS_KWARGS:
        raise ar.ConfigError(f"--ek cannot set {key!r}. {_NOT_AS_KWARGS[key]}.")
    runtime = ar.create(options.backend, **options.model_extra)
    config = runtime.config
    if ar.Capability.TASK_IMAGES not in runtime.capabilities:
        raise ar.ConfigError(
            f"Harbor cannot run on the {config.type} backend, which has no task_images: Harbor "
            "writes to /logs, /tests and /solution as root, and those would be this machine's. "
            "Pass --ek backend=docker, or another backend that starts from an image."
        )
    for key in _FROM_THE_TASK:
        if getattr(config, key, None) not in (None, "open"):
            raise ar.ConfigError(
                f"Under Harbor, the task decides {key!r}. Remove it from --ek or the profile."
            )
    return runtime
