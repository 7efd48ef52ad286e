"""From verifiers' network rules to an egress policy."""

from __future__ import annotations

import re
from collections.abc import Iterable
from urllib.parse import urlsplit

from verifiers.v1.configs.runtime import NetworkPolicyConfig, parse_network_rule

import anyruntime as ar


def is_loopback(url: str) -> bool:
    return urlsplit(url).hostname in ("127.0.0.1", "::1", "localhost")


def egress_policy(rules: NetworkPolicyConfig, routes: Iterable[str]) -> str | ar.Network:
    """`routes` are the URLs that stay reachable. Those on loopback are no egress."""
    if not rules.network_restricted:
        return "open"
    remote = [route for route in routes if not is_loopback(route)]
    if "*" not in rules.allow:
        allowed = tuple(map(_rule, [*rules.allow, *remote]))
        return ar.Network(allow=allowed) if allowed else "none"
    for url, host, port in map(parse_network_rule, remote):
        if not rules.permits(url.scheme, host, port):
            raise ar.ConfigError(f"The run needs {host}, which `block` denies. Narrow that rule.")
    blocked = list(map(_rule, rules.block))
    # To verifiers, a blocked domain includes the names below it.
    below = [f"*.{rule}" for rule in blocked if _is_domain(rule)]
    return ar.Network(block=(*blocked, *below))


def _rule(text: str) -> str:
    """A URL stands for its host and port."""
    if "://" not in text:
        return text
    _, host, port = parse_network_rule(text)
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def _is_domain(rule: str) -> bool:
    return re.fullmatch(r"[\w.-]*[^\W\d][\w.-]*(:\d+)?", rule) is not None
