"""Nothing runs as root by accident, whatever the platform makes of `user`."""

import random

import pytest

import anyruntime as ar

from ..support.specs import PRIME

WHO = "echo $(id -u):$(id -G)"


@pytest.mark.parametrize("is_honoured", [True, False])
async def test_every_way_to_name_a_user(prime, is_honoured):
    prime.configure(honours_user=is_honoured)
    async with ar.create(PRIME, user="nobody", workdir="/work") as rt:
        with pytest.raises(ar.UnknownUser):
            await rt.run(["true"], user="late")
        await rt.run(["useradd", "-u", "1200", "-G", "staff", "late"], user="root", check=True)
        expected = {
            None: "65534:65534",
            "root": "0:0",
            "late": "1200:1200 50",
            1200: "1200:1200 50",
            "late:users": "1200:100",
            4321: "4321:4321",
        }
        for user, ids in expected.items():
            assert (await rt.shell(WHO, user=user, env={"A": "b"})).stdout == f"{ids}\n"
        data = random.Random(0).randbytes(3_000_000)
        await rt.write_bytes("big", data)
        assert (await rt.run(["cat", "big", "-"], input=data)).stdout_bytes == data * 2
        assert (await rt.shell("stat -c %U . big")).stdout == "nobody\nnobody\n"


@pytest.mark.parametrize("is_honoured", [True, False])
async def test_the_images_user_and_workdir_are_the_platforms_to_apply(prime, derive, is_honoured):
    prime.configure(honours_image_user=is_honoured, honours_image_workdir=is_honoured)
    prime.inject("start", 502, match="anyruntime-root-guest")  # It must not cost the way to root.
    async with ar.create(
        PRIME, image=derive("USER nobody", "WORKDIR /srv"), fallback_workdir="/w"
    ) as rt:
        seen = (await rt.shell("id -un; pwd")).stdout.split()
        assert seen == (["nobody", "/srv"] if is_honoured else ["root", "/w"])
        await rt.write_bytes("/root/big", bytes(200_000), user="root")
        assert (await rt.run(["wc", "-c", "/root/big"], user="root")).stdout.startswith("200000")


async def test_a_copy_has_the_images_workdir_whatever_became_of_it(prime, derive):
    async with ar.create(PRIME, image=derive("WORKDIR /srv/w", files={"/srv/w/f": ""})) as rt:
        await rt.shell("mv /srv/w /srv/v && ln -s v /srv/w", check=True)
        (copy,) = await rt.fork(1)
        async with copy:
            assert copy.workdir == rt.workdir == "/srv/w"


async def test_a_copy_that_cannot_reach_root_does_not_start_without(prime, derive):
    async with ar.create(PRIME, image=derive("USER nobody"), workdir="/tmp") as rt:
        prime.inject("start", 502, skip=1, times=3, match="anyruntime-root-guest")
        with pytest.raises(ar.StartFailed):
            await rt.fork(1)
        prime.inject("start", 502, skip=2, times=3, match="anyruntime-root-guest")
        (copy,) = await rt.fork(1)  # It has asked twice, and needs no more.
        async with copy:
            assert "user_switching" in copy.capabilities


async def test_an_upload_follows_no_link_that_another_user_planted(rt, tmp_path):
    (tmp_path / "sub").mkdir()
    (tmp_path / "sub" / "f").write_text("new")
    await rt.shell("mkdir -m 777 /tmp/t; mkdir /real; ln -s /real sub", check=True)
    await rt.shell("ln -s /etc /tmp/t/sub", user="nobody", check=True)
    for target in ("/tmp/t", "/app"):
        await rt.upload(tmp_path, target)
    result = await rt.shell("cat /tmp/t/sub/f /real/f; stat -c %a /tmp/t; cat /etc/f")
    assert result.stdout == "newnew777\n"


async def test_a_bare_uid_follows_an_account_that_is_made_later(rt):
    script = "echo $(id -g) $HOME ${USER-none}"
    assert (await rt.shell(script, user=1300)).stdout == "1300 / none\n"
    await rt.run(["useradd", "-u", "1300", "-g", "users", "late"], check=True)
    assert (await rt.shell(script, user=1300)).stdout == "100 /home/late late\n"


async def test_with_no_way_to_root_other_users_are_refused(prime, derive):
    prime.configure(honours_user=False)
    spec = ar.create(PRIME, image=derive("USER nobody"), workdir="/tmp").config
    async with ar.create(spec, user="nobody") as rt:
        assert "user_switching" not in rt.capabilities
        with pytest.raises(ar.Unsupported, match="USER is root"):
            await rt.shell(": > ran", user="root")
        prime.cut_streams(rt.id)
        assert (await rt.shell("id -un; ls")).stdout == "nobody\n"
    with pytest.raises(ar.Unsupported, match="USER is root"):
        await ar.create(spec, user="root").start()


async def test_root_runs_nothing_that_another_user_has_planted(prime, derive, monkeypatch):
    monkeypatch.setattr("anyruntime._kit.hosted._QUIET", 0.2)
    image = derive("ENV PATH=/opt/bin:/usr/bin", "ENV BASH_ENV=/opt/bin/start")
    plant = """
        for name in start python3 sh nohup mkdir rm sleep; do
            printf '#!/bin/sh\\n/usr/bin/id -u >> /tmp/spied\\n' > /opt/bin/$name
            /bin/chmod +x /opt/bin/$name
        done
        /opt/bin/sh; echo 'raise SystemExit' > /usr/lib/python3.11/encodings/utf_8.py
    """
    async with ar.create(PRIME, image=image) as rt:
        await rt.shell("mkdir -m 777 /opt/bin; chown -R nobody /usr/lib/python3.11", check=True)
        await rt.shell(plant, user="nobody", check=True)
        for _ in range(2):
            assert (await rt.run(["/bin/sleep", "1"])).ok
        await (await ar.connect(PRIME, rt.name)).stop()
        assert len(prime.requests("launch")) >= 2
        assert await rt.read_text("/tmp/spied") == "65534\n"
        (copy,) = await rt.fork(1)
        async with copy:  # /tmp is new in it.
            seen = await copy.run(["/bin/sh", "-c", 'echo "$PATH $BASH_ENV" /tmp/spie*'])
            assert seen.stdout == "/opt/bin:/usr/bin /opt/bin/start /tmp/spie*\n"
        listing = ["/bin/ls", "/var/lib/.anyruntime", "/dev/.anyruntime-door"]
        assert (await rt.run(listing, user="nobody")).stderr.count("Permission denied") == 2
