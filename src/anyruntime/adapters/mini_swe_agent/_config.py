"""The `environment` table of mini-swe-agent, and the unstarted runtime that it describes."""

from __future__ import annotations

import os
from typing import Any

from pydantic import BaseModel, ConfigDict, Field

import anyruntime as ar

from ._run_args import options_of

_SOURCES = ("image", "dockerfile", "snapshot", "compose")


class Config(BaseModel):
    """The keys of mini-swe-agent's Docker environment, and three of our own.

    Any other key is an option of the backend, such as `memory_gb` or `network`.
    """

    model_config = ConfigDict(extra="allow", hide_input_in_errors=True)

    image: str | None = None
    cwd: str = ""
    """Where commands run. It is created if it is missing."""
    env: dict[str, str] = Field(default_factory=dict)
    forward_env: list[str] = Field(default_factory=list)
    """The harness's variables to pass on. `env` wins over them."""
    timeout: float = Field(default=30, gt=0)
    """How many seconds a command may take."""
    interpreter: list[str] = Field(default=["bash", "-lc"], min_length=1)
    """The program that gets each command as its last argument."""
    container_timeout: str | float = "2h"
    """The sandbox's `lifetime`."""
    executable: str = Field(default_factory=lambda: os.getenv("MSWEA_DOCKER_EXECUTABLE", "docker"))
    """The engine's client. Its name is the default of `backend`."""
    run_args: list[str] = Field(default_factory=list)
    """Flags of `docker run`. Those that have no counterpart among our options are refused."""

    backend: str | None = None
    """A backend's name, or the path of a profile."""
    timeout_grace: float | None = Field(default=2, ge=0)
    """How many seconds a late command has between SIGINT and SIGKILL."""
    max_output: int = Field(default=10 * 1024**2, gt=0)
    """How many bytes of a command's output are kept."""


def runtime_for(config: Config, instance_id: str | None = None) -> ar.sync.Runtime:
    """The table's own keys win over `run_args`, and those over a profile."""
    given = options_of(config.run_args)
    if config.image:
        given["image"] = config.image
    if config.cwd:
        given["workdir"] = config.cwd
    if "container_timeout" in config.model_fields_set:
        is_endless = config.container_timeout in ("inf", "infinity")  # As `sleep` spells it.
        given["lifetime"] = None if is_endless else config.container_timeout
    given |= config.model_extra or {}
    chosen = ar.create(config.backend or _engine(config.executable), **given)
    own = chosen.config

    defaults: dict[str, Any] = {"name": instance_id, "lifetime": config.container_timeout}
    if ar.Capability.TASK_IMAGES in chosen.capabilities:
        if not own.compose:  # A project's folder is its file's to choose.
            defaults["workdir"] = "/"
        if config.cwd and not any(getattr(own, key, None) for key in _SOURCES):
            # In the default image, a whole benchmark would run with no repository to work on.
            raise ar.ConfigError(
                f"`cwd` is {config.cwd!r}, but no image is named. Set `environment.image`."
            )
    unset = {key: value for key, value in defaults.items() if key not in own.model_fields_set}
    labels = {"mini-swe-agent.instance": instance_id} if instance_id else {}
    return ar.sync.create(own, labels={**labels, **own.labels}, **unset)


def _engine(executable: str) -> str:
    if (name := os.path.basename(executable)) not in ("docker", "podman"):
        raise ar.ConfigError(
            f"`executable` is {executable!r}, which is neither docker nor podman. "
            "Name a backend in `environment.backend`."
        )
    return name
