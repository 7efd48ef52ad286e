"""A resource that lingers is removed once its sandbox has ended, and no sooner."""

import asyncio
import random
from pathlib import Path

import pytest

from anyruntime._core.watchdog import watchdog

from ..support import leaks
from ..support.waiting import until
from .files import File

OWNING = """
from pathlib import Path
from tests.kit.files import File
for name, steps in {plans!r}.items():
    file = File(Path({folder!r}, name))
    for step in steps:
        getattr(file, step[0])(*step[1:])
print("done")
sys.stdin.readline()
"""
STEPS = [("own",), ("own",), ("disown",), ("let_linger", 600), ("let_linger", None)]


def running(path):
    """Make a file whose sandbox runs, and return the file that says so."""
    path.touch()
    (runs := Path(f"{path}.runs")).touch()
    return runs


async def is_waited_for(runs):
    """A second look shows that the first did not lead to a removal."""
    await until(lambda: runs.stat().st_size >= 2)
    return runs.with_suffix("").exists()


def fate(steps):
    owning = [step[0] for step in steps if len(step) == 1]
    lingers = [step[1] for step in steps if len(step) == 2]
    if owning[-1:] != ["own"]:
        return "kept"
    return "lingers" if lingers and lingers[-1] else "removed"


async def test_the_last_word_counts_when_the_harness_dies(harness, tmp_path):
    rng = random.Random(0)
    plans = {str(n): rng.choices(STEPS, k=rng.randint(1, 6)) for n in range(60)}
    runs = {name: running(tmp_path / name) for name in plans}
    fates = {kind: set() for kind in ("kept", "lingers", "removed")}
    for name, steps in plans.items():
        fates[fate(steps)].add(name)
    assert all(fates.values())

    def left():
        return {name for name in plans if (tmp_path / name).exists()}

    program = harness(OWNING.format(plans=plans, folder=str(tmp_path)))
    assert await program.line() == "done"
    await program.kill()
    for name in fates["lingers"]:
        assert await is_waited_for(runs[name])
    assert left() == fates["kept"] | fates["lingers"]
    for file in runs.values():
        file.unlink()
    await until(lambda: not leaks.still_running(program.helpers))
    assert left() == fates["kept"]


async def test_what_is_handed_over_goes_with_its_sandbox_while_the_harness_lives(tmp_path):
    (held := File(tmp_path / "held")).own()  # So the same caretaker is asked again, as it exits.
    for number in range(3):
        runs, file = running(tmp_path / str(number)), File(tmp_path / str(number))
        file.own()
        file.let_linger(600)
        file.hand_over()
        assert (file.is_owned, leaks.is_watched(file.name)) == (False, False)
        await file.remove()
        assert await is_waited_for(runs)
        runs.unlink()
        await until(lambda path=file.path: not path.exists())
    held.disown()


async def test_what_is_handed_over_outlasts_the_harness(harness, tmp_path):
    runs, steps = running(tmp_path / "f"), [("let_linger", 600), ("own",), ("hand_over",)]
    program = harness(OWNING.format(plans={"f": steps}, folder=str(tmp_path)))
    assert await program.line() == "done"
    await program.kill(helpers_too=True)
    assert await is_waited_for(runs)
    runs.unlink()
    await until(lambda: not (tmp_path / "f").exists())


async def test_a_hand_over_that_fails_leaves_it_owned(tmp_path, monkeypatch):
    monkeypatch.setattr("anyruntime._core.watchdog._SHELL", "/missing")
    await (file := File(tmp_path / "f")).create(file.touch)
    with pytest.raises(OSError):
        file.hand_over()
    assert (file.is_owned, leaks.is_watched(file.name)) == (True, True)
    await file.remove()
    assert not (file.path.exists() or watchdog._orders)


async def test_a_sandbox_that_cannot_be_asked_about_is_not_taken_for_ended(tmp_path):
    class Unanswered(File):
        patience = 0

        async def _is_running(self):
            await asyncio.sleep(0.01)
            raise ConnectionError

    file = Unanswered(tmp_path / "f")
    assert await file.outlast()
    file.let_linger(0.001)
    assert not await file.outlast()
