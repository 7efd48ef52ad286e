"""One sandbox's egress policy, as asked for and as applied."""

import ipaddress
import math

LOOPBACK = ipaddress.ip_address("127.0.0.1")


def _covers_loopback(entry, port):
    address, _, ports = entry.partition(":")
    low, _, high = ports.partition("-")
    try:
        network = ipaddress.ip_network(address, strict=False)
    except ValueError:  # A host name.
        return False
    return LOOPBACK in network and (not ports or int(low) <= port <= int(high or low))


class Egress:
    def __init__(self, policy):
        self.wanted = self.applied = policy
        self.generation = self.applied_generation = 1
        self.applies_at = math.inf

    def replace(self, policy, applies_at):
        self.wanted, self.applies_at = policy, applies_at
        self.generation += 1

    def apply(self):
        self.applied, self.applied_generation = self.wanted, self.generation
        self.applies_at = math.inf

    def lets_loopback_through(self, port):
        if self.applied["allowlist"] is not None:
            return any(_covers_loopback(entry, port) for entry in self.applied["allowlist"])
        return not any(_covers_loopback(entry, port) for entry in self.applied["denylist"] or ())

    def describe(self):
        return {
            "policy": self.wanted,
            "generation": self.generation,
            "applied_generation": self.applied_generation,
            "applied": self.generation == self.applied_generation,
        }
