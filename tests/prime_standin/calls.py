"""What differs between the families of routes: the body, the credentials and the errors."""

import json

from aiohttp import web

from .errors import Gone, Refusal, RpcError
from .jobs import LAUNCH
from .settings import API_KEY
from .stream import CONTENT_TYPE, last_frame

RPC_STATUSES = {"not_found": 404, "resource_exhausted": 429, "failed_precondition": 400}


class PlatformCall:
    def __init__(self, cloud, request, route):
        self.cloud, self.request, self.route, self.query = cloud, request, route, request.query
        self.body = self.fault = None
        self.texts = list(request.query.values())  # What a fault's `match` looks in.
        self.token = request.headers.get("Authorization", "").removeprefix("Bearer ")
        self.sandbox_id = request.match_info.get("sandbox")
        self.entry = {"sandbox": self.sandbox_id, "time": cloud.now(), "status": None}

    @property
    def sandbox(self):
        return self.cloud.find(self.sandbox_id)

    def drop(self):
        if self.request.transport:
            self.request.transport.abort()

    async def read(self):
        text = await self.request.text()
        self.body = json.loads(text or "{}")
        self.texts.append(text)
        if batch := self.body.get("jobs") or self.body.get("sandbox_ids"):
            self.entry["size"] = len(batch)

    def admit(self):
        if self.token != API_KEY:
            raise Refusal(401, "Bad API key")

    def render(self, result):
        if isinstance(result, Refusal):
            return web.json_response(result.body, status=result.status)
        if isinstance(result, bytes):
            return web.Response(body=result)
        return web.json_response(result, status=201 if self.route == "create" else 200)


class FileCall(PlatformCall):
    async def read(self):
        self.entry["path"] = self.query.get("path")
        if self.route == "upload":
            part = await (await self.request.multipart()).next()
            if part.name == "file" and part.filename:
                self.body = bytearray()
                while not part.at_eof():
                    self.body += await part.read_chunk(1 << 18)

    def admit(self):
        if self.sandbox_id not in self.cloud.sandboxes:
            raise Gone
        if self.cloud.tokens.get((self.sandbox_id, self.token), 0) <= self.cloud.now():
            raise Refusal(401, "Bad or expired token")
        if not self.sandbox.active:
            raise Gone
        if self.sandbox.status != "RUNNING":
            raise Refusal(503, "Sandbox is not ready")
        self.sandbox.touch()

    def render(self, result):
        if isinstance(result, Gone):
            result = Refusal(410, "Sandbox has ended", error="sandbox_terminated")
        return super().render(result)


class RpcCall(FileCall):
    def __init__(self, cloud, request, route, message):
        super().__init__(cloud, request, route)
        self._message, self._streams = message, route in ("start", "connect")

    async def read(self):
        data = await self.request.read()
        self.body = self._message.FromString(data[5:] if self._streams else data)
        if self.route == "start":
            spec = self.body.command
            self.route = "launch" if LAUNCH.match(spec.args[-1]) else "start"
            self.entry.update(command=spec.args[-1], user=spec.user or None, env=sorted(spec.envs))
        else:
            sandbox = self.cloud.sandboxes.get(self.sandbox_id)
            command = sandbox and sandbox.sessions.get(self.body.session.session_uuid)
            spec = command and command.request.command
        if spec:
            self.texts = [spec.args[-1], *spec.envs.values()]

    def render(self, result):
        if isinstance(result, Gone):
            result = RpcError("not_found", "the sandbox has ended")
        if isinstance(result, Refusal):
            response = web.Response(status=result.status, text=result.body["detail"])
        elif not isinstance(result, RpcError):
            response = web.Response(body=result, content_type="application/proto")
        elif self._streams:
            response = web.Response(body=last_frame(result), content_type=CONTENT_TYPE)
        else:
            response = web.json_response(result.body, status=RPC_STATUSES[result.body["code"]])
        # The SDK's transport is global, so a connection kept alive would look like a leak.
        response.force_close()
        return response
