"""Nothing runs as root by accident, whatever the platform makes of `user`."""

import random

import pytest

import anyruntime as ar

from ..support.specs import BARE_PRIME, PRIME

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


async def test_an_ignored_user_with_no_other_way_is_refused_and_checked_once(prime):
    prime.configure(honours_user=False)
    async with ar.create(BARE_PRIME) as rt:
        with pytest.raises(ar.Unsupported, match="nothing was done"):
            await rt.shell(": > ran", user="nobody")
        assert prime.requests("launch") == []
    with pytest.raises(ar.Unsupported):
        await ar.create(BARE_PRIME, user="nobody").start()


async def test_a_user_is_verified_once(rt, prime):
    await rt.write_text("/tmp/f", "", user="nobody")
    before = len(prime.requests())
    await rt.read_text("/tmp/f", user="nobody")
    assert [request["user"] for request in prime.requests()[before:]] == ["nobody"]


async def test_an_account_whose_uid_has_changed_runs_nothing(rt):
    await rt.run(["useradd", "-u", "1200", "agent"], check=True)
    assert (await rt.run(["true"], user="agent")).ok
    await rt.shell("sed -i s/:1200:1200:/:0:0:/ /etc/passwd", check=True)
    for attempt in (rt.shell(": > ran", user="agent"), rt.write_text("ran", "", user="agent")):
        with pytest.raises(ar.SandboxError):
            await attempt
    assert (await rt.run(["ls"])).stdout == ""


@pytest.mark.parametrize("is_honoured", [True, False])
async def test_the_images_user_and_workdir_are_the_platforms_to_apply(prime, derive, is_honoured):
    prime.configure(honours_image_user=is_honoured, honours_image_workdir=is_honoured)
    async with ar.create(PRIME, image=derive("USER nobody", "WORKDIR /srv")) as rt:
        seen = (await rt.shell("id -un; pwd")).stdout.split()
        assert seen == (["nobody", "/srv"] if is_honoured else ["root", "/app"])
        await rt.write_bytes("/root/big", bytes(200_000), user="root")
        assert (await rt.run(["wc", "-c", "/root/big"], user="root")).stdout.startswith("200000")


async def test_a_user_cannot_read_roots_secrets_through_the_helper(rt):
    await rt.write_text("/root/answer", "s3cret", mode=0o600)
    async with await rt.spawn(["cat"], env={"TOKEN": "s3cret"}):
        script = """
            grep -rs -D skip s3cre[t] /var/lib/anyruntime-* /tmp /proc/[0-9]*/environ
            for log in /var/lib/anyruntime-*/65534/*.out; do ln -sf /root/answer $log; done
        """
        with pytest.raises(ar.SandboxError) as caught:
            await rt.shell(script, user="nobody", timeout=3)
    assert "s3cret" not in f"{caught.value} {getattr(caught.value, 'result', '')}"


async def test_an_upload_follows_no_link_that_another_user_planted(rt, tmp_path):
    (tmp_path / "sub").mkdir()
    (tmp_path / "sub" / "f").write_text("new")
    await rt.shell("mkdir -m 777 /tmp/t; mkdir /real; ln -s /real sub", check=True)
    await rt.shell("ln -s /etc /tmp/t/sub", user="nobody", check=True)
    for target in ("/tmp/t", "/app"):
        await rt.upload(tmp_path, target)
    result = await rt.shell("cat /tmp/t/sub/f /real/f; stat -c %a /tmp/t; cat /etc/f")
    assert result.stdout == "newnew777\n"
