"""Routes each request, logs it, and applies the fault that is due."""

import asyncio
import functools

from aiohttp import web

from . import checkpoint_routes, control, file_routes, lan_routes, platform_routes, rpc_routes
from .calls import FileCall, PlatformCall, RpcCall
from .errors import Gone, Refusal, RpcError
from .stream import Stream


async def _act(cloud, call, handler):
    """The reply, or None if the connection is to be dropped."""
    faults = cloud.faults
    if isinstance(call.fault, int):
        return Refusal(call.fault, "Injected fault")
    if call.fault == "stall":
        return await faults.until_reset()
    if call.fault == "late" and not await faults.until_release():
        return None
    try:
        call.admit()
        result = await handler(cloud, call)
    except (Refusal, RpcError, Gone) as error:
        result = error
    if call.fault == "cut" or (call.fault == "stall_after" and not await faults.until_release()):
        call.drop()
    return result


def _close_stream(acting):
    if not acting.cancelled() and isinstance(acting.result(), Stream):
        acting.result().close()


async def _serve(cloud, make_call, handler, request):
    call = make_call(cloud, request, handler.__name__.rstrip("_"))
    await call.read()
    call.fault = cloud.faults.take(call.route, call.texts)
    call.entry.update(route=call.route, fault=call.fault)
    cloud.log.append(call.entry)
    acting = cloud.detach(_act(cloud, call, handler))
    try:
        result = await asyncio.shield(acting)
        if result is None or not request.transport or request.transport.is_closing():
            raise ConnectionResetError
        if isinstance(result, Stream):
            call.entry["status"] = 200
            return await result.send()
        response = call.render(result)
        call.entry["status"] = response.status
        return response
    except ConnectionError:
        call.drop()
        return web.Response()
    finally:
        acting.add_done_callback(_close_stream)


def make_app(cloud):
    app = web.Application(client_max_size=64 << 20)
    names = {"*", "launch"}

    def add(method, path, make_call, handler):
        async def serve(request):
            return await _serve(cloud, make_call, handler, request)

        app.router.add_route(method, path, serve)
        names.add(handler.__name__.rstrip("_"))

    for method, path, handler in (
        checkpoint_routes.ROUTES + lan_routes.ROUTES + platform_routes.ROUTES
    ):
        add(method, f"/api/v1/sandbox{path}", PlatformCall, handler)
    for method, path, handler in file_routes.ROUTES:
        add(method, f"/gateway/user/{{sandbox}}{path}", FileCall, handler)
    for name, (handler, message) in rpc_routes.ROUTES.items():
        path = f"/gateway/user/{{sandbox}}/command_session.CommandSession/{name}"
        add("POST", path, functools.partial(RpcCall, message=message), handler)
    app.router.add_post("/_control/{action}", control.Control(cloud, names).serve)
    return app
