"""Images from a Dockerfile."""

import asyncio
import os

import pytest

import anyruntime as ar

from ..support.specs import BARE_DOCKER, BUSYBOX

pytestmark = pytest.mark.docker

BUILD = "POST /build"


@pytest.fixture
def build(proxy, engine, tmp_path):
    async def build(dockerfile=None, script="find /ctx -type f | sort", **options):
        if dockerfile:
            (tmp_path / "Dockerfile").write_bytes(dockerfile.encode())
        options = {"image": None, "dockerfile": tmp_path, "docker_host": proxy.host, **options}
        async with ar.create(BARE_DOCKER, **options) as rt:
            return (await rt.shell(script)).stdout.split()

    yield build
    for tag in {request.query["t"] for request in proxy.seen(BUILD)}:
        if engine.images.list(tag):
            engine.images.remove(tag)


async def test_builds_are_cached_by_what_they_see(build, proxy, tmp_path):
    (tmp_path / ".dockerignore").write_text("\ufeff*.log \r\n!keep.log\r\nDockerfile\r\n.d*\r\n")
    for name in ("code", "debug.log", "keep.log"):
        (tmp_path / name).write_text("one")
    (tmp_path / "Dockerfile").write_text(f"FROM {BUSYBOX}\nCOPY . /ctx\n")
    assert await asyncio.gather(build(), build(), build()) == [["/ctx/code", "/ctx/keep.log"]] * 3
    (tmp_path / "debug.log").write_text("ignored")
    os.utime(tmp_path / "code", (0, 0))
    await build()
    assert len(proxy.seen(BUILD)) == 1
    (tmp_path / "code").write_text("two")
    os.utime(tmp_path / "code", (0, 0))
    assert await build(script="cat /ctx/code") == ["two"]
    assert len(proxy.seen(BUILD)) == 2


async def test_build_args_reach_the_build_and_its_cache(build):
    dockerfile = f"\ufeffFROM {BUSYBOX}\r\nARG WORD\r\nENV WORD=$WORD\r\n"
    for word in ("one", "two"):
        assert await build(dockerfile, "echo $WORD", build_args={"WORD": word}) == [word]


async def test_a_dockerfile_may_be_outside_its_context(build, tmp_path):
    (tmp_path / "context").mkdir()
    (tmp_path / "context" / "f").write_text("")
    files = await build(f"FROM {BUSYBOX}\nCOPY . /ctx\n", build_context=tmp_path / "context")
    assert files == ["/ctx/f"]


@pytest.mark.alone
async def test_a_failed_build_quotes_its_log_and_leaves_no_container(build, engine):
    before = {container["Id"] for container in engine.api.containers(all=True)}
    with pytest.raises(ar.StartFailed, match=r"(?s)non-zero code: 3.*reason-42"):
        await build(f"FROM {BUSYBOX}\nRUN echo reason-$((6 * 7)); exit 3\n")
    assert {container["Id"] for container in engine.api.containers(all=True)} <= before


async def test_a_missing_dockerfile_or_base_is_named(build):
    with pytest.raises(ar.ConfigError, match="no Dockerfile at"):
        await build()
    with pytest.raises(ar.StartFailed, match="anyruntime-test:missing is not on this engine"):
        await build("FROM anyruntime-test:missing\n")
