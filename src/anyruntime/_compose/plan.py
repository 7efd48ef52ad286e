"""Turn a checked model into the one that is started, with our names, labels and closed networks."""

from __future__ import annotations

import copy
import random
import re
from collections.abc import Iterable, Iterator, Mapping
from ipaddress import IPv4Network, ip_network

from .._channel.proxy import proxy_variables
from .._core.config import GIB, Network
from .._core.errors import StartFailed, UnsupportedOption
from .._core.events import log
from .._core.owner import PROJECT_LABEL, owner_labels
from .._engine.config import ContainerConfig, capability_name
from .._engine.spec import engine_tmpfs, engine_ulimits
from .model import Model
from .trust import Table

# The port is fixed, as entrypoints are told it before their guests start. It is not ephemeral.
PROXY_PORT = 61080
# The engine's own pools give out about thirty networks, and these about two thousand each.
_SUBNET_POOLS = tuple(map(IPv4Network, ("10.213.0.0/16", "198.19.0.0/16")))
_SMALLEST_SUBNET_BITS = 5
# The host then has no address on the bridge, for a service to reach it at.
_NO_HOST_ADDRESS = {"com.docker.network.bridge.inhibit_ipv4": "true"}
_BOUNDED_LOG = {"driver": "json-file", "options": {"max-size": "1m", "max-file": "2"}}


