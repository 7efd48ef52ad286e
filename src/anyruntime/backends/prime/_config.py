"""The options of the Prime backend, their checks, and the form that Prime takes them in."""

from __future__ import annotations

import math
import re
from ipaddress import IPv6Network
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, field_validator, model_validator

from .. import Capability
from ..errors import UnsupportedOption, cannot_honour
from ..options import (
    DEFAULT_IMAGE,
    HOST_GATEWAY,
    Amount,
    Duration,
    Image,
    ImageOptions,
    Listed,
    Lowered,
    Model,
    NetworkPolicy,
    OptionalDuration,
    Roles,
    Rule,
    SandboxPath,
    Text,
    parse_mount,
)

# With `linger`, the guest gives up an owner that it has not heard from for this many seconds.
ORPHAN_TIMEOUT = 180.0
_LONGEST_IDLE_MINUTES = 1440
_MOST_ENTRIES = 1024
_PORTS_OF_NAMES = (None, 80, 443)

_Lists = tuple[Literal["allow", "deny"], list[str]]


class PrimeVolume(Model):
    """A volume of the account's. In a config, "name:target[:ro|rw]" also works."""

    name: Text
    target: SandboxPath
    read_only: bool = False

    def __init__(self, /, *leading: Any, **options: Any) -> None:
        super().__init__(**self._by_name(leading, options))


_Volume = Annotated[PrimeVolume, BeforeValidator(lambda value: parse_mount(value, "name"))]


def _domain(value: str) -> str:
    if not re.fullmatch(r"[a-z0-9-]+(\.[a-z0-9-]+)*", value):
        raise ValueError(f"{value!r} is not a domain name")
    return value


def _minutes(seconds: float) -> int:
    return math.ceil(seconds / 60)


class PrimeConfig(ImageOptions):
    """Options of the Prime backend."""

    _roles: ClassVar[Roles] = {
        "task": ("volumes",),
        "compose_file": ("shm_gb", "extra_hosts"),
        "access": ("api_key", "team_id"),
    }

    type: Annotated[str, Lowered] = "prime"
    idle_timeout: OptionalDuration = 3600.0
    start_timeout: Duration = 300.0
    # The SDK waits 40 s in all when it is told to slow down.
    response_timeout: Duration = 60.0
    api_key: Text | None = Field(default=None, repr=False, exclude=True)
    team_id: Text | None = None
    region: Text | None = None
    arch: Annotated[Literal["amd64", "arm64"] | None, Lowered] = None
    volumes: Annotated[tuple[_Volume, ...], Listed] = ()
    build_timeout: Duration = 3600.0
    creates_per_min: Amount | None = None
    host_image: Image = "python:3.12-slim-trixie"
    public_domain: Annotated[str, Lowered, AfterValidator(_domain)] = "sandbox-v2-prod.pinfra.io"
    vm: bool = True
    guaranteed: None = None

    @field_validator("vm")
    @classmethod
    def _only_vms(cls, vm: bool) -> bool:
        if not vm:
            raise ValueError("Prime has retired containers, so every sandbox is a VM; leave it out")
        return vm

    @field_validator("guaranteed", mode="before")
    @classmethod
    def _no_guarantee(cls, value: object) -> None:
        if value is not None:
            raise ValueError("it applied to containers, which Prime has retired; leave it out")

    @model_validator(mode="after")
    def _platform_can_take_it(self) -> Self:
        if self.compose and self.image:
            raise ValueError("with compose, image belongs in the Compose file; see host_image")
        self._check_compose()
        if self.platform and self.platform != f"linux/{self._arch()}":
            raise ValueError(f"platform {self.platform} contradicts arch {self.arch}; give one")
        if self.cpus is not None and not self.cpus.is_integer():
            raise ValueError(f"cpus must be a whole number on Prime, not {self.cpus:g}")
        if self.gpu and not self._gpu_request()[0]:
            raise ValueError('gpu must name a type on Prime, as in "H100_80GB:2"')
        if any("=" in key for key in self.labels):
            raise ValueError("a label's name cannot hold '=', as Prime stores it as name=value")
        idle = _minutes(self.idle_timeout or 0)
        if idle > _LONGEST_IDLE_MINUTES:
            raise ValueError("idle_timeout can be at most 24 hours on Prime; None turns it off")
        if "idle_timeout" in self.model_fields_set and 0 < self._lifetime_minutes() < idle:
            raise ValueError("idle_timeout cannot be longer than lifetime on Prime")
        return self

    def _needs(self) -> dict[str, Capability]:
        if self._arch() not in (None, "amd64", "arm64"):
            cause = f"it has no VMs for the platform {self.platform}"
            raise cannot_honour(self.type, "platform", "Use linux/amd64 or linux/arm64", cause)
        if HOST_GATEWAY in self.extra_hosts.values():
            cause = f"it has no {HOST_GATEWAY!r}"
            raise cannot_honour(self.type, "extra_hosts", "Use reach_host()", cause)
        return super()._needs()

    def _arch(self) -> str | None:
        return self.arch or (self.platform and self.platform.removeprefix("linux/"))

    def _lifetime_minutes(self) -> int:
        return -1 if self.lifetime is None else _minutes(self.lifetime)

    def _idle_minutes(self) -> int | None:
        """Return None if there is no idle timeout, or if the lifetime would end first."""
        if not (self.idle_timeout or self.linger):
            return None
        # The platform cannot know that a sandbox is waiting for its next owner.
        waits = [wait + ORPHAN_TIMEOUT for wait in (self.linger, self.keep_on_error) if wait]
        idle = _minutes(max([self.idle_timeout or 0, *waits]))
        return None if 0 < self._lifetime_minutes() < idle or idle > _LONGEST_IDLE_MINUTES else idle

    def _origin(self) -> str:
        return f"the snapshot {self.snapshot}" if self.snapshot else self._vm_image()

    def _vm_image(self) -> str:
        return self.image or DEFAULT_IMAGE


