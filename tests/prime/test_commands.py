"""What is particular to running commands through jobs and a bash helper."""

import asyncio
import random

import pytest

import anyruntime as ar

from ..support.specs import PRIME, source_of
from ..support.waiting import allowing_for_load, exists, timed_out_after_output, until


async def test_env_values_are_on_no_command_line(rt, prime):
    env = {"TOKEN": "s3cret", "odd.name": "s3cret"}
    script = "cat /proc/[0-9]*/cmdline; sleep 0.1"
    seen = (await rt.shell(script, env=env)).stdout
    assert "cmdline" in seen
    async with await rt.spawn(["sh", "-c", script], env=env) as process:
        seen += "".join([text async for text in process.stdout_text()])
    seen += str([request.get("command") for request in prime.requests()])
    assert "s3cret" not in seen and "\\x73\\x33\\x63" not in seen.replace("\\\\", "\\")


async def test_any_name_and_value_reaches_the_command(rt):
    names = ["a.b", "it's \\", "-x", "UID", "RANDOM", "SHLVL", "IFS", "OLDPWD", "LC_ALL", "PS1"]
    names += ["argv", "variables", "files", "mark", "BASH_ENV", "PWD"]
    env = {name: f"${{X}} $(id) '\"\n\udcff {name}" for name in names}
    result = await rt.run(["env", "-0"], env=env)
    seen = result.stdout_bytes.decode(errors="surrogateescape").split("\0")[:-1]
    seen = dict(entry.split("=", 1) for entry in seen)
    assert ({name: seen.get(name) for name in env}, result.stderr) == (env, "")
    assert seen.keys() - env.keys() == {"HOME", "LOGNAME", "PATH", "USER"}


async def test_the_images_variables_survive_the_helper(prime, derive):
    own = {"token": "t", "cwd": "c", "argv": "a", "verb": "v", "LC_ALL": "xx_XX", "limit": "l"}
    image = derive(*(f"ENV {name}={value}" for name, value in own.items()))
    async with ar.create(PRIME, image=image) as rt:
        result = await rt.run(["env"])
        assert {f"{name}={value}" for name, value in own.items()} <= {*result.stdout.split()}
        assert result.stderr == ""


async def test_no_file_or_process_of_a_command_is_left(rt):
    await rt.shell("cat; " + "#" * 100_000, input="in", env={"A": "b"})
    await rt.write_bytes("big", bytes(200_000))
    with pytest.raises(IsADirectoryError):
        await rt.write_bytes("/app", bytes(200_000))
    with pytest.raises(FileNotFoundError):
        await rt.run(["true"], cwd="missing")
    with pytest.raises(ar.CommandTimeout):
        await rt.run(["sleep", "9"], timeout=0.1)
    await (await rt.start_job(["sleep", "9"])).kill()
    await (await rt.spawn(["cat"])).kill()
    await (await rt.spawn(["true"])).wait()
    listing = "ls /tmp; ls /var/lib/anyruntime-*/0; ps -A -o comm= | grep -x 'cat\\|sleep\\|dd'"

    async def left():
        return (await rt._driver.sandbox.client.execute_command(rt.id, listing)).stdout.split()

    async def is_tidy():
        return await left() == ["launched", "secret"]

    await until(is_tidy)


async def test_writing_to_dev_stderr_truncates_nothing(rt):
    result = await rt.shell("echo a; echo a >&2; echo b > /dev/stdout; echo b > /dev/stderr")
    assert (result.stdout, result.stderr) == ("a\nb\n", "a\nb\n")


async def test_common_clean_ups_do_not_lose_the_result(rt):
    script = "pkill -f 'my[-]server'; pkill cat; pkill bash; rm -rf /tmp/* /var/tmp/*; sleep 0.5"
    await rt.write_text("clean", f"{script}; echo done")
    result = await rt.run(["sh", "clean"])
    assert (result.exit_code, result.stdout) == (0, "done\n")
    assert (await rt.run(["pkill", "-9", "-f", "my-server"])).exit_code == 1


async def test_a_command_that_stops_itself_at_once_has_not_exited(rt):
    stopped = (rt.shell("kill -STOP $$", timeout=0.5) for _ in range(12))
    outcomes = await asyncio.gather(*stopped, return_exceptions=True)
    assert {(type(error), error.result.exit_code) for error in outcomes} == {
        (ar.CommandTimeout, 137)
    }
    assert (await rt.shell("exit 147")).exit_code == 147


