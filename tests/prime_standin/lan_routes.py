"""LAN networks. They are records only, and carry no traffic."""

import uuid

from .cloud import timestamp
from .errors import Refusal


class Network:
    def __init__(self, cloud, body):
        self._cloud = cloud
        self.id, self.name, self.team_id = uuid.uuid4().hex[:24], body["name"], body.get("team_id")
        self.created_at, self.version, self.members = cloud.now(), 0, {}
        self.set_rules(body.get("rules", []))

    def set_rules(self, rules):
        self.rules, self.synced_at = rules, self._cloud.now() + self._cloud.settings.lan_delay
        self.version += 1

    def describe_member(self, sandbox_id):
        tags, synced_at = self.members[sandbox_id]
        return {"sandbox_id": sandbox_id, "tags": tags, "synced": self._cloud.now() >= synced_at}

    def describe(self):
        return {
            "id": self.id,
            "name": self.name,
            "team_id": self.team_id,
            "rules": self.rules,
            "version": self.version,
            "synced": self._cloud.now() >= self.synced_at,
            "created_at": timestamp(self.created_at),
            "members": [self.describe_member(sandbox_id) for sandbox_id in self.members],
        }


def _network(cloud, call):
    if network := cloud.networks.get(call.request.match_info["network"]):
        return network
    raise Refusal(404, "Network not found")


async def create_network(cloud, call):
    network = Network(cloud, call.body)
    cloud.networks[network.id] = network
    return network.describe()


async def list_networks(cloud, call):
    team_id = call.query.get("team_id")
    found = [network for network in cloud.networks.values() if network.team_id == team_id]
    return {"networks": [network.describe() | {"members": None} for network in found]}


async def get_network(cloud, call):
    return _network(cloud, call).describe()


async def delete_network(cloud, call):
    del cloud.networks[_network(cloud, call).id]
    return {}


async def set_rules(cloud, call):
    network = _network(cloud, call)
    network.set_rules(call.body["rules"])
    return network.describe()


async def add_member(cloud, call):
    network, sandbox = _network(cloud, call), call.sandbox
    if sandbox.status != "RUNNING":
        raise Refusal(409, "Sandbox is not running")
    if sandbox.team_id != (network.team_id or None):
        raise Refusal(403, "The sandbox and the network have different owners")
    network.members[sandbox.id] = call.body["tags"], cloud.now() + cloud.settings.lan_delay
    return network.describe_member(sandbox.id)


async def remove_member(cloud, call):
    if not _network(cloud, call).members.pop(call.sandbox.id, None):
        raise Refusal(404, "Member not found")
    return {}


ROUTES = [
    ("POST", "/networks", create_network),
    ("GET", "/networks", list_networks),
    ("GET", "/networks/{network}", get_network),
    ("DELETE", "/networks/{network}", delete_network),
    ("PUT", "/networks/{network}/rules", set_rules),
    ("PUT", "/networks/{network}/members/{sandbox}", add_member),
    ("DELETE", "/networks/{network}/members/{sandbox}", remove_member),
]
