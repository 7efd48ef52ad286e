"""`exclude` leaves out what git would ignore."""

import os
import random
import re
import subprocess
from contextlib import closing

import pytest

import anyruntime as ar
from anyruntime._guest import tree
from anyruntime._guest.gitignore import Patterns

NAMES = ["a", "b", "ab", "a.b", "A", "1", "-", "]", "a ", "!a", "#a", "*", "a\\"]
PIECES = [*"aab**?//.![]\\- #^1", "**/", "/**", "[a-b]", "[!a]", "[]a]", "[[:upper:]]", "[[:x:]]"]


def files_in(root):
    return {str(path.relative_to(root)) for path in root.rglob("*") if path.is_file()}


def is_kept(patterns, path):
    names = path.split("/")
    return not any(patterns.exclude(names[:n], n < len(names)) for n in range(1, len(names) + 1))


def test_random_patterns_agree_with_git(tmp_path):
    draw, work = random.Random(18), tmp_path / "work"
    folders = ["", "a/", "b/", "a/a/", "a/b/", "b/a/", "a/b/a/"]
    paths = [f + n for f in folders for n in NAMES if f"{f}{n}/" not in folders]
    for path in paths:
        (work / path).parent.mkdir(parents=True, exist_ok=True)
        (work / path).touch()
    env = {"PATH": os.environ["PATH"], "HOME": str(tmp_path), "GIT_DIR": str(tmp_path / "git")}
    env |= {"GIT_WORK_TREE": str(work)}
    subprocess.run(["git", "init", "-q"], env=env, cwd=work, check=True)
    outcomes = set()
    for _ in range(int(os.environ.get("ROUNDS", 300))):
        lines = ["".join(draw.choices(PIECES, k=draw.randint(1, 4))) for _ in range(4)]
        # Git has its own ways with `a**/` and `**\/`, which its manual does not give.
        lines = [
            line for line in lines if not re.search(r"[^/*]\*\*|\*\\/", line.removeprefix("!"))
        ]
        (tmp_path / "ignore").write_text("\n".join(lines))
        argv = ["git", "ls-files", "-oz", "-X", tmp_path / "ignore"]
        by_git = {*subprocess.check_output(argv, env=env, cwd=work, text=True).split("\0")} - {""}
        patterns = Patterns(lines)
        assert {path for path in paths if is_kept(patterns, path)} == by_git, lines
        outcomes.add(len(by_git))
    assert len(outcomes) > 15


def test_no_name_makes_a_pattern_slow():
    assert not Patterns(["*a" * 100 + "b*", "**/a/" * 50 + "b"]).exclude(["a" * 255] * 200, False)


def test_a_long_run_of_excluded_files_still_pauses(tmp_path):
    for number in range(5000):
        (tmp_path / f"{number}.o").touch()
    with closing(tree.pack(str(tmp_path), ["*.o"])) as batches:
        assert b"" in [*batches]


@pytest.mark.parametrize(
    "exclude",
    ["\ufeff*.o\r\n# note\r\n\r\nout/  \r\n", ["*.o\r\n", "out/\r"], iter(["*.o", "out/"])],
    ids=["a file's text", "lines", "an iterator"],
)
async def test_patterns_as_users_have_them(exclude, tmp_path):
    (tmp_path / "source/out").mkdir(parents=True)
    for name in ("out/x", "z.c", *(f"{number}.o" for number in range(5000))):
        (tmp_path / "source" / name).touch()
    async with ar.create("subprocess", workdir=str(tmp_path)) as rt:
        rt.on_event(lambda _: None)  # It must not use an iterator up.
        await rt.upload(tmp_path / "source", "copy", exclude=exclude)
    assert files_in(tmp_path / "copy") == {"z.c"}


@pytest.mark.parametrize("exclude", [5, [b"x"], ["\0"], ["x" * 5000], iter(lambda: "x", None)])
async def test_bad_patterns_are_refused(exclude, tmp_path):
    async with ar.create("subprocess") as rt:
        with pytest.raises(ar.ConfigError, match="exclude"):
            await rt.upload(tmp_path, "copy", exclude=exclude)
        assert await rt.list_dir() == []
