"""From an egress policy to Prime's lists."""

from __future__ import annotations

from ipaddress import IPv6Network
from typing import Literal

from ..errors import UnsupportedOption
from ..options import NetworkPolicy, Rule

_MOST_ENTRIES = 1024
_PORTS_OF_NAMES = (None, 80, 443)

_Lists = tuple[Literal["allow", "deny"], list[str]]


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
