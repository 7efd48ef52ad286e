"""The blocking facade."""

import asyncio
import inspect
import os
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

import anyruntime as ar

from ..support.specs import on_channel_backends, on_every_backend, source_of


@pytest.mark.parametrize("name", ["Runtime", "Process", "Job", "Endpoint", "Session", "Snapshot"])
def test_it_has_the_whole_api(name):
    original, twin = getattr(ar, name), getattr(ar.sync, name)
    for member in set(dir(original)) - {"billed", "provider_class"}:
        if not member.startswith("_"):
            assert hasattr(twin, member), member
            if inspect.isfunction(method := getattr(original, member)):
                assert not inspect.iscoroutinefunction(getattr(twin, member))
                expected = inspect.signature(method).parameters
                assert inspect.signature(getattr(twin, member)).parameters == expected


@on_every_backend()
def test_commands_files_processes_and_jobs(spec, tmp_path):
    with ar.sync.create(spec) as rt:
        rt.bind(cwd="sub").write_text("f", "text")
        rt.download("sub", tmp_path / "sub")
        assert (tmp_path / "sub" / "f").read_text() == rt.read_text("sub/f") == "text"
        with rt.spawn(["cat"]) as process:
            process.write("é")
            process.close_stdin()
            assert ("".join(process.stdout_text()), process.wait()) == ("é", 0)
        job = rt.start_job(["sleep", "60"])
        assert job.poll() is None
        job.kill()
        assert job.wait().exit_code == 137
        with pytest.raises(ar.CommandTimeout):
            rt.run(["sleep", "60"], timeout=0.1)
    assert not rt.alive()


@on_channel_backends()
def test_many_threads_share_a_sandbox_and_have_their_own(spec):
    def with_own_sandbox(number):
        with ar.sync.create(spec) as own:
            return own.shell(f"echo {number}").stdout

    with ar.sync.create(spec) as rt, ThreadPoolExecutor(32) as threads:
        shared = threads.map(lambda number: rt.shell(f"echo {number}").stdout, range(300))
        assert list(shared) == [f"{number}\n" for number in range(300)]
        assert list(threads.map(with_own_sandbox, range(6))) == [f"{n}\n" for n in range(6)]


@on_every_backend()
async def test_it_works_inside_a_running_event_loop(spec):
    assert asyncio.get_running_loop()
    with ar.sync.create(spec) as rt:
        assert rt.shell("echo hi").stdout == "hi\n"


@on_every_backend()
@pytest.mark.slow("prime")
async def test_an_interrupt_kills_the_command_and_spares_the_sandbox(spec, harness):
    program = harness(f"""
        import threading
        with ar.sync.create({source_of(spec)}) as rt:
            def announce():
                rt.shell("until [ -s pid ]; do sleep 0.02; done")
                print("running")
            threading.Thread(target=announce).start()
            try:
                rt.shell("echo $$ > pid; exec sleep 600")
            except KeyboardInterrupt:
                wait = "while ps -o stat= -p $(cat pid) | grep -qv Z; do sleep 0.02; done"
                print(rt.shell(wait + "; echo ended").stdout.strip())
    """)
    assert await program.line() == "running"
    os.kill(program.pid, signal.SIGINT)
    assert await program.line() == "ended"
    assert await program.wait() == 0


async def test_it_works_after_the_main_thread_has_returned(harness, tmp_path):
    program = harness(f"""
        import atexit
        rt = ar.sync.create().start()
        rt.write_text("f", "text")
        atexit.register(rt.stop)
        atexit.register(rt.download, "f", "{tmp_path}/f")
    """)
    assert await program.wait() == 0
    assert (tmp_path / "f").read_text() == "text"
