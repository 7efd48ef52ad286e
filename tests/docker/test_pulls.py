"""Pulls from a real registry, with TLS and a login. A proxy stages what it cannot be made to do."""

import asyncio
import base64
import json
import logging
import os

import pytest

import anyruntime as ar
from anyruntime._core import tasks as shared_work

from ..support.registry import PrivateImages
from ..support.specs import BARE_DOCKER, BUSYBOX, DEBIAN, DOCKER
from ..support.waiting import allowing_for_load, until

pytestmark = pytest.mark.docker

PULL = "POST /images/create"
REGISTRY = "registry.invalid"


async def read(image, path="/name", **options):
    async with ar.create(BARE_DOCKER, image=image, **{"pull": "missing", **options}) as rt:
        return (await rt.read_text(path)).strip()


@pytest.fixture
def helper(settings, tmp_path, monkeypatch):
    """Makes a shell script the credential helper of every registry."""

    def install(script):
        (program := tmp_path / "docker-credential-vault").write_text(f"#!/bin/sh\n{script}\n")
        program.chmod(0o755)

    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    settings.update(credsStore="vault")
    return install


async def test_a_private_image_takes_the_users_login(main_engine, private, settings):
    name = private.push()
    with pytest.raises(ar.AuthError, match=f"docker login {main_engine.registry}"):
        await read(name)
    settings.log_in(main_engine, "wrong")
    with pytest.raises(ar.AuthError, match="docker login"):
        await read(name)
    settings.log_in(main_engine)
    with pytest.raises(ar.StartFailed, match="pulling is off"):
        await read(name, pull="never")
    assert await read(name) == name


async def test_a_credential_helper_is_asked_about_the_images_registry(main_engine, private, helper):
    answer = json.dumps({"Username": main_engine.username, "Secret": main_engine.password})
    helper(f'[ "$1 $(cat)" = "get {main_engine.registry}" ] && echo \'{answer}\'')
    name = private.push()
    assert await read(name) == name


@pytest.mark.parametrize("name", ["unauthorized", "task:unauthorized", "toomanyrequests:EOF"])
async def test_a_name_is_not_taken_for_the_registrys_reason(main_engine, settings, name):
    settings.log_in(main_engine)
    with pytest.raises(ar.StartFailed, match="Check its name"):
        await read(f"{main_engine.registry}/{name}")


async def test_an_image_of_another_platform_is_named(main_engine, private, settings):
    settings.log_in(main_engine)
    with pytest.raises(ar.StartFailed, match=r"(?s)linux/s390x.*`platform`"):
        await read(private.push(), platform="linux/s390x")


async def test_platforms_and_outages_on_the_containerd_store(
    start_engine, settings, tmp_path, caplog, monkeypatch
):
    """They share an engine, as it is slow to fill."""
    engine = start_engine(store="containerd", images=(BUSYBOX, DEBIAN))
    private = PrivateImages(engine, tmp_path / "pusher")
    settings.log_in(engine)
    monkeypatch.setenv("DOCKER_HOST", engine.host)

    # The programs of both are this machine's, so no emulator is needed.
    lines = ("FROM scratch", "COPY --from=0 / /", "ARG TARGETARCH", "ENV ARCH=$TARGETARCH")
    both = private.push(
        *(*lines, "COPY <<END /arch", "$TARGETARCH", "END"),
        base=f"--platform=$BUILDPLATFORM {BUSYBOX}",
        platforms="linux/amd64,linux/arm64",
    )
    for arch, pull in (("arm64", "missing"), ("amd64", "missing"), ("arm64", "never")):
        async with ar.create(BARE_DOCKER, image=both, pull=pull, platform=arch) as rt:
            assert (await rt.shell("echo $ARCH; cat /arch")).stdout.split() == [arch, arch]
    monkeypatch.setenv("DOCKER_DEFAULT_PLATFORM", "linux/arm64")
    assert await read(both, "/arch") == "arm64"
    assert await read(both, "/arch", platform="x86_64") == "amd64"
    monkeypatch.delenv("DOCKER_DEFAULT_PLATFORM")

    with pytest.raises(ar.StartFailed, match="Check its name"):
        await read(f"{engine.registry}/task:unauthorized")
    name = private.push()
    engine.stop_registry()
    with pytest.raises(ar.StartFailed, match=r"connection refused.* network fault") as caught:
        await read(name)
    assert "login" not in str(caught.value)

    class Mend(logging.Handler):
        def emit(self, record):
            if "again" in record.getMessage():
                engine.start_registry()

    caplog.set_level(logging.INFO, "anyruntime.progress")
    monkeypatch.setattr(logging.getLogger("anyruntime.progress"), "handlers", [Mend()])
    assert await read(name) == name
    assert f"Pulling {name} again, after a network fault" in caplog.messages


@pytest.mark.parametrize(
    ("script", "words"),
    [
        (None, "is not on PATH"),
        ("echo the vault is sealed; exit 1", "the vault is sealed"),
        ("exit 1", "it failed"),
        ("echo s3cret", "did not answer with JSON"),
        ("""echo '{"Secret": "s3cret"}'; exit 1""", "printed a login, but failed"),
        ("exec sleep 600", "took more than"),
    ],
)
async def test_a_broken_credential_helper_is_named(proxy, helper, script, words):
    if script:
        helper(script)
    patience = {"pull_timeout": 4} if "sleep" in str(script) else {}
    with pytest.raises(ar.AuthError, match=f"docker-credential-vault.*{words}") as caught:
        await read(f"{REGISTRY}/task", docker_host=proxy.host, **patience)
    assert "s3cret" not in str(caught.value)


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
    await until(lambda: [flight.waiters for flight in shared_work._flights.values()] == [4])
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
    seconds = allowing_for_load(4)
    asyncio.get_running_loop().call_later(seconds + 1, registry.set)
    deadlines = {"start_timeout": seconds, "response_timeout": seconds}
    assert await episode(proxy, image=image, network="none", **deadlines) == "hi\n"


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


@pytest.mark.parametrize(
    ("last", "kind", "words"),
    [
        ('{"error": "manifest unknown"}', ar.StartFailed, "manifest unknown"),
        ('{"status": "Down', ar.BackendUnavailable, "broke off"),
    ],
)
async def test_a_last_message_with_no_newline_counts(proxy, image, last, kind, words):
    async def end_abruptly(request):
        request.begin_stream()
        request.send_unfinished(last)

    proxy.on(PULL, end_abruptly)
    with pytest.raises(kind, match=words):
        await episode(proxy, image=image)


@pytest.mark.parametrize(
    "reason",
    [
        "short read: expected 9000000 bytes but got 2000000: unexpected EOF",
        "received unexpected HTTP status: 503 Service Unavailable",
    ],
)
async def test_a_cut_layer_is_pulled_again(proxy, engine, image, reason):
    async def cut(request):
        request.begin_stream()
        request.send(errorDetail={"message": reason}, error=reason)

    async def serve(request):
        engine.api.tag(DEBIAN, image)
        request.begin_stream()

    proxy.on(PULL, cut, times=1)
    proxy.on(PULL, serve)
    assert await episode(proxy, image=image) == "hi\n"
    assert len(proxy.seen(PULL)) == 2