class Plan:
    """The project's own networks lead nowhere. `EgressNetworks` gives services their egress."""

    def __init__(self, model: Model, name: str, config: ContainerConfig) -> None:
        self.name, self.main, self._config = name, model.main, config
        self.table = copy.deepcopy(model.table)
        self.services: dict[str, Table] = self.table["services"]
        networks = self.table.get("networks", {})
        self._own_networks = {key: n for key, n in networks.items() if _is_own_bridge(n)}
        outward = {key for key, n in self._own_networks.items() if not n.get("internal")}
        self.outward_networks = sorted(outward)
        self.outward = {n for n, s in self.services.items() if outward & {*s.get("networks", ())}}
        """These services have egress while the policy is open."""
        self.uncovered = sorted(
            name
            for name, service in self.services.items()
            if {*service.get("networks", ())} - {*self._own_networks}
            or not service.get("network_mode", "none").startswith(("none", "service:"))
        )
        """These services are on networks that we cannot close."""
        self._unaddressed = [
            n for n in self._own_networks.values() if not n.get("ipam", {}).get("config")
        ]
        for kind in ("networks", "volumes"):
            for key, resource in self.table.get(kind, {}).items():
                if not resource.get("external"):
                    resource["name"] = f"{name}_{key}"
                    resource["labels"] = self.labels(resource, name)
        for network in self._own_networks.values():
            network["internal"] = True
            network["driver_opts"] = {**network.get("driver_opts", {}), **_NO_HOST_ADDRESS}
        for key, service in self.services.items():
            self._adapt(key, service)
        self._limit_main()
        self._shape_main()
        if isinstance(config.network, Network) and not self.outward:
            log.warning("Sandbox %s: its file gives no service a way out, and no list does.", name)

    def container_name(self, service: str) -> str:
        return f"{self.name}-{service}"

    def network_owner(self, service: str) -> str:
        """Return the service whose network namespace this one is in. Compose refuses cycles."""
        kind, _, other = self.services[service].get("network_mode", "").partition(":")
        return self.network_owner(other) if kind == "service" else service

    def names(self) -> dict[str, str]:
        """Map each name at which a service is known to the others to that service."""
        names = {}
        for key, service in self.services.items():
            known = [key, service.get("hostname")]
            for attachment in service.get("networks", {}).values():
                known += [*attachment.get("aliases", ()), attachment.get("ipv4_address")]
            names.update({name.lower(): key for name in known if name})
            for target, _, alias in (link.partition(":") for link in service.get("links", ())):
                names[(alias or target).lower()] = target
        return names

    def neighbours(self) -> list[str]:
        """Return every name and subnet at which services reach one another."""
        return [*self.names(), *_subnets_of(self._own_networks.values())]

    def resolvable(self) -> list[str]:
        """Return the names that the engine's resolver knows and, after a dot, its domains."""
        domains = [network["name"].lower() for network in self._own_networks.values()]
        for subnet in map(ip_network, _subnets_of(self._own_networks.values())):
            if subnet.version == 4:  # Reverse lookups ask for this domain.
                labels = subnet.network_address.reverse_pointer.split(".")
                domains.append(".".join(labels[4 - subnet.prefixlen // 8 :]))
        containers = (self.container_name(key).lower() for key in self.services)
        return [*self.names(), *containers, *(f".{domain}" for domain in domains)]

    def choose_subnets(self, taken: Iterable[str]) -> None:
        given = [n for n in self._own_networks.values() if n not in self._unaddressed]
        free = self.free_subnets([*taken, *_subnets_of(given)])
        for network in self._unaddressed:
            network["ipam"] = {"config": [{"subnet": next(free)}]}

    def free_subnets(self, taken: Iterable[str]) -> Iterator[str]:
        bits = max(_SMALLEST_SUBNET_BITS, (len(self.services) + 3).bit_length())
        yield from map(str, free_subnets(taken, 32 - bits))
        raise StartFailed(
            f"The address pools {' and '.join(map(str, _SUBNET_POOLS))} are used up. "
            "Stop some projects, or run `runtime gc`."
        )

    def with_proxy_variables(self) -> Table:
        table = copy.deepcopy(self.table)
        if isinstance(self._config.network, Network):
            variables = proxy_variables(PROXY_PORT, self.neighbours())
            for key, service in table["services"].items():
                if self.network_owner(key) in self.outward:
                    service["environment"] = variables | service["environment"]
        return table

    def labels(self, resource: Mapping[str, Table], name: str) -> dict[str, str]:
        ours = {**owner_labels(name), PROJECT_LABEL: self.name}
        return {**resource.get("labels", {}), **self._config.labels, **ours}

    def _adapt(self, key: str, service: Table) -> None:
        old_name = service.get("container_name")
        service["container_name"] = self.container_name(key)
        service["labels"] = self.labels(service, self.container_name(key))
        for network, attachment in service.get("networks", {}).items():
            attachment = service["networks"][network] = attachment or {}
            if old_name:
                attachment.setdefault("aliases", []).append(old_name)
        service["environment"] = without_unset(service.get("environment", {}))
        service.setdefault("logging", _BOUNDED_LOG)
        added = set(map(capability_name, service.get("cap_add", ())))
        if not added & {"NET_RAW", "ALL"} and not service.get("privileged"):
            service["cap_drop"] = list(dict.fromkeys([*service.get("cap_drop", ()), "NET_RAW"]))
        service.pop("profiles", None)  # It is in the model, so one of them is enabled.
        if service.pop("ports", None):
            log.warning(
                "Sandbox %s: services.%s.ports is not published on the host. Use expose().",
                self.name,
                key,
            )

    def _limit_main(self) -> None:
        config, main = self._config, self.services[self.main]
        limits = main.get("deploy", {}).get("resources", {}).get("limits", {})
        memory = config.memory_gb and round(config.memory_gb * GIB)
        if memory:
            main["memswap_limit"] = memory
        for key, deploy_key, value in (
            ("cpus", "cpus", config.cpus),
            ("mem_limit", "memory", memory),
            ("pids_limit", "pids", config.pids_limit),
        ):
            if value:
                main[key] = value
                if limits:  # Compose wants the two to agree.
                    limits[deploy_key] = str(value) if deploy_key == "memory" else value
        main.setdefault("volumes", []).extend(
            {"type": "bind", "source": str(m.source), "target": m.target, "read_only": m.read_only}
            | {"bind": {"create_host_path": False}}
            for m in config.mounts
        )

    def _shape_main(self) -> None:
        """Each option is laid over what the file says of the same thing."""
        config, main = self._config, self.services[self.main]
        if config.shm_gb:
            if main.get("ipc", "private") not in ("private", "shareable"):
                raise UnsupportedOption(
                    f"shm_gb cannot apply, as services.{self.main}.ipc gives it no /dev/shm of its "
                    "own. Set `shm_size` on the service whose /dev/shm it uses.",
                    "shm_gb",
                )
            main["shm_size"] = round(config.shm_gb * GIB)
        if config.read_only:
            main["read_only"] = True
        for name, (soft, hard) in engine_ulimits(config).items():
            main.setdefault("ulimits", {})[name] = {"soft": soft, "hard": hard}
        for key, separator, entries in (
            ("tmpfs", ":", engine_tmpfs(config)),
            ("extra_hosts", "=", config.extra_hosts),
        ):
            if entries:
                kept = [e for e in main.get(key, ()) if re.split("[:=]", e)[0] not in entries]
                main[key] = kept + [separator.join(entry) for entry in entries.items()]


def without_unset(variables: Mapping[str, str | None]) -> dict[str, str]:
    """Drop the variables with no value, which Compose would fill in from its own environment."""
    return {name: value for name, value in variables.items() if value is not None}


def _subnets_of(networks: Iterable[Table]) -> list[str]:
    pools = [pool for network in networks for pool in network.get("ipam", {}).get("config", ())]
    return [pool["subnet"] for pool in pools if "subnet" in pool]


def _is_own_bridge(network: Table) -> bool:
    return not network.get("external") and network.get("driver", "bridge") == "bridge"


def free_subnets(taken: Iterable[str], prefix: int) -> Iterator[IPv4Network]:
    """Yield them in random order, so that harnesses which choose at one moment seldom clash."""
    networks = [ip_network(subnet, strict=False) for subnet in taken]
    for pool in _SUBNET_POOLS:
        inside = [other for other in networks if other.version == 4 and other.overlaps(pool)]
        candidates = list(pool.subnets(new_prefix=prefix))
        random.SystemRandom().shuffle(candidates)
        yield from (c for c in candidates if not any(c.overlaps(network) for network in inside))
