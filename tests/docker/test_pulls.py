"""Pulls, with a stand-in for the engine's side of them: no test asks a registry."""

import asyncio
import base64
import json
import logging
import os

import pytest

import anyruntime as ar

from ..support.specs import DEBIAN, DOCKER
from ..support.waiting import until

pytestmark = pytest.mark.docker

PULL = "POST /images/create"
REGISTRY = "registry.invalid"


@pytest.fixture
def image(engine, monkeypatch, tmp_path):
    monkeypatch.setenv("DOCKER_CONFIG", str(tmp_path))
    name = f"{REGISTRY}/task-{os.urandom(4).hex()}"
    yield name
    if engine.images.list(name):
        engine.images.remove(name)


@pytest.fixture
def registry(proxy, engine):
    """Serves the Debian image under any name, once `open` is set."""
    is_open = asyncio.Event()

    async def pull(request):
        request.begin_stream()
        progress = {"current": 2_000_000, "total": 9_000_000}
        request.send(status="Downloading", id="layer", progressDetail=progress)
        await is_open.wait()
        engine.api.tag(DEBIAN, request.query["fromImage"], request.query["tag"])
        request.send(status="Downloaded newer image")

    proxy.on(PULL, pull)
    return is_open


async def episode(proxy, **options):
    async with ar.create(DOCKER, docker_host=proxy.host, pull="missing", **options) as rt:
        return (await rt.shell("echo hi")).stdout


async def test_a_local_tag_is_used_without_asking(proxy):
    assert await episode(proxy) == "hi\n"
    assert proxy.seen(f"{PULL}|.* /distribution/.*") == []


async def test_one_pull_serves_every_waiter_and_outlives_the_first(proxy, registry, image, caplog):
    caplog.set_level(logging.INFO, "anyruntime.progress")
    first = asyncio.create_task(episode(proxy, image=image))
    await until(lambda: proxy.seen(PULL))
    others = asyncio.gather(*(episode(proxy, image=image) for _ in range(3)))
    await until(lambda: len(proxy.seen(f"GET /images/{image}/json")) == 5)
    await asyncio.sleep(0.2)
    first.cancel()
    await asyncio.wait([first])
    registry.set()
    assert await others == ["hi\n"] * 3
    assert [request.query for request in proxy.seen(PULL)] == [
        {"fromImage": image, "tag": "latest"}
    ]
    assert f"Pulling {image}: 2 of 9 MB" in caplog.messages


async def test_a_pull_has_its_own_deadline(proxy, registry, image):
    with pytest.raises(ar.StartFailed, match="pull_timeout"):
        await episode(proxy, image=image, pull_timeout=0.5)
    asyncio.get_running_loop().call_later(4, registry.set)
    assert await episode(proxy, image=image, start_timeout=3, response_timeout=3) == "hi\n"


async def test_credentials_go_to_their_own_registry_alone(proxy, registry, image, tmp_path):
    def login(secret):
        return {"auth": base64.b64encode(f"me:{secret}".encode()).decode()}

    auths = {REGISTRY: login("right"), "other.invalid": login("wrong")}
    (tmp_path / "config.json").write_text(json.dumps({"auths": auths}))
    registry.set()
    await episode(proxy, image=image)
    sent = json.loads(base64.urlsafe_b64decode(proxy.seen(PULL)[0].headers["x-registry-auth"]))
    assert (sent["username"], sent["password"]) == ("me", "right")


@pytest.mark.parametrize("streamed", [True, False])
@pytest.mark.parametrize(
    ("reason", "kind"),
    [("manifest unknown", ar.StartFailed), ("unauthorized: bad password", ar.AuthError)],
)
async def test_the_error_gives_the_registrys_reason(proxy, image, streamed, reason, kind):
    async def refuse(request):
        if streamed:
            request.begin_stream()
            request.send(errorDetail={"message": reason}, error=reason)
        else:
            request.reply(404, {"message": reason})

    proxy.on(PULL, refuse)
    with pytest.raises(kind, match=reason):
        await episode(proxy, image=image)
