"""The server's side of `client.StandIn`."""

from aiohttp import web

from .checkpoint_routes import existing
from .faults import NAMED_FAULTS
from .settings import DEFAULTS


def _check(value, known):
    if value not in known:
        raise web.HTTPBadRequest(text=f"{value!r} is not one of {sorted(known)}")


class Control:
    def __init__(self, cloud, route_names):
        self.cloud, self.route_names = cloud, route_names

    async def serve(self, request):
        action = getattr(self, request.match_info["action"])
        return web.json_response(await action(**await request.json()))

    async def reset(self):
        await self.cloud.reset()

    async def advance(self, seconds):
        self.cloud.clock_offset += seconds
        await self.cloud.catch_up()
        for sandbox in self.cloud.sandboxes.values():
            sandbox.guest.catch_up()

    async def sandboxes(self, active):
        return [
            {
                "id": sandbox.id,
                "status": sandbox.status,
                "labels": sandbox.labels,
                "request": sandbox.request,
                "container": sandbox.guest.container,
                "policy": sandbox.egress.applied,
                "launches": len(sandbox.jobs),
                "commands": sandbox.guest.commands_run,
                "streams": len(sandbox.streams),
            }
            for sandbox in self.cloud.sandboxes.values()
            if sandbox.active or not active
        ]

    async def networks(self):
        return [network.describe() for network in self.cloud.networks.values()]

    async def checkpoints(self):
        return [checkpoint.describe() for checkpoint in existing(self.cloud).values()]

    async def requests(self, route):
        _check(route or "*", self.route_names)
        return [entry for entry in self.cloud.log if route in (None, "*", entry["route"])]

    async def lose_node(self, sandbox_id, error_type):
        _check(sandbox_id, self.cloud.sandboxes)
        await self.cloud.find(sandbox_id).end("ERROR", error_type, "The sandbox's node was lost")

    async def pause(self, sandbox_id):
        _check(sandbox_id, self.cloud.sandboxes)
        self.cloud.find(sandbox_id).status = "PAUSED"

    async def cut_streams(self, sandbox_id):
        _check(sandbox_id, self.cloud.sandboxes)
        self.cloud.find(sandbox_id).cut_streams()

    async def configure(self, **settings):
        for name, value in settings.items():
            _check(name, DEFAULTS)
            setattr(self.cloud.settings, name, value)

    async def inject(self, route, fault, times, skip, match):
        _check(route, self.route_names)
        if not isinstance(fault, int):
            _check(fault, NAMED_FAULTS)
        self.cloud.faults.add(route, fault, times, skip, match)

    async def release(self):
        await self.cloud.faults.release()
