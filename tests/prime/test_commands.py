"""What is particular to a guest in one of Prime's VMs."""

import asyncio
import time

import pytest

import anyruntime as ar

from ..support.killing_python import check_only_own_pythons_die
from ..support.reconnecting import until_ended
from ..support.specs import PRIME, source_of
from ..support.waiting import allowing_for_load, until


def streams(prime):
    return prime.sandboxes()[0]["streams"]


@pytest.fixture
async def restless(prime, monkeypatch):
    """A sandbox that closes its stream after a moment's quiet."""
    monkeypatch.setattr("anyruntime._kit.hosted._QUIET", 0.2)
    async with ar.create(PRIME) as rt:
        yield rt


async def test_env_values_are_on_no_command_line(restless, prime):
    script = "sleep 1; cat /proc/[0-9]*/cmdline"
    seen = (await restless.shell(script, env={"TOKEN": "s3cret"})).stdout
    assert "cmdline" in seen and prime.requests("launch")
    seen += str([request.get("command") for request in prime.requests()])
    assert "s3cret" not in seen and restless._secret.door_key not in seen


async def test_commands_get_the_images_variables_and_none_of_ours(prime, derive):
    own = {"LC_ALL": "xx_XX", "BASH_ENV": "/noise", "PATH": "/usr/bin", "LD_LIBRARY_PATH": "/x"}
    lines = (f"ENV {name}={value}" for name, value in own.items())
    async with ar.create(PRIME, image=derive(*lines, files={"/noise": "echo hello"})) as rt:
        seen = dict(line.split("=", 1) for line in (await rt.run(["env"])).stdout.splitlines())
        assert seen == {**own, "HOME": "/root", "USER": "root", "LOGNAME": "root"}


async def test_a_quiet_command_holds_no_stream_and_loses_nothing(restless, prime):
    script = "echo one; until [ -e go ]; do sleep 0.05; done; echo two; sleep 1; echo three; exit 3"
    running = asyncio.create_task(restless.shell(script))
    await until(lambda: prime.requests("job_batch") and not streams(prime))
    assert not running.done()
    await restless.write_text("go", "")
    result = await running
    assert (result.stdout, result.exit_code) == ("one\ntwo\nthree\n", 3)
    assert len(prime.requests("launch")) >= 2
    assert len((await restless.shell("ls -d /tmp/job_*.launch")).stdout.split()) == 1


async def test_an_idle_sandbox_holds_no_stream_and_is_not_polled(restless, prime):
    await until(lambda: not streams(prime))
    assert (await restless.shell("echo woken")).stdout == "woken\n"
    assert prime.requests("launch") == prime.requests("job_batch") == []


async def test_a_port_to_the_host_keeps_its_stream(restless, prime):
    async with await restless.reach_host(80):
        opened = len(prime.requests("start"))
        await asyncio.sleep(1)
        assert (streams(prime), len(prime.requests("start"))) == (1, opened)
    await until(lambda: not streams(prime))


async def test_the_duration_leaves_out_the_wait_for_a_poll(restless, prime):
    prime.inject("job_batch", "stall_after")
    running = asyncio.create_task(restless.run(["sleep", "1"]))
    await until(lambda: prime.requests("job_batch"))
    await asyncio.sleep(stall := allowing_for_load(3))
    prime.release()
    assert 1 <= (await running).duration < stall


async def test_a_timeout_does_not_wait_for_a_poll(restless, prime):
    prime.inject("job_batch", "stall", times=None)
    with pytest.raises(ar.CommandTimeout):
        await restless.run(["sleep", "600"], timeout=1.5)
    assert prime.requests("job_batch")


@pytest.mark.parametrize(
    "meddling",
    [
        "pkill cat; pkill bash; pkill -f 'pytho[n]'; rm -rf /tmp/* /var/tmp/*",
        'for job in /tmp/job_*.launch; do echo 0 > "${job%launch}exit"; done',
        "cat /dev/zero > /tmp/big 2>&-",  # A small tmpfs, where no job can then be launched.
        "rm -r /usr/bin/python3* /usr/lib/python3*",
    ],
    ids=["clean-ups", "forged-exit", "full-tmp", "no-python"],
)
async def test_meddling_loses_no_result(restless, meddling):
    await restless.write_text("script", f"sleep 0.6; {meddling}; sleep 1; echo done; exit 3")
    result = await restless.run(["sh", "script"])
    assert (result.stdout, result.exit_code) == ("done\n", 3)


