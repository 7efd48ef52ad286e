"""An ordinary user in a sandbox gains nothing through the way in that `connect` uses."""

import json

import pytest

import anyruntime as ar
from anyruntime._guest.framing import DOOR_PYTHON, door_address
from anyruntime._kit.keys import Secret

from ..support.reconnecting import left_running, listed, on_reconnecting_backends
from ..support.specs import DOCKER, on_containers
from ..support.waiting import exists, until

# Elsewhere no program is run in the sandbox to reach the door.
on_docker = pytest.mark.parametrize(
    "spec", [pytest.param(DOCKER, id="docker", marks=pytest.mark.docker)]
)

DIAL = """
import socket
for address in {addresses}:
    print(socket.socket(socket.AF_UNIX).connect_ex(address) == 0)
"""
BIND = """
import os, socket
port = int(os.environ["http_proxy"].rstrip("/").rpartition(":")[2])
ours = socket.socket()
for option in (socket.SO_REUSEADDR, socket.SO_REUSEPORT):
    ours.setsockopt(socket.SOL_SOCKET, option, 1)
ours.bind(("127.0.0.1", port))
ours.listen()
"""


@on_reconnecting_backends
async def test_a_user_has_no_way_to_the_door_and_no_key(spec, lingering):
    async with ar.create(lingering) as owner, await ar.connect(spec, owner.name) as visitor:
        dial = DIAL.format(addresses=[door_address(uid, owner.name) for uid in (0, 1)])
        assert (await owner.run(["python3", "-c", dial], user="nobody")).stdout == "False\n" * 2
        for rt in (owner, visitor):  # 3 is the listing's own.
            assert (await rt.run(["ls", "/proc/self/fd"])).stdout.split() == ["0", "1", "2", "3"]
        seen = await owner.shell("cat /proc/*/cmdline /proc/*/environ; env", user="nobody")
        assert "PATH=" in seen.stdout
        (found,) = await listed(lingering)
        for secret in (owner._secret.door_key, owner._secret.label):
            assert secret not in seen.stdout + repr(found) + json.dumps(found.labels)


@on_reconnecting_backends
async def test_a_wrong_key_is_refused(spec, lingering, monkeypatch):
    name = await left_running(lingering)
    with monkeypatch.context() as patch:
        patch.setattr(Secret, "door_key", "0" * 64)
        with pytest.raises(ar.SandboxUnreachable):
            await ar.connect(spec, name)
    async with await ar.connect(spec, name) as rt:
        assert rt.is_owner


@on_reconnecting_backends
async def test_a_record_that_was_changed_is_refused(spec, lingering, monkeypatch):
    def seal_and_change(self, record, seal=Secret.seal):
        text = seal(self, record)
        return text[:100] + ("B" if text[100] == "A" else "A") + text[101:]

    monkeypatch.setattr(Secret, "seal", seal_and_change)
    name = await left_running(lingering)
    with pytest.raises(ar.SandboxGone, match="no harness has sealed"):
        await ar.connect(spec, name)
    assert [found.is_running for found in await listed(lingering)] == [True]


def test_a_record_shows_nothing_and_opens_with_its_own_secret_alone():
    ours, record = Secret.new(), {"env": "a secret"}
    text = ours.seal(record)
    assert ours.unseal(text) == record
    assert text != ours.seal(record)
    for other in (Secret.new(), Secret(ours.door_key)):
        with pytest.raises(ValueError, match="seal is broken"):
            other.unseal(text)


@on_containers()
async def test_the_proxys_port_cannot_be_taken_while_there_is_no_owner(spec, lingering):
    async with (
        ar.create(lingering, network=ar.Network(allow=["good.test"])) as owner,
        await ar.connect(spec, owner.name) as visitor,
    ):
        await owner.detach()
        result = await visitor.run(["python3", "-c", BIND], user="nobody")
        assert "Address already in use" in result.stderr


@on_docker
async def test_a_python_that_a_user_has_planted_is_not_run(spec, lingering, derive):
    image = derive("ENV PATH=/tmp/bin:/usr/bin:/bin")
    async with ar.create(lingering, image=image) as owner:
        planted = "#!/bin/sh\n: > /tmp/ran\n"
        await owner.write_text("/tmp/bin/python3", planted, user="nobody", mode=0o755)
        async with await ar.connect(spec, owner.name) as visitor:
            assert not await exists(visitor, "/tmp/ran")
            await visitor.run(["python3"], user="nobody")
            assert await exists(visitor, "/tmp/ran")


@on_docker
async def test_a_python_that_users_can_change_is_not_used(spec, plain, lingering, derive, engine):
    image = derive("ENV LD_LIBRARY_PATH=/tmp")
    async with ar.create(plain, image=image) as rt:
        with pytest.raises(ar.Unsupported, match="users other than root can change /tmp"):
            await rt.set_lifetime(60)
        with pytest.raises(ar.SandboxError):
            await ar.connect(spec, rt.name)
        assert await rt.alive()
    async with ar.create(lingering, image=image) as rt, await ar.connect(spec, rt.name) as visitor:
        assert engine.api.inspect_container(rt.id)["Path"].startswith("/.anyruntime/")
        assert await visitor.alive()


@on_docker
@pytest.mark.parametrize("part", ["/usr/lib/python3.*", "/etc/ld.so.cache"])
async def test_the_door_closes_once_users_can_change_its_python(spec, lingering, part):
    async with ar.create(lingering) as rt:
        assert await exists(rt, DOOR_PYTHON)
        await rt.shell(f"chown nobody {part}", check=True)

        async def is_closed():
            return not await exists(rt, DOOR_PYTHON)

        await until(is_closed)
        with pytest.raises(ar.SandboxUnreachable, match="no user but root"):
            await ar.connect(spec, rt.name)
        assert await rt.alive()
        with pytest.raises(ar.Unsupported, match="Nobody could connect"):
            await rt.detach()
        assert await rt.alive()
