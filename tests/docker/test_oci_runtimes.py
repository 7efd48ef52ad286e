"""What differs under gVisor and crun."""

import asyncio
import os
import re
import signal
from contextlib import suppress
from pathlib import Path

import pytest

import anyruntime as ar
from anyruntime._engine import container as containers
from anyruntime.backends import blames_program
from anyruntime.testing import CHECKS

from ..shells.shells import cancel_once_begun
from ..support.engine_proxy import Request
from ..support.killing_python import check_only_own_pythons_die
from ..support.specs import BARE_DOCKER, BUSYBOX, DEBIAN, DOCKER, GVISOR
from ..support.waiting import have_ended, started, until

pytestmark = pytest.mark.docker

EAT_MEMORY = "exec dd if=/dev/zero of=/dev/null bs=1G count=1"


@pytest.mark.parametrize(
    ("program", "message"),
    [
        ("python3", 'exec: "python3": executable file not found in $PATH'),
        ("python3", r"exec: \"python3\": executable file not found in $PATH"),
        ("python3", "executable file `python3` not found in $PATH: No such file or directory"),
        ("/lent/loader", "the path `/lent/loader` exists but it is not executable"),
        ("python3", "open executable: Permission denied"),
        ("python3", 'error finding executable "python3" in PATH [/bin]'),
        ("/lent/loader", "creating process: failed to load /lent/loader: no such file"),
    ],
)
def test_each_runtimes_words_for_a_missing_program_are_known(program, message):
    assert blames_program(f"OCI runtime create failed: {message}", program)
    assert not blames_program(f"mount `/opt/{program}` to `/opt`: No such file", program)


async def test_python_is_lent_under_gvisor(main_engine, derive):
    image = derive("LABEL unseen=by-this-process", base=BARE_DOCKER.image)
    async with ar.create(GVISOR, image=image) as rt:
        assert (await rt.run(["python3"])).exit_code == 127


async def test_gvisor_runs_out_of_memory_however_late_its_end_is_reported(main_engine, monkeypatch):
    monkeypatch.setattr(containers, "_OOM_CAUSES_EXIT_WITHIN", float("-inf"))
    async with ar.create(GVISOR, memory_gb=0.125) as rt:
        with pytest.raises(ar.SandboxGone) as caught:
            await rt.shell(EAT_MEMORY)
    assert caught.value.reason == "out_of_memory"


async def test_a_kill_long_after_a_command_ran_out_of_memory_is_not_blamed_on_it(main_engine):
    # By this name, runc might be any runtime.
    options = {"oci_runtime": "io.containerd.runc.v2", "network": "none", "memory_gb": 0.125}
    async with ar.create(DOCKER, **options) as rt:
        assert (await rt.shell(EAT_MEMORY)).exit_code == 137
        await asyncio.sleep(containers._OOM_CAUSES_EXIT_WITHIN + 1)  # The gap is what is tested.
        running = await started(rt, "sleep 60")
        os.kill(guest_on_host(rt), signal.SIGKILL)  # The engine then has no event for the kill.
        with pytest.raises(ar.SandboxGone, match="code 137") as caught:
            await running
    assert caught.value.reason == "lost"


def guest_on_host(rt):
    """The process that is PID 1 in the container's cgroup, as this machine numbers it."""
    for pid in filter(str.isdigit, os.listdir("/proc")):
        with suppress(OSError):
            is_first = re.search(r"^NSpid:.*\t1$", Path(f"/proc/{pid}/status").read_text(), re.M)
            if is_first and rt.id in Path(f"/proc/{pid}/cgroup").read_text():
                return int(pid)
    raise AssertionError("the guest is not on this machine")


async def test_gvisor_at_its_process_limit_names_it(main_engine):
    with pytest.raises(ar.StartFailed, match=r"raise `pids_limit` \(8\)"):
        await ar.create(GVISOR, pids_limit=8).start()
    async with ar.create(GVISOR, pids_limit=64) as rt:
        with pytest.raises(ar.SandboxGone, match=r"reaching `pids_limit` \(64\)"):
            await rt.shell("for _ in $(seq 100); do sleep 60 & done; wait")