@pytest.mark.parametrize("meddling", ["pkill -x sh", "cat /dev/zero > /tmp/big 2>&-"])
async def test_a_job_that_is_lost_unnoticed_hides_no_result(restless, prime, monkeypatch, meddling):
    monkeypatch.setattr("anyruntime._kit.hosted._LONGEST_BETWEEN_BEATS", 0.5)
    prime.configure(batch_notices_lost_jobs=False)
    wait = "until [ -e /tmp/job_*.stderr.log ]; do sleep 0.05; done"
    result = await restless.shell(f"{wait}; {meddling}; sleep 0.5; exit 3", shell="bash")
    assert result.exit_code == 3


async def test_killing_python_by_name_spares_the_guest(rt):
    await check_only_own_pythons_die(rt)


@pytest.mark.parametrize("wait", [0, 1], ids=["attached", "parked"])
async def test_a_command_that_kills_the_guest_gives_no_exit_code(restless, prime, wait):
    with pytest.raises(ar.SandboxGone, match="its guest was killed"):
        await restless.shell(f"sleep {wait}; kill -9 -1")
    await until(lambda: not prime.sandboxes())


async def test_alive_asks_the_guest_and_opens_no_stream(restless, prime):
    await restless.shell("(until [ -e /go ]; do sleep 0.05; done; kill -9 -1) >/dev/null 2>&1 &")
    await until(lambda: not streams(prime))
    assert await restless.alive() and restless._link._is_parked
    prime.inject("start", 502)
    assert await restless.alive() and prime.requests("start")[-2]["fault"]
    await restless._driver.sandbox.client.execute_command(restless.id, ": > /go")
    assert await until_ended(restless) == "lost"


async def test_a_vm_that_never_answers_is_not_alive_and_is_not_ended(prime):
    async with ar.create(PRIME, response_timeout=allowing_for_load(2)) as rt:
        await until(lambda: rt._link._is_parked)
        prime.inject("start", 502, times=None, match="- beat")
        assert not await rt.alive()
        assert (await rt.run(["true"])).ok


async def test_a_blocked_loop_does_not_make_a_vm_seem_dead(prime, monkeypatch):
    seconds = allowing_for_load(2)
    async with ar.create(PRIME, response_timeout=seconds) as rt:
        await until(lambda: rt._link._is_parked)
        run_python = rt._driver.run_python

        async def with_a_stall(args):
            asyncio.get_running_loop().call_soon(time.sleep, seconds * 1.2)
            code = await run_python(args)
            await asyncio.sleep(0.6)  # A real service is slower than the stand-in.
            return code

        monkeypatch.setattr(rt._driver, "run_python", with_a_stall)
        assert await rt.alive()


async def test_a_parked_sandbox_idles_out_by_itself_and_says_so(prime, monkeypatch):
    monkeypatch.setattr("anyruntime._kit.hosted._QUIET", 0.2)
    async with ar.create(PRIME, idle_timeout=1.5) as rt:
        await until(lambda: not prime.sandboxes())
        assert prime.requests("launch")
        with pytest.raises(ar.SandboxGone) as caught:
            await rt.run(["true"])
        assert caught.value.reason == "idle"


@pytest.mark.slow
async def test_unread_output_is_paused_and_bulk_is_streamed(prime, harness, tmp_path):
    with (tmp_path / "big").open("wb") as file:
        file.truncate(250 * 1024**2)
    program = harness(f"""
        def peak_mib():
            with open("/proc/self/status") as status:
                return int(status.read().split("VmHWM:")[1].split()[0]) / 1024
        async def main():
            async with ar.create({source_of(PRIME)}) as rt:
                before = peak_mib()
                async with await rt.spawn(["cat", "/dev/zero"]) as flood:
                    await asyncio.sleep(3)
                    assert flood.returncode is None and await anext(flood.stdout)
                await rt.upload("{tmp_path}/big", "big")
                await rt.download("big", "{tmp_path}/copy")
                print(peak_mib() - before)
        asyncio.run(main())
    """)
    assert float(await program.line()) < 200
    assert await program.wait() == 0
    assert (tmp_path / "copy").stat().st_size == 250 * 1024**2
    (tmp_path / "copy").unlink()