def egress_lists(policy: NetworkPolicy) -> _Lists:
    """Return the list for the SDK's set_network. It is never empty, and "*" means everything."""
    if isinstance(policy, str):
        return "allow" if policy == "open" else "deny", ["*"]
    is_allowlist = policy.allow is not None
    entries = list(dict.fromkeys(map(_entry, policy.allow or policy.block or ())))
    if len(entries) > _MOST_ENTRIES:
        raise _refusal(f"a list of more than {_MOST_ENTRIES} rules", "Use patterns or CIDRs")
    if not entries:
        return "deny" if is_allowlist else "allow", ["*"]
    return "allow" if is_allowlist else "deny", ["*"] if "*" in entries else entries


def create_fields(policy: NetworkPolicy) -> dict[str, list[str]]:
    """Return the fields for a create, which has no "*". An empty allowlist denies everything."""
    kind, entries = egress_lists(policy)
    if entries == ["*"]:
        return {} if kind == "allow" else {"network_allowlist": []}
    return {f"network_{kind}list": entries}


def _entry(text: str) -> str:
    rule = Rule.parse(text)
    if isinstance(rule.pattern, IPv6Network):
        raise _refusal(f"the IPv6 rule {text!r}", "Remove it")
    host = "0.0.0.0/0" if rule.pattern == "*" and rule.port else str(rule.pattern)
    if "/" not in host and rule.port not in _PORTS_OF_NAMES:
        raise _refusal(f"{text!r}, as it sees names only on ports 80 and 443", "Name the address")
    return host.removesuffix("/32") + (f":{rule.port}" if rule.port else "")


def _refusal(what: str, advice: str) -> UnsupportedOption:
    return UnsupportedOption(f"Prime cannot enforce {what}. {advice}.", "network")