async def test_gvisor_is_not_killed_while_it_exits(main_engine, proxy, monkeypatch):
    """The engine would then take a second to reap each process that gVisor has had."""
    monkeypatch.setattr(containers, "_GVISORS_OWN_EXIT_WAIT", 90)
    running_at_removal = []

    async def look_first(request):
        running_at_removal.append(await is_running(rt))
        await request.forward()

    async with ar.create(GVISOR, docker_host=proxy.host) as rt:
        await asyncio.gather(*(rt.shell("head -c 100000 /dev/zero") for _ in range(50)))
        assert await is_running(rt)
        proxy.on(f"DELETE /containers/{rt.id}", look_first, times=1)
    assert running_at_removal == [False]


async def is_running(rt):
    found = await rt._engine.get(f"/containers/{rt.id}/json")  # The engine's list lags behind.
    return bool(found and found["State"]["Running"])


async def test_gvisor_is_removed_though_no_exit_is_reported(main_engine, proxy, monkeypatch):
    monkeypatch.setattr(containers, "_GVISORS_OWN_EXIT_WAIT", 0.1)
    proxy.on("POST /containers/.*/wait", Request.hang)
    async with ar.create(GVISOR, docker_host=proxy.host) as rt:
        assert rt.name in main_engine.leftovers()
    assert proxy.seen(f"DELETE /containers/{rt.id}")
    assert rt.name not in main_engine.leftovers()


@pytest.mark.parametrize("image", [DEBIAN, BUSYBOX])
async def test_killing_python_by_name_spares_the_guest_under_gvisor(main_engine, image):
    async with ar.create(GVISOR, image=image, memory_gb=1) as rt:
        await check_only_own_pythons_die(rt)


async def test_a_hangup_does_not_change_a_killed_commands_code_under_gvisor(main_engine):
    """gVisor sends one to the whole group if a member is reaped while another is stopped."""
    churn = "(while :; do (:); done) &"
    script = f"trap 'exit 0' HUP; {churn * 4} sleep 0.05; echo; wait"
    async with ar.create(GVISOR, memory_gb=1) as rt:
        for _ in range(30):
            async with await rt.spawn(["sh", "-c", script]) as process:
                await anext(process.stdout)
            assert process.returncode == 137


async def test_untagged_children_that_fork_are_all_killed_under_gvisor(main_engine):
    """Only their parents link them to the command, so none may die before all are found."""
    forks = "for i in $(seq 60); do sleep 600 & echo $! >> pids; [ $i = 10 ] && echo; done; wait"
    async with ar.create(GVISOR, cpus=1, memory_gb=1) as rt:
        for _ in range(3):
            argv = ["sh", "-c", f"env -i setsid sh -c '{forks}' & wait"]
            async with await rt.spawn(argv) as process:
                await anext(process.stdout)
        pids = (await rt.read_text("pids")).split()
        assert len(pids) >= 30
        await until(lambda: have_ended(rt, *pids))


@pytest.mark.parametrize(
    "script",
    [
        # `timeout` and `set -m` each put a child in a process group of its own.
        "sleep 600 | timeout 600 sh -c 'echo $$; read x; : > late'",
        "set -m; sh -c 'echo $$; exec sleep 600'; : > late",
    ],
    ids=["reader", "job control"],
)
async def test_a_killed_command_goes_no_further_under_gvisor(main_engine, script):
    async with ar.create(GVISOR, memory_gb=1) as rt:
        for _ in range(5):
            async with await rt.spawn(["bash", "-c", script]) as process:
                pid = (await anext(process.stdout)).decode().strip()
            assert process.returncode == 137
            await until(lambda pid=pid: have_ended(rt, pid))
        assert (await rt.shell("[ ! -e late ]")).ok


@pytest.mark.parametrize(
    "script",
    [
        "sh -c ': > began; exec sleep 600'",
        "set +m; sh -c ': > began; exec sleep 600'",
        "for i in $(seq 100); do timeout 600 sleep 600 & [ $i = 5 ] && : > began; done; wait",
        "su -c ': > began; exec sleep 600' & while :; do /bin/true; done",
    ],
    ids=["job control", "no job control", "new groups", "su"],
)
async def test_a_session_outlasts_a_script_with_other_groups_under_gvisor(main_engine, script):
    async with ar.create(GVISOR, memory_gb=2) as rt, await rt.session() as session:
        for _ in range(3):
            await cancel_once_begun(rt, session, f"{script}; : > late")
            assert (await session.run("[ ! -e late ]")).ok


async def test_a_terminal_under_gvisor_is_told_of_its_new_size(main_engine):
    await next(c for c in CHECKS if c.name == "terminals_carry_keys_and_signals").run(GVISOR)
