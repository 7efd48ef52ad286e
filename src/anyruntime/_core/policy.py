"""Which hosts and addresses an egress policy lets through. Nothing here dials or resolves."""

from __future__ import annotations

import re
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from ipaddress import IPv4Address, IPv4Network, IPv6Address, IPv6Network, ip_address, ip_network

Address = IPv4Address | IPv6Address

_NAME = re.compile(r"([a-z0-9_][a-z0-9_-]{0,62}\.)*(?!\d+$|0x[0-9a-f]*$)[a-z0-9_][a-z0-9_-]{0,62}")
# Encoding a name takes quadratic time.
_LONGEST_SPELLING = 300
_NAT64 = ip_network("64:ff9b::/96")
_EXAMPLES = '"example.com", "*.example.com:443", "10.0.0.0/8" or "[::1]:80"'


def split_port(text: str) -> tuple[str, int | None]:
    """Split "host:port" or "[v6]:port". Raises ValueError."""
    host, port = text, None
    if match := re.fullmatch(r"\[([^\]]*:[^\]]*)\](?::(.*))?|([^:]*):([^:]*)", text, re.DOTALL):
        host, port = (match[1], match[2]) if match[1] else (match[3], match[4])
    if port is None:
        return host, None
    if not re.fullmatch(r"[0-9]{1,5}", port) or not 0 < int(port) < 65536:
        raise ValueError("its port is not a number from 1 to 65535")
    return host, int(port)


def parse_host(text: str) -> str | Address:
    """An address, or a name in the one spelling that rules see. Raises ValueError.

    Other ways to write an address, such as 0x7f.1, are neither.
    """
    if "%" not in text:
        with suppress(ValueError):
            address = ip_address(text)
            return getattr(address, "ipv4_mapped", None) or address
    name = text[:_LONGEST_SPELLING].encode("idna").decode().lower().removesuffix(".")
    if len(text) > _LONGEST_SPELLING or len(name) > 253 or not _NAME.fullmatch(name):
        raise ValueError("it is not a host name or an address")
    return name


def _embedded(address: Address) -> Address:
    """The IPv4 address that a gateway would translate this one to, or else itself."""
    if isinstance(address, IPv4Address):
        return address
    if address in _NAT64:
        return IPv4Address(int(address) & 0xFFFFFFFF)
    return address.ipv4_mapped or address.sixtofour or address


def is_public(address: Address) -> bool:
    address = _embedded(address)
    is_local = getattr(address, "is_site_local", False) or address.is_multicast
    return address.is_global and not is_local and not address.is_reserved


@dataclass(frozen=True)
class Rule:
    """One entry of a Network's list: a name, a `*.` pattern, "*" or a CIDR, and maybe a port."""

    pattern: str | IPv4Network | IPv6Network
    port: int | None

    @classmethod
    def parse(cls, text: str) -> Rule:
        """Raises ValueError. A single address becomes a network of that one address."""
        try:
            if "://" in text:
                raise ValueError("it is a URL")
            host, port = split_port(text.strip())
            if "/" in host:
                return cls(ip_network(host), port)
            if host == "*":
                return cls(host, port)
            target = parse_host(host.removeprefix("*."))
            if isinstance(target, str):
                return cls(f"*.{target}" if host.startswith("*.") else target, port)
            return cls(ip_network(target if host[0] != "*" else host), port)
        except ValueError as error:
            raise ValueError(f"{text!r} is not a rule such as {_EXAMPLES}: {error}") from None

    def matches(self, host: str | Address, port: int) -> bool:
        pattern = self.pattern
        if self.port not in (None, port):
            return False
        if not isinstance(pattern, str):
            return not isinstance(host, str) and (host in pattern or _embedded(host) in pattern)
        if not isinstance(host, str):
            return pattern == "*"
        return host == pattern or (pattern[0] == "*" and host.endswith(pattern[1:]))

    def names_private(self, address: Address, port: int) -> bool:
        """A range as wide as 0.0.0.0/0 means the internet, and names no private address."""
        pattern = self.pattern
        if isinstance(pattern, str):
            return pattern == "localhost" and address.is_loopback and self.port in (None, port)
        is_narrow = pattern.prefixlen >= 7 and not is_public(pattern.network_address)
        return is_narrow and self.matches(address, port)


class Policy:
    """With no allowlist, every public host is allowed unless it is blocked."""

    def __init__(self, allow: Iterable[str] | None = None, block: Iterable[str] = ()) -> None:
        self._allow = None if allow is None else [Rule.parse(rule) for rule in allow]
        self._block = [Rule.parse(rule) for rule in block]

    def opened(self) -> Policy:
        """Every public host, and the private addresses that this policy names."""
        opened = Policy(allow=["*"])
        opened._allow = [*(opened._allow or ()), *(self._allow or ())]
        return opened

    def ports_named(self, name: str) -> set[int]:
        """The ports that allow rules spell out for this host."""
        return {r.port for r in self._allow or () if r.port and r.matches(name, r.port)}

    def lists(self, name: str, port: int | None = None) -> bool:
        """Whether an allow rule vouches for this name or its domain, which "*" does not."""
        named = (rule for rule in self._allow or () if rule.pattern != "*")
        return any(rule.matches(name, port or rule.port or 0) for rule in named)

    def refusal(self, host: str | Address, port: int, address: Address | None = None) -> str | None:
        """Why not, if so. Ask without `address` first, as even a lookup can carry data out."""
        if self._allow is not None and not any(rule.matches(host, port) for rule in self._allow):
            return "no rule allows it"
        targets = [host] if address is None else [host, address]
        if any(rule.matches(target, port) for rule in self._block for target in targets):
            return "a rule blocks it"
        if address is None or is_public(address):
            return None
        if any(rule.names_private(address, port) for rule in self._allow or ()):
            return None
        return "its address is not public, and no rule names that address"