async def test_a_full_tmp_stops_no_command(rt):
    await rt.shell("cat /dev/zero > /tmp/big")  # A small tmpfs.
    assert (await rt.shell("cat; sleep 0.1", input="in", env={"A": "b"})).stdout == "in"
    with pytest.raises(ar.CommandTimeout):
        await rt.run(["sleep", "9"], timeout=0.2)
    assert (await rt.run(["rm", "/tmp/big"])).ok


async def test_input_is_whole_or_an_error(rt):
    data = bytes(1_000_000)
    script = "until pkill {} -f '^cat .*input'; do sleep 0.02; done; wc -c"
    assert (await rt.shell(script.format("-TERM"), input=data)).stdout == "1000000\n"
    with pytest.raises(ar.SandboxError, match="input or output of a command was lost"):
        await rt.shell(script.format("-KILL"), input=data)


async def test_the_duration_leaves_out_the_wait_for_a_poll(rt, prime):
    prime.inject("job_batch", "stall_after")
    running = asyncio.create_task(rt.run(["sleep", "0.2"]))
    await asyncio.sleep(stall := allowing_for_load(3))
    prime.release()
    assert 0.19 <= (await running).duration < stall - 0.1


async def test_a_forged_exit_file_ends_nothing(rt):
    script = 'for job in /tmp/job_*.launch; do echo 0 > "${job%launch}exit"; done; sleep 1; exit 3'
    assert (await rt.shell(script)).exit_code == 3


async def test_output_is_exact_around_every_cut(rt):
    rng = random.Random(0)
    data = rng.randbytes(300)
    await rt.write_bytes("f", data)
    async with ar.create("subprocess") as reference:
        await reference.write_bytes("f", data)
        for limit in (0, 1, 2, 149, 297, 298, 299, 300, 301):
            ours, theirs = [await r.run(["cat", "f"], max_output=limit) for r in (rt, reference)]
            assert (ours.stdout_bytes, ours.truncated) == (theirs.stdout_bytes, theirs.truncated)


async def test_endless_output_does_not_fill_the_disk(rt):
    script = "head -c 60000000 /dev/zero; sleep 1.5; du -sm /var/lib/anyruntime-* | cut -f1"
    result = await rt.shell(f"echo first; {script}", max_output=1000)
    assert result.stdout.startswith("first\n")
    assert int(result.stdout.rpartition("\0")[2]) < 5


async def test_a_flood_in_the_background_does_not_displace_the_tail(rt):
    outlive = "while kill -0 $$ 2>/dev/null; do sleep 0.05; done"
    script = f"({outlive}; sleep 0.3; exec yes) & head -c 5000 /dev/zero; echo end"
    assert (await rt.shell(script, max_output=100)).stdout.endswith("\0end\n")
    async with await rt.spawn(["sh", "-c", "yes >&2 & echo end"]) as process:
        assert await process.wait() == 0
        assert [chunk async for chunk in process.stdout] == [b"end\n"]


async def test_a_live_processs_background_lives_on(rt):
    process = await rt.spawn(["sh", "-c", "(sleep 1; echo late; : > late) & echo hi"])
    assert await process.wait() == 0
    await until(lambda: exists(rt, "late"))


async def test_waiting_for_a_job_shows_its_output_so_far(rt):
    job = await rt.start_job(["sh", "-c", "echo begun; : > ready; sleep 60"])
    await until(lambda: exists(rt, "ready"))
    with pytest.raises(ar.CommandTimeout) as caught:
        await job.wait(timeout=0.1)
    assert caught.value.result.stdout == "begun\n"
    await job.kill()


async def test_a_command_that_ended_in_time_is_not_timed_out_by_a_slow_poll(rt, prime):
    prime.inject("job_batch", "stall")
    seconds = allowing_for_load(1)
    script = f"(sleep {seconds + 1}; : > late) & echo hi"
    assert (await rt.shell(script, timeout=seconds)).stdout == "hi\n"
    await until(lambda: exists(rt, "late"))


async def test_a_timeout_reaches_through_su(rt):
    argv = ["su", "-s", "/bin/sh", "nobody", "-c", "echo began; sleep 777"]
    await timed_out_after_output(lambda seconds: rt.run(argv, timeout=seconds), first=1)
    assert "sleep 77" not in (await rt.run(["ps", "ax"])).stdout


async def test_a_byte_that_could_begin_the_mark_is_delivered(rt):
    data = random.Random(0).randbytes(3_000_000) + b"\xf5"
    async with await rt.spawn(["cat"]) as process:
        writing, echoed = asyncio.create_task(process.write(data)), b""
        while len(echoed) < len(data):
            echoed += await anext(process.stdout)
        await writing
        assert echoed == data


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
