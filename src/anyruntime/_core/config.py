"""The options that every backend understands, whether or not it can honour them."""

from __future__ import annotations

import os
import re
from collections.abc import Hashable, Mapping
from functools import cache
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationError,
    ValidationInfo,
    field_validator,
    model_validator,
)

from . import registry
from .arguments import check_env, check_path, check_user, encoded, parse_duration
from .capabilities import Capability
from .errors import ConfigError, WrongType, cannot_honour, suggestion
from .policy import Rule
from .profiles import base_folder
from .snapshots import as_snapshot

LABEL_PREFIX = "anyruntime."
DEFAULT_IMAGE = "python:3.12-slim"
GIB = 1024**3

Role = Literal[
    "task", "build", "compose_file", "limit", "inherit", "narrows", "portable", "place", "access"
]
Roles = Mapping[Role, tuple[str, ...]]
"""Shared code finds a backend's options by their roles, which docs/writing-a-backend.md lists."""
_OF_CONTAINERS = ("shm_gb", "tmpfs", "ulimits", "read_only", "extra_hosts")


def _duration(value: object, info: ValidationInfo) -> float | None:
    seconds = parse_duration(value, info.field_name or "A duration")
    if seconds == 0:
        raise ValueError("must be more than 0; leave it out for the default")
    return seconds


def _not_a_switch(value: object) -> object:
    if isinstance(value, bool):
        raise ValueError("must be a number, not true or false")
    return value


def _trimmed(value: str) -> str:
    if not encoded(value.strip(), "It"):
        raise ValueError("is empty; leave it out for the default")
    return value.strip()


def _image(value: str) -> str:
    part = r"[A-Za-z0-9\[][\w.:\]-]*"
    if len(value) > 512 or not re.fullmatch(rf"{part}(/{part})*(@\w+:\w+)?", value, re.ASCII):
        raise ValueError(f"{value!r} is not an image name such as 'python:3.12-slim'")
    return value


def _sandbox_path(value: Any) -> str:
    path = check_path(value, "It").strip()
    if not path.startswith("/"):
        raise ValueError(f"must be an absolute path, not {path!r}")
    return path


def _host_path(value: Any) -> Path:
    path = os.path.expanduser(check_path(value, "It").strip())
    if not path:  # It would stand for the current folder.
        raise ValueError("must be a path, not only spaces")
    return Path(os.path.abspath(os.path.join(base_folder.get(), path)))


def _lower(value: object) -> object:
    return value.strip().lower() if isinstance(value, str) else value


def _listed(value: object) -> object:
    return (value,) if isinstance(value, str | os.PathLike | dict | BaseModel) else value


Lowered = BeforeValidator(_lower)
Listed = BeforeValidator(_listed)
Text = Annotated[str, AfterValidator(_trimmed)]
Image = Annotated[Text, AfterValidator(_image)]
SandboxPath = Annotated[str, BeforeValidator(_sandbox_path)]
HostPath = Annotated[Path, BeforeValidator(_host_path)]
Duration = Annotated[float, BeforeValidator(_duration)]
OptionalDuration = Annotated[float | None, BeforeValidator(_duration)]
Amount = Annotated[float, Field(gt=0, lt=1e6), BeforeValidator(_not_a_switch)]
Count = Annotated[int, Field(gt=0, lt=2**31), BeforeValidator(_not_a_switch)]
Variables = Annotated[dict[str, str], BeforeValidator(check_env)]


class Model(BaseModel):
    """Frozen, with errors that are ConfigErrors and quote no variable's value."""

    model_config = ConfigDict(
        frozen=True, extra="forbid", hide_input_in_errors=True, defer_build=True
    )

    def __init__(self, /, **options: Any) -> None:
        known = list(type(self).model_fields)
        for key in options:
            if key not in known:
                raise ConfigError(
                    f"{type(self).__name__} has no option {key!r}. {suggestion(key, known)}"
                )
        try:
            super().__init__(**options)
        except ValidationError as error:
            problems = dict.fromkeys(
                ": ".join(filter(None, (".".join(map(str, problem["loc"])), problem["msg"])))
                for problem in error.errors()
            )
            text = "; ".join(problems).replace("Value error, ", "").rstrip(".")
            invalid = ConfigError(
                f"Invalid {type(self).__name__}: {text}{'' if text.endswith('?') else '.'}"
            )
            for problem in error.errors():
                if isinstance(cause := problem.get("ctx", {}).get("error"), ConfigError):
                    invalid.has_nul_byte |= cause.has_nul_byte
            raise invalid from None

    def __setstate__(self, state: dict[Any, Any]) -> None:
        """A pickle from an earlier release lacks the options that have been added since."""
        super().__setstate__(state)
        for name, info in type(self).model_fields.items():
            if name not in vars(self) and not info.is_required():
                vars(self)[name] = info.get_default(call_default_factory=True)

    def __hash__(self) -> int:
        return hash(_hashable([getattr(self, name) for name in type(self).model_fields]))

    @classmethod
    def _by_name(cls, leading: tuple[Any, ...], options: dict[str, Any]) -> dict[str, Any]:
        """The options, with the positional arguments as the first fields."""
        if len(leading) > len(cls.model_fields):
            raise WrongType(f"{cls.__name__} takes only {', '.join(cls.model_fields)}.")
        named = dict(zip(cls.model_fields, leading, strict=False))
        if twice := sorted(named.keys() & options.keys()):
            raise WrongType(f"{cls.__name__} got {twice[0]!r} by position and by name. Drop one.")
        return {**named, **options}


