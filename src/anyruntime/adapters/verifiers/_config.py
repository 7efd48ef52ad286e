"""The keys of verifiers' runtime table."""

from __future__ import annotations

from typing import Any, Self

from pydantic import Field, field_validator, model_validator
from verifiers.v1.runtimes import CustomRuntimeConfig, NetworkPolicyConfig

from ._network import egress_policy


class Config(CustomRuntimeConfig):
    """These are the keys for a backend that runs no images."""

    profile: str | None = None
    """The path of an anyruntime profile."""
    options: dict[str, Any] = Field(default_factory=dict)
    """anyruntime's own options, laid over the profile's."""
    max_output: int = Field(100 * 1024 * 1024, gt=0)
    """How many bytes of a command's stdout, and of its stderr, are kept."""

    @field_validator("options")
    @classmethod
    def _no_secrets(cls, options: dict[str, Any]) -> dict[str, Any]:
        for key in sorted({"api_key", "env"} & options.keys()):
            # It is not a ValueError, as pydantic would quote the values with it.
            raise TypeError(f"verifiers saves and uploads its config. Put `{key}` in a profile.")
        return options


class ContainerConfig(Config, NetworkPolicyConfig):
    """verifiers fills in a task's needs by these names. What stays None is left to the profile."""

    image: str | None = None
    workdir: str | None = None
    cpu: float | None = None
    memory: float | None = None
    disk: float | None = None
    gpu: str | None = None

    @model_validator(mode="after")
    def _enforceable(self) -> Self:
        egress_policy(self, [])
        return self
