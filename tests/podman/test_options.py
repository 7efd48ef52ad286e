"""The options that shape a container, and builds, give on Podman what they give on Docker."""

import json

import pytest

import anyruntime as ar
from anyruntime._install.guest_python import helper_sandbox

from ..docker.test_task_options import (
    SHAPED,
    check_a_misspelt_setting_is_refused,
    check_shaped,
    words,
)
from ..support.specs import BUSYBOX, DEBIAN
from ..support.waiting import exists, until
from .test_sandboxes import BARE, PODMAN, ask, leaves_nothing_in_podman  # noqa: F401

pytestmark = pytest.mark.podman


@pytest.mark.parametrize("network", ["open", "none"])
async def test_they_shape_a_sandbox(network):
    async with ar.create(PODMAN, network=network, **SHAPED) as rt:
        await check_shaped(rt)
        assert await words(rt, "ls -A /var") == [
            "tmp"
        ]  # Podman adds that, and no file of the image.
        for folder in ("/tmp", "/run"):
            with pytest.raises(OSError, match="Read-only"):
                await rt.write_text(f"{folder}/new", "")
        with pytest.raises(ar.Unsupported, match="changed /app, which is a tmpfs"):
            await rt.snapshot()
        await rt.set_network("none" if network == "open" else "open")
        assert await words(rt, "getent hosts shop.invalid") == ["127.0.0.1", "shop.invalid"]


async def test_a_read_only_sandbox_has_its_workdir_and_its_snapshot_does_not():
    async with ar.create(BARE, read_only=True, workdir="/new/folder") as rt:
        assert (await rt.shell("pwd; touch f")).stdout == "/new/folder\n"
        snapshot = await rt.snapshot(keep=False)
    async with ar.create(BARE, snapshot=snapshot.id) as copy:
        assert copy.workdir == "/app"
    await snapshot.delete()


async def test_a_limit_that_cannot_be_had_is_refused():
    with pytest.raises(ar.Unsupported, match="ulimits"):
        await ar.create(PODMAN, ulimits={"nofile": 2**40}).start()


async def test_the_hosts_gateway_can_be_named():
    async with ar.create(PODMAN, extra_hosts="host.invalid:host-gateway") as rt:
        networks = ask("inspect_container", rt.id)["NetworkSettings"]["Networks"]
        assert (await words(rt, "getent hosts host.invalid"))[0] == networks[rt.name]["Gateway"]


async def test_an_overlay_adds_to_the_request_and_not_to_a_snapshot(tmp_path):
    bind = {"Type": "bind", "Source": str(tmp_path), "Target": "/extra"}
    overlay = {
        "Hostname": "renamed",
        "Env": ["WORD=s3cret"],
        "Labels": {"team": "s3cret"},
        "HostConfig": {"Mounts": [bind], "Sysctls": {"net.ipv4.ip_default_ttl": "42"}},
    }
    async with ar.create(BARE, container_overlay=overlay) as rt:
        await rt.write_text("/extra/f", "bound")
        seen = await rt.shell("hostname; echo $WORD; cat /proc/sys/net/ipv4/ip_default_ttl")
        assert ask("inspect_container", rt.id)["Config"]["Labels"]["team"] == "s3cret"
        snapshot = await rt.snapshot(keep=False)
    kept = json.dumps(ask("inspect_image", snapshot.id))
    await snapshot.delete()
    assert seen.stdout.split() == ["renamed", "s3cret", "42"]
    assert ((tmp_path / "f").read_text(), "s3cret" in kept) == ("bound", False)


async def test_a_setting_that_podman_would_ignore_is_refused():
    await check_a_misspelt_setting_is_refused(PODMAN)


async def test_a_platform_holds_for_an_image_and_its_snapshot():
    async with ar.create(BARE, platform=ask("version")["Arch"]) as rt:
        snapshot = await rt.snapshot(keep=False)
    async with ar.create(rt.config, snapshot=snapshot.id) as copy:
        assert (await copy.shell("true")).ok
    await snapshot.delete()
    with pytest.raises(ar.StartFailed, match=f"podman pull --platform linux/s390x {BUSYBOX}"):
        await ar.create(BARE, platform="linux/s390x").start()


async def test_a_snapshot_of_an_image_with_no_command_does_not_keep_the_guests():
    async with ar.create(BARE, image=DEBIAN) as rt:
        snapshot = await rt.snapshot(keep=False)
    async with ar.create(BARE, snapshot=snapshot.id, command=["touch", "/ran"]) as copy:
        await until(lambda: exists(copy, "/ran"))
    await snapshot.delete()


def test_a_helper_runs_on_the_same_podman():
    rt = ar.create("podman", podman_host="unix:///other.sock", pull="never")
    helper = helper_sandbox(rt, "other").config
    assert (helper.type, helper.podman_host, helper.pull) == (
        "podman",
        "unix:///other.sock",
        "never",
    )


DOCKERFILE = f"""\
FROM {DEBIAN} AS base
ARG TARGETARCH
RUN <<END
echo heredoc > /seen
FROM=users
echo $TARGETARCH >> /seen
END
RUN cat >> /seen <<END
FROM users
END
RUN <<END
#!/usr/bin/python3
print("script", file=open("/seen", "a"))
END
COPY <<END /inline
copied
END
RUN --mount=type=bind,source=file,target=/bound --mount=type=cache,target=/cache \\
    cat /bound /inline >> /seen
COPY --chmod=751 file /file
RUN stat -c %a /file >> /seen

FROM missing.invalid/unused AS unused

FROM base
RUN echo last >> /seen
"""


async def test_a_build_skips_no_step_and_stops_at_its_target(tmp_path):
    (tmp_path / "Dockerfile").write_text(DOCKERFILE)
    (tmp_path / "file").write_text("bound\n")
    steps = ["heredoc", ask("version")["Arch"], "FROM users", "script", "bound", "copied", "751"]
    for target, expected in (("base", steps), (None, [*steps, "last"])):
        async with ar.create(BARE, image=None, dockerfile=tmp_path, build_target=target) as rt:
            assert (await rt.read_text("/seen")).splitlines() == expected
    with pytest.raises(ar.StartFailed, match="nowhere"):
        await ar.create(BARE, image=None, dockerfile=tmp_path, build_target="nowhere").start()


async def test_a_heredoc_that_fails_fails_the_build_with_its_output(tmp_path):
    (tmp_path / "Dockerfile").write_text(f"FROM {DEBIAN}\nRUN <<END\necho $((6*7))x\nexit 3\nEND\n")
    with pytest.raises(ar.StartFailed, match="42x"):
        await ar.create(BARE, image=None, dockerfile=tmp_path).start()