def _hashable(value: object) -> Hashable:
    """Equal values give equal results."""
    if isinstance(value, Mapping):
        return frozenset((key, _hashable(item)) for key, item in value.items())
    if isinstance(value, list | tuple):
        return tuple(map(_hashable, value))
    if isinstance(value, set):
        return frozenset(value)
    return value if isinstance(value, Hashable) else None


class Mount(Model):
    """A host path inside the sandbox. In a config, "source:target[:ro|rw]" also works."""

    source: HostPath
    target: SandboxPath
    read_only: bool = True

    def __init__(self, /, *leading: Any, **options: Any) -> None:
        super().__init__(**self._by_name(leading, options))


def _rule(text: str) -> str:
    Rule.parse(text)
    return text


_Rule = Annotated[Text, AfterValidator(_rule)]


class Network(Model):
    """An egress policy: an allowlist or a blocklist of hosts, `*.` patterns and CIDRs."""

    allow: Annotated[tuple[_Rule, ...] | None, Listed] = None
    block: Annotated[tuple[_Rule, ...] | None, Listed] = None

    @model_validator(mode="after")
    def _one_list(self) -> Self:
        if (self.allow is None) == (self.block is None):
            raise ValueError("give either allow or block")
        return self


NetworkPolicy = Literal["open", "none"] | Network


def parse_network(value: object) -> NetworkPolicy:
    if isinstance(value, dict):
        return Network(**value)
    if isinstance(value, Network):
        return value
    if _lower(value) not in ("open", "none"):
        raise ConfigError(f'The policy must be "open", "none" or a Network, not {value!r}.')
    return "open" if _lower(value) == "open" else "none"


class Compose(Model):
    """A Compose project. Each of `files` is laid over those before it; one may be a folder.

    Without `trust`, the project may use only its own folder on the host. `readable` names further
    folders or files that it may include, build from and bind read-only, but never write to.
    """

    files: Annotated[tuple[HostPath, ...], Listed, Field(min_length=1)]
    main: Text | None = None
    variables: Variables = Field(default_factory=dict, repr=False)
    trust: bool = False
    directory: HostPath | None = None
    readable: Annotated[tuple[HostPath, ...], Listed] = ()

    def __init__(self, /, *leading: Any, **options: Any) -> None:
        super().__init__(**self._by_name(leading, options))

    def _folder(self) -> Path:
        first = self.files[0]
        return self.directory or (first if first.is_dir() else first.parent)


def _compose(value: object) -> object:
    return value if isinstance(value, dict | Compose) else {"files": value}


def _snapshot_id(value: object) -> object:
    return snapshot.id if (snapshot := as_snapshot(value)) else value


def parse_mount(value: object, first: str = "source") -> object:
    """Turn the text "source:target[:ro|rw]" into options, of which the first is named `first`."""
    if not isinstance(value, str):
        return value
    if not (found := re.fullmatch(r"([^:]*):([^:]*)(?::\s*(ro|rw)\s*)?", value, re.IGNORECASE)):
        raise ValueError(f"{value!r} must be {first}:target, with an optional :ro or :rw")
    access = {"read_only": found[3].lower() == "ro"} if found[3] else {}
    return {first: found[1], "target": found[2], **access}


