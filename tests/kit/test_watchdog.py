"""The watchdog costs little while its harness lives, and misses no order when that dies."""

import os
import shutil
import signal
import sys
from pathlib import Path

import pytest

from anyruntime._core.watchdog import watchdog

from ..support import leaks
from ..support.waiting import until

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="it sleeps only on Linux")

BASH = shutil.which("bash")
OWNING = """
from pathlib import Path
from anyruntime._core import watchdog
from tests.kit.files import File
for name in [name for name in os.environ if not name.isidentifier()]:
    del os.environ[name]
{before}
for line in sys.stdin:
    for number in range(*map(int, line.split())):
        (file := File(Path({folder!r}, str(number)))).own()
        file.path.touch()
    print(watchdog.watchdog._process._popen.pid)
"""


@pytest.fixture
def owner(harness, tmp_path):
    return lambda before="": harness(OWNING.format(folder=str(tmp_path), before=before))


async def own(program, first, end):
    """Make the harness own the files with these numbers, and return its watchdog's pid."""
    print(first, end, file=program.process.stdin, flush=True)
    return int(await program.line())


def runs(pid, program):
    return Path(f"/proc/{pid}/exe").samefile(program)


def ignores(pid, number):
    mask = Path(f"/proc/{pid}/status").read_text().partition("SigIgn:")[2].split()[0]
    return bool(int(mask, 16) >> (number - 1) & 1)


async def kill_and_expect_removed(program, folder, count):
    assert len([*folder.iterdir()]) == count
    await program.kill()
    await until(lambda: not leaks.still_running(program.helpers))
    assert [*folder.iterdir()] == []


async def test_with_few_orders_it_is_a_shell_until_the_harness_dies(owner, tmp_path):
    pid = await own(program := owner(), 0, 3)
    assert runs(pid, "/bin/sh")
    await kill_and_expect_removed(program, tmp_path, 3)


async def test_more_orders_than_a_pipe_holds_wake_it(owner, tmp_path):
    pid = await own(program := owner(), 0, 1)
    assert await own(program, 1, 500) == pid
    assert runs(pid, sys.executable)
    await kill_and_expect_removed(program, tmp_path, 500)


async def test_copies_of_its_pipes_do_not_keep_it_asleep(owner, tmp_path):
    """A fork that a C library makes would have such copies."""
    await own(program := owner("watchdog.keep_from_forks = os.dup"), 0, 500)
    await kill_and_expect_removed(program, tmp_path, 500)


@pytest.mark.parametrize("count", [2, 500])
async def test_one_that_is_killed_in_its_sleep_is_replaced(owner, tmp_path, count):
    os.kill(pid := await own(program := owner(), 0, 1), signal.SIGKILL)
    await until(lambda: not leaks.still_running([pid]))
    assert await own(program, 1, count) != pid
    await kill_and_expect_removed(program, tmp_path, count)


async def test_a_bash_that_is_told_to_exit_on_errors_still_wakes(owner, tmp_path):
    before = f"watchdog._SHELL = {BASH!r}; os.environ['SHELLOPTS'] = 'errexit'"
    pid = await own(program := owner(before), 0, 3)
    assert runs(pid, BASH)
    await kill_and_expect_removed(program, tmp_path, 3)


@pytest.mark.parametrize("count", [3, 500])
async def test_it_outlives_a_sigterm_to_all_of_a_service(owner, tmp_path, count):
    pid = await own(program := owner(), 0, count)
    await until(lambda: ignores(pid, signal.SIGTERM))
    os.kill(pid, signal.SIGTERM)
    await kill_and_expect_removed(program, tmp_path, count)


@pytest.mark.parametrize(
    "before",
    ["watchdog._SHELL = '/missing'", "os.environ['a-b.c'] = ''", "os.environ['OPTIND'] = ''"],
)
async def test_where_no_shell_will_do_it_is_python_from_the_start(owner, tmp_path, before):
    pid = await own(program := owner(before), 0, 3)
    assert runs(pid, sys.executable)
    await kill_and_expect_removed(program, tmp_path, 3)


def test_a_missing_python_is_an_error_at_once(monkeypatch):
    monkeypatch.setattr(sys, "executable", "/missing")
    with pytest.raises(FileNotFoundError):
        type(watchdog)().watch("key", b"")
