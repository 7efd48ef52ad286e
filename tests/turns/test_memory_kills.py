"""`Result.out_of_memory`, with real kills in small containers."""

import asyncio

import pytest

import anyruntime as ar
from anyruntime._guest import usage

from ..support.specs import on_containers

HOG = "python3 -c 'x = b\"x\" * 2**29'"


@on_containers({"resource_limits"})
async def test_a_kill_is_put_down_to_its_command(spec):
    async with ar.create(spec, memory_gb=0.125) as rt:

        async def verdict(run, script):
            result = await run(script)
            return result.exit_code, result.out_of_memory

        async with await rt.session() as session:  # An idle shell makes nothing uncertain.
            for run in (rt.shell, session.run):
                assert await verdict(run, HOG) == (137, True)
                assert await verdict(run, f"{HOG}; true") == (0, True)
                assert await verdict(run, "sh -c 'kill -9 $$'") == (137, False)
                with pytest.raises(ar.CommandTimeout) as late:
                    await run("sleep 60", timeout=0.05)
                assert late.value.result.out_of_memory is False
            assert await verdict(session.run, f"exec {HOG}") == (137, True)
        with pytest.raises(ar.CommandFailed, match="lack of memory"):
            await rt.shell(HOG, check=True)
        assert (await (await rt.start_job(["sh", "-c", HOG])).wait()).out_of_memory is True
        assert (await rt.run(["no-such-program"])).out_of_memory is False
        assert 0.1 * 2**30 < (await rt.usage()).peak_memory_bytes < 0.13 * 2**30


@on_containers({"resource_limits"})
async def test_a_bystander_is_not_blamed(spec):
    async with ar.create(spec, memory_gb=0.125) as rt:

        async def beside_a_bystander(script):
            await rt.shell("rm -f gate; mkfifo gate")
            bystander = asyncio.create_task(rt.shell("cat gate"))
            await asyncio.sleep(0)
            result = await rt.shell(script)
            await rt.shell(": >gate")
            return result.out_of_memory, (await bystander).out_of_memory

        assert await beside_a_bystander(HOG) == (True, False)
        assert await beside_a_bystander(f"{HOG}; true") == (None, None)
        # A daemon is killed while a command waits for it.
        await rt.shell(f"mkfifo go done; (cat go; {HOG}; : >done) >/dev/null &")
        assert (await rt.shell(": >go; cat done")).out_of_memory is None


async def test_with_no_cgroup_of_its_own_it_is_unknown():
    async with ar.create("subprocess") as rt:
        assert (await rt.shell("true")).out_of_memory is None
        assert (await rt.usage()).peak_memory_bytes is None


@on_containers()
async def test_usage_is_of_one_sandbox_and_is_no_activity(spec):
    async with ar.create(spec) as busy, ar.create(spec, idle_timeout=1) as idle:
        hold = "x = b'x' * 2**27; print(flush=True); input()"
        async with await busy.spawn(["python3", "-c", hold]) as process:
            await anext(process.stdout)
            assert (await busy.usage()).memory_bytes > 2**27
            assert (await busy.usage()).processes == 1
            with pytest.raises(ar.SandboxGone, match="idle"):
                for _ in range(2000):
                    used = await idle.usage()
                    assert (used.processes, used.memory_bytes < 2**26) == (0, True)
                    await asyncio.sleep(0.05)


@pytest.mark.parametrize("is_root", [False, True])
def test_the_files_of_cgroup_v2(is_root, tmp_path, monkeypatch):
    """This machine has v1, so these are written as the kernel's manual shows them."""
    files = {
        "cgroup.procs": "0\n1\n7777777\n",
        "cpu.stat": "usage_usec 1500000\nuser_usec 1000000\n",
        "memory.current": "5000\n",
        "memory.stat": "anon 3000\ninactive_anon 1\ninactive_file 1000\n",
        "memory.peak": "9000\n",
        **({} if is_root else {"cgroup.type": "domain\n"}),
    }
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    real = usage._read
    monkeypatch.setattr(usage, "_CGROUPS", str(tmp_path))
    monkeypatch.setattr(
        usage, "_read", lambda p: b"0::/\n" if p == "/proc/self/cgroup" else real(p)
    )
    cgroup = usage.Cgroup(is_own=True)
    own = {"cpu_seconds": 1.5, "memory_bytes": 4000, "peak_memory_bytes": 9000, "processes": 1}
    assert cgroup.usage() == ({} if is_root else own)
    assert cgroup.kill_counter().endswith("/proc/vmstat" if is_root else "/memory.events")
    assert usage.counter(b"oom 3\noom_kill 2\noom_group_kill 1\n", b"oom_kill") == 2