class RuntimeConfig(Model):
    """The base of every backend's config."""

    supports_mounts: ClassVar[bool] = False
    _roles: ClassVar[Roles] = {
        "task": (
            *("name", "snapshot", "compose", "user", "workdir", "env", "mounts", "network", "gpu"),
            *("lifetime", "idle_timeout", "linger", "keep_on_error", *_OF_CONTAINERS),
        ),
        "narrows": ("compose",),
        "access": ("type", "start_timeout", "response_timeout"),
        "portable": ("platform", *_OF_CONTAINERS),
    }
    """Each subclass lists only the options that it adds to a role."""

    type: Annotated[str, Lowered]
    name: str | None = None
    image: Image | None = None
    workdir: SandboxPath | None = None
    user: Annotated[str, BeforeValidator(check_user)] | None = None
    env: Variables = Field(default_factory=dict, repr=False)
    labels: dict[Text, str] = Field(default_factory=dict)
    cpus: Amount | None = None
    memory_gb: Amount | None = None
    disk_gb: Amount | None = None
    gpu: str | None = None
    mounts: Annotated[tuple[Annotated[Mount, BeforeValidator(parse_mount)], ...], Listed] = ()
    network: Annotated[NetworkPolicy, BeforeValidator(parse_network)] = "open"
    compose: Annotated[Compose, BeforeValidator(_compose)] | None = None
    snapshot: Annotated[Text | None, BeforeValidator(_snapshot_id)] = None
    lifetime: OptionalDuration = None
    idle_timeout: OptionalDuration = None
    linger: OptionalDuration = None
    keep_on_error: OptionalDuration = None
    start_timeout: Duration = 120.0
    response_timeout: Duration = 20.0

    def __init__(self, /, **options: Any) -> None:
        fields = type(self).model_fields
        for option in [key for key in options if key not in fields and _is_portable(key)]:
            if options.pop(option) not in (None, False, (), [], {}):
                backend = options.get("type", fields["type"].default)
                raise cannot_honour(backend, option, "Drop it, or use a backend that has it")
        super().__init__(**options)

    @field_validator("gpu", mode="before")
    @classmethod
    def _gpu(cls, value: object) -> str | None:
        if value is None:
            return None
        text = ":".join(part.strip() for part in str(value).split(":"))
        count = r"[1-9]\d{0,3}"
        if type(value) not in (str, int) or not re.fullmatch(
            rf"{count}|(?=[\w .-]*[A-Za-z])\w[\w .-]{{0,63}}(:{count})?", text
        ):
            raise ValueError(f'must be a count, a model, or both as in "A100:2", not {value!r}')
        return text

    @field_validator("labels")
    @classmethod
    def _labels(cls, labels: dict[str, str]) -> dict[str, str]:
        for key, value in labels.items():
            encoded(value, f"The label {key!r}")
            if key.lower().startswith(LABEL_PREFIX):
                raise ValueError(f"{key!r} is reserved, like all that begin {LABEL_PREFIX!r}")
        return labels

    @classmethod
    @cache
    def _options_for(cls, *roles: Role) -> tuple[str, ...]:
        tables = (vars(base).get("_roles", {}) for base in cls.__mro__)
        return tuple(name for table in tables for role in roles for name in table.get(role, ()))

    @classmethod
    def _defaults_for(cls, *roles: Role) -> dict[str, Any]:
        fields = {n: cls.model_fields[n] for n in cls._options_for(*roles) if n in cls.model_fields}
        return {name: f.get_default(call_default_factory=True) for name, f in fields.items()}

    @classmethod
    def _emptied(cls, *roles: Role) -> dict[str, Any]:
        """Return the values that leave out the optional options which have these roles."""
        if not roles:  # This spares the import of every built-in backend.
            return {}
        ours = [backend.config_class for backend in registry.built_in()]
        # A third party's option may have a built-in one's name, and a default that is not empty.
        bases = [each for each in ours if issubclass(cls, each)]
        classes = [cls] if cls in ours else [*ours, cls, *bases]
        empty = {k: value for each in classes for k, value in each._defaults_for(*roles).items()}
        optional = {name for name, info in cls.model_fields.items() if not info.is_required()}
        return {name: value for name, value in empty.items() if name in optional}

    def _check_compose(self) -> None:
        if not self.compose:
            return
        for option, default in self._defaults_for("compose_file").items():
            if getattr(self, option) != default:
                raise ValueError(f"with compose, {option} belongs in the Compose file")

    def _needs(self) -> dict[str, Capability]:
        """The capability that each option in use depends on."""
        if self.mounts and not self.supports_mounts:
            raise cannot_honour(self.type, "mounts", "Use upload(), or a backend that has them")
        needs = {key: flag for key, flag in _NEEDS.items() if getattr(self, key) is not None}
        if self.network != "open":
            needs["network"] = Capability.NETWORK_POLICY
        return needs

    def _given(self) -> dict[str, Any]:
        """The options that were set, from which an equal config can be made."""
        return {name: getattr(self, name) for name in self.model_fields_set}

    def _without_task(self) -> dict[str, Any]:
        """The options that were given, for a sandbox that runs in the same place for another job.

        Any that is not known to be the task's is kept, so that an engine's address is never lost.
        """
        of_task = self._emptied("task", "build")
        return {name: value for name, value in self._given().items() if name not in of_task}

    def _may_be_read_only(self) -> bool:
        return bool(getattr(self, "read_only", False))

    def _gpu_request(self) -> tuple[str | None, int]:
        """The model, if one is named, and the count."""
        if self.gpu is None or self.gpu.isdigit():
            return None, int(self.gpu or 0)
        model, _, count = self.gpu.partition(":")
        return model, int(count or 1)


def _is_portable(option: str) -> bool:
    """A backend that lacks such an option refuses it as unsupported, or ignores it if empty."""
    configs = (backend.config_class for backend in registry.built_in())
    return any(option in config._options_for("portable") for config in configs)


_NEEDS = {
    "image": Capability.TASK_IMAGES,
    "cpus": Capability.RESOURCE_LIMITS,
    "memory_gb": Capability.RESOURCE_LIMITS,
    "disk_gb": Capability.RESOURCE_LIMITS,
    "gpu": Capability.RESOURCE_LIMITS,
    "compose": Capability.COMPOSE,
    "snapshot": Capability.SNAPSHOTS,
    "linger": Capability.RECONNECT,
    "keep_on_error": Capability.RECONNECT,
}
