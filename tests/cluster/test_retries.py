"""Faults that pass. The cluster is real, and small servers beside it stage the faults."""

import asyncio
import ssl
import subprocess
import time
from contextlib import asynccontextmanager

import pytest
from aiohttp import web

import anyruntime as ar
from anyruntime.backends.kubernetes import _pod

from ..support.relay import Relay
from ..support.specs import DEBIAN
from ..support.waiting import until
from .cluster import POD, STATE, WITH_SETTINGS, apply

CONFLICT = 'Operation cannot be fulfilled on resourcequotas "q": the object has been modified'


@asynccontextmanager
async def serving(handle, tls=None):
    """Yields the port."""
    runner = web.ServerRunner(web.Server(handle))
    await runner.setup()
    try:
        await web.TCPSite(runner, "127.0.0.1", 0, ssl_context=tls).start()
        yield runner.addresses[0][1]
    finally:
        await runner.cleanup()


@asynccontextmanager
async def refusing(status, message, times, **headers):
    """Yields the API server's address behind `times` refusals, and the time of each request."""
    requests = []

    async def refuse(request):
        await request.read()
        response = web.json_response({"message": message}, status=status, headers=headers)
        response.force_close()
        return response

    def choose():
        requests.append(time.monotonic())
        return port if len(requests) <= times else 6443

    tls = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    tls.load_cert_chain(f"{STATE}/server.pem", f"{STATE}/server.key")
    async with serving(refuse, tls) as port, Relay(choose) as relay:
        yield relay.url, requests


async def test_a_quota_s_conflicts_are_waited_out(namespace):
    async with (
        refusing(409, CONFLICT, times=5) as (server, _),
        ar.create(namespace.spec(server=server)) as rt,
    ):
        assert await rt.alive()


async def test_retry_after_is_obeyed(namespace):
    async with (
        refusing(429, "Too many requests", times=1, **{"Retry-After": "2"}) as (server, requests),
        ar.create(namespace.spec(server=server)),
    ):
        assert requests[1] - requests[0] >= 2


async def test_a_pause_past_the_deadline_is_not_begun(namespace):
    async with refusing(429, "Too many", times=1, **{"Retry-After": "900"}) as (server, requests):
        with pytest.raises(ar.StartFailed, match=r"Too many.*`start_timeout`"):
            await ar.create(namespace.spec(server=server)).start()
    assert len(requests) == 1


async def test_a_start_can_be_cancelled_between_attempts(namespace):
    async with refusing(429, "Too many", times=1, **{"Retry-After": "60"}) as (server, requests):
        starting = asyncio.create_task(ar.create(namespace.spec(server=server)).start())
        await until(lambda: requests)
        starting.cancel()
        with pytest.raises(asyncio.CancelledError):
            await starting
    assert len(requests) == 1


async def test_a_pod_that_is_replaced_fits_a_quota_of_one(namespace):
    """In a new namespace, it takes three pods to learn that the image has a user and no Python."""
    apply("v1", "ResourceQuota", "one", namespace.name, spec={"hard": {"pods": "1"}})
    async with ar.create(namespace.spec(image=WITH_SETTINGS, schedule_timeout=60)) as rt:
        assert await rt.alive()


def ctr(*words):
    command = ["ctr", "--address", f"{STATE}/containerd.sock", "--namespace", "k8s.io", *words]
    return subprocess.check_output(command)


@asynccontextmanager
async def registry(first_status):
    """Yields the name of an image whose first request fails, and which is then the Debian one."""
    _, row = ctr("images", "list", f"name==docker.io/library/{DEBIAN}").decode().splitlines()
    _, kind, digest, *_ = row.split()
    manifest, statuses = ctr("content", "get", digest), iter([first_status])

    async def handle(request):  # The node has the layers already.
        headers = {"Content-Type": kind, "Docker-Content-Digest": digest}
        return web.Response(status=next(statuses, 200), body=manifest, headers=headers)

    async with serving(handle) as port:
        yield f"127.0.0.1:{port}/task:1"


async def test_a_pull_that_fails_once_is_repeated(caplog):
    caplog.set_level("INFO", "anyruntime.progress")
    async with registry(503) as image, ar.create(POD, image=image, pull="missing") as rt:
        assert await rt.alive()
    assert "503 Service Unavailable" in caplog.text


async def test_a_missing_image_is_not_waited_for():
    async with registry(404) as image:
        with pytest.raises(ar.StartFailed, match=r"ErrImagePull.*not found.*`pull_secrets`"):
            await ar.create(POD, image=image, pull="missing").start()


async def test_a_registry_that_stays_down(monkeypatch):
    """Nothing listens there, on the cluster's own loopback."""
    monkeypatch.setattr(_pod, "_PULL_ATTEMPTS", 2)
    with pytest.raises(ar.StartFailed, match=r"connection refused.*reach the registry"):
        await ar.create(POD, image="127.0.0.1:1/none:1", pull="missing").start()
