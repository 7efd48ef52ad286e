"""Who commands and file operations act as."""

import pytest

import anyruntime as ar
from anyruntime.testing import _check as checks

from ..support.specs import DOCKER
from ..support.waiting import until

pytestmark = pytest.mark.docker

ACCOUNTS = {
    "/etc/passwd": "root:x:0:0::/root:/bin/sh\nagent:x:1000:1000::/home/agent:/bin/sh\n",
    "/etc/group": "root:x:0:\nagent:x:1000:\ntools:x:2000:other,agent\n",
}
WHO = ["sh", "-c", "echo $(id -u) $(id -G) $HOME"]


@pytest.mark.parametrize(
    "user",
    [
        *("agent", "1000", "agent:tools", "1000:2000"),
        *(pytest.param(user, marks=pytest.mark.slow) for user in ("4242", "4242:7")),
    ],
)
async def test_the_images_user_is_who_docker_would_make_it(derive, engine, user):
    image = derive(f"USER {user}", files=ACCOUNTS)
    expected = engine.containers.run(image, WHO, remove=True, network_mode="none")
    async with ar.create(DOCKER, image=image) as rt:
        assert (await rt.run(WHO)).stdout_bytes == expected


async def test_a_named_user_has_its_groups_and_home(derive):
    async with ar.create(DOCKER, image=derive("ENV HOME=/of-root", files=ACCOUNTS)) as rt:
        assert (await rt.run(WHO, user="agent")).stdout == "1000 1000 2000 /home/agent\n"
        assert (await rt.run(WHO, user=4242)).stdout == "4242 4242 /\n"
        assert (await rt.run(WHO)).stdout == "0 0 /of-root\n"
        with pytest.raises(ar.UnknownUser):
            await rt.run(WHO, user="agent:no-such-group")


async def test_a_user_added_after_start_is_found(rt):
    with pytest.raises(ar.UnknownUser):
        await rt.run(WHO, user="late")
    await rt.run(["useradd", "-m", "-u", "1234", "late"], check=True)
    assert (await rt.run(WHO, user="late")).stdout == "1234 1234 /home/late\n"


async def test_the_acting_user_owns_what_it_writes(tmp_path):
    (tmp_path / "f").write_text("")
    async with ar.create(DOCKER, user="nobody") as rt:
        await rt.write_text("new/f", "written")
        await rt.upload(tmp_path, "tree")
        assert (await rt.shell("echo more >> new/f && echo more >> tree/f")).ok
        assert set((await rt.shell("find . -printf '%u '")).stdout.split()) == {"nobody"}


async def test_a_users_link_does_not_lend_it_roots_rights(rt, tmp_path):
    await rt.run(["ln", "-s", "/etc/shadow", "/tmp/link"], user="nobody", check=True)
    nobody = rt.bind(user="nobody")
    for attempt in (
        nobody.read_bytes("/tmp/link"),
        nobody.write_bytes("/tmp/link", b""),
        nobody.download("/tmp/link", tmp_path / "copy"),
        nobody.run(["true"], cwd="/root"),
    ):
        with pytest.raises(PermissionError):
            await attempt


async def test_a_user_keeps_no_way_back_to_root(rt):
    status = (await rt.run(["cat", "/proc/self/status"], user="nobody")).stdout
    fields = {name: value.split() for name, value in (s.split(":", 1) for s in status.splitlines())}
    assert fields["Uid"] == fields["Gid"] == ["65534"] * 4
    assert fields["CapPrm"] == fields["CapEff"] == ["0" * 16]


async def test_an_unknown_default_user_fails_the_start(derive):
    for options in ({"user": "ghost"}, {"image": derive("USER ghost")}):
        with pytest.raises(ar.UnknownUser, match="'ghost'"):
            await ar.create(DOCKER, **options).start()


@pytest.mark.parametrize(("user", "name"), [(None, "root"), ("nobody", "nobody")])
async def test_the_current_user_works_with_every_capability_dropped(user, name):
    async with ar.create(DOCKER, cap_drop="ALL", user=user, workdir="/tmp") as rt:
        assert "user_switching" not in rt.capabilities
        assert (await rt.run(["id", "-un"], user=name)).stdout == f"{name}\n"
        await rt.write_text("f", "text", user=name)
        with pytest.raises(ar.Unsupported, match="user_switching"):
            await rt.run(["id"], user="daemon")


def test_require_sees_what_an_instance_has_narrowed():
    with pytest.raises(ar.Unsupported, match="user_switching"):
        ar.create(DOCKER, cap_drop=["setuid"], require={"user_switching"})


async def test_without_switching_the_current_user_goes_by_any_of_its_names(derive):
    image = derive("USER 1000:1000", files=ACCOUNTS)
    async with ar.create(DOCKER, image=image, cap_drop="ALL", workdir="/tmp") as rt:
        for user in ("agent", 1000, "1000:1000"):
            assert (await rt.run(["id", "-u"], user=user)).stdout == "1000\n"
        with pytest.raises(ar.Unsupported, match="cap_drop"):
            await rt.run(["id"], user="root")
    with pytest.raises(ar.UnknownUser, match="ghost"):
        await ar.create(DOCKER, cap_drop="ALL", user="ghost").start()


async def test_killing_one_command_spares_another_that_uses_su(rt):
    script = "until [ -e go ]; do sleep 0.02; done; su nobody -s /bin/sh -c ': > /tmp/su; cat'"
    async with await rt.spawn(["sh", "-c", script]) as other:
        async with await rt.spawn(["cat"]):
            await rt.write_text("go", "")
            await until(lambda: checks.exists(rt, "/tmp/su"))
        await other.close_stdin()
        assert await other.wait() == 0


async def test_a_write_whose_mode_is_refused_loses_nothing(rt, tmp_path):
    await rt.write_text("/app/shared", "old", mode=0o666)
    (source := tmp_path / "f").write_text("new")
    source.chmod(0o644)
    nobody = rt.bind(user="nobody")
    for attempt in (
        nobody.write_text("shared", "new", mode=0o644),
        nobody.upload(source, "shared"),
    ):
        with pytest.raises(PermissionError):
            await attempt
    assert await rt.read_text("shared") == "old"
    source.chmod(0o666)
    await nobody.upload(source, "shared")
    assert await rt.read_text("shared") == "new"


async def test_an_upload_follows_the_systems_links_and_not_a_users(rt, tmp_path):
    for folder in ("system", "planted"):
        (tmp_path / folder).mkdir()
        (tmp_path / folder / "uploaded").write_text("")
    await rt.run(["ln", "-s", "/usr/bin", "/tmp/system"], check=True)
    await rt.run(["ln", "-s", "/etc", "/tmp/planted"], user="nobody", check=True)
    await rt.upload(tmp_path, "/tmp")
    found = await rt.shell("ls /usr/bin/uploaded /etc/uploaded /tmp/planted/uploaded")
    assert found.stdout.split() == ["/tmp/planted/uploaded", "/usr/bin/uploaded"]
