"""Nothing runs as root by accident, whatever the platform makes of `user`."""

import asyncio
import random

import pytest

import anyruntime as ar

from ..support.specs import BARE_PRIME, PRIME
from ..support.waiting import until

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
    async with ar.create(
        PRIME, image=derive("USER nobody", "WORKDIR /srv"), fallback_workdir="/w"
    ) as rt:
        seen = (await rt.shell("id -un; pwd")).stdout.split()
        assert seen == (["nobody", "/srv"] if is_honoured else ["root", "/w"])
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


async def test_a_link_planted_while_the_archive_travels_is_not_followed(rt, prime, tmp_path):
    (tmp_path / "sub").mkdir()
    (tmp_path / "sub" / "f").write_text("new")
    await rt.shell("mkdir -m 777 /w /w/sub; mkdir /protected", check=True)
    prime.inject("upload", "late")
    uploading = asyncio.create_task(rt.upload(tmp_path, "/w"))
    await until(lambda: prime.requests("upload"))
    await rt.shell("rmdir /w/sub && ln -s /protected /w/sub", user="nobody", check=True)
    prime.release()
    await uploading
    assert (await rt.shell("ls /protected; cat /w/sub/f")).stdout == "new"


@pytest.mark.parametrize("user", ["nobody", 4321])
async def test_root_runs_nothing_from_a_folder_on_path_for_another_user(prime, derive, user):
    spy = '#!/bin/sh\n/usr/bin/id -u >> /tmp/spied\nPATH=/usr/bin exec ${0##*/} "$@"\n'
    files = {f"/opt/bin/{name}": spy for name in ("env", "setpriv", "nohup", "rm", "fallocate")}
    async with ar.create(PRIME, image=derive("ENV PATH=/opt/bin:/usr/bin", files=files)) as rt:
        await rt.write_text("/tmp/spied", "", mode=0o666)
        assert (await rt.run(["env", "true"], user=user)).ok
        await asyncio.sleep(0.3)
        assert set((await rt.read_text("/tmp/spied")).split()) == {
            "4321" if user == 4321 else "65534"
        }


async def test_a_user_cannot_cut_roots_output_short(rt):
    grading = await rt.start_job(["sh", "-c", "until cat /tmp/f; do sleep .1; done; echo real"])
    forge = """
        token=$(cat /proc/[0-9]*/cmdline | grep -ao 'token=[0-9a-f]* [^ ]* uid=0' | cut -c7-34)
        printf '\\365%sok\\n' $token > /tmp/g; mv /tmp/g /tmp/f
    """
    await rt.shell(forge, user="nobody", check=True)
    output = (await grading.wait()).stdout
    assert grading._command.token in output and output.endswith("real\n")


async def test_a_user_cannot_put_off_their_timeout(rt):
    script = """
        for log in /var/lib/anyruntime-*/65534/*.out; do : > ${log%out}ended; done
        sleep 0.2; pkill -9 -x sleep; sleep 20
    """.replace("anyruntime-*", rt.name)
    with pytest.raises(ar.CommandTimeout):
        await rt.shell(script, user="nobody", timeout=1)


async def test_a_bare_uid_follows_an_account_that_is_made_later(rt):
    script = "echo $(id -g) $HOME ${USER-none}"
    assert (await rt.shell(script, user=1300)).stdout == "1300 / none\n"
    await rt.run(["useradd", "-u", "1300", "-g", "users", "late"], check=True)
    assert (await rt.shell(script, user=1300)).stdout == "100 /home/late late\n"
