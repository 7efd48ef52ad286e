"""Describing, listing, making, moving and removing files, and picking parts of them."""

from __future__ import annotations

import errno
import os
import tempfile
import time
from pathlib import Path

from ..._core.errors import FileTooLarge
from ..._core.runtime import Runtime
from .._check import Subject, check, exists, expect, may_be_refused, raises, same

_ODD_NAMES = ("-rf", "a\nb", " a b ", "*", "$(x)'\"\\", "é", "~x")
_NOT_UTF8 = "\udcff\udcfe"
_A_DAY = 86400


async def _names(rt: Runtime, path: str) -> list[str]:
    return [entry.name for entry in await rt.list_dir(path)]


@check("ln mkfifo")
async def entries_are_described_and_listed(s: Subject) -> None:
    await s.rt.write_text("d/file", "12345", mode=0o640)
    await s.rt.shell("cd d; ln -s file link; ln -s nowhere dangling; mkfifo pipe", check=True)
    with may_be_refused(s.rt):
        await s.rt.make_dir("d/a/b", mode=0o750)
        listed = await s.rt.list_dir("d")
    kinds = [("a", "dir"), ("dangling", "link"), ("file", "file"), ("link", "link")]
    same([(e.name, e.kind) for e in listed], [*kinds, ("pipe", "other")], "the listing")
    same([await s.rt.stat(entry.path) for entry in listed], listed, "stat of what was listed")
    file = listed[2]
    same((file.path, file.size, file.mode), (f"{s.folder}/d/file", 5, 0o640), "a file")
    expect(abs(file.modified - time.time()) < _A_DAY, f"it was modified at {file.modified}")
    same((await s.rt.stat("d/link", follow_symlinks=True)).size, 5, "the size through a link")
    same((await s.rt.stat("d/a/b")).mode, 0o750, "the mode of a new folder")
    asked = ("d/file", "d/dangling", "d/nothing", "d/file/below")
    same([await s.rt.exists(path) for path in asked], [True, True, False, False], "what exists")
    await s.rt.make_dir("d/a")
    await raises(FileExistsError, s.rt.make_dir("d/a", exist_ok=False), "making a folder again")
    await raises(FileExistsError, s.rt.make_dir("d/file"), "making a folder over a file")
    await raises(NotADirectoryError, s.rt.make_dir("d/file/below"), "making one below a file")
    await raises(FileNotFoundError, s.rt.stat("nothing"), "describing a missing file")
    await raises(FileNotFoundError, s.rt.list_dir("nothing"), "listing a missing folder")
    await raises(NotADirectoryError, s.rt.list_dir("d/file"), "listing a file")


@check()
async def entries_are_moved(s: Subject) -> None:
    for name in ("a", "b", "tree/leaf"):
        await s.rt.write_text(name, name)
    with may_be_refused(s.rt):
        await s.rt.move("a", "b")
        await s.rt.move("b", "./b")
        await s.rt.move("tree", "new/place")
        same(await _names(s.rt, "."), [".keep", "b", "new"], "what is left")
    same([await s.rt.read_text(p) for p in ("b", "new/place/leaf")], ["a", "tree/leaf"], "content")
    await raises(FileNotFoundError, s.rt.move("a", "c"), "moving a missing file")
    await raises(IsADirectoryError, s.rt.move("b", "new"), "moving a file over a folder")
    await raises(NotADirectoryError, s.rt.move("new", "b"), "moving a folder over a file")
    await raises(NotADirectoryError, s.rt.move("b", "c/"), "moving a file to a folder's name")
    inside = await raises(OSError, s.rt.move("new", "./new/in/side"), "moving a folder into itself")
    same((inside.errno, await _names(s.rt, "new")), (errno.EINVAL, ["place"]), "that error")


@check("ln")
async def removing_follows_no_link(s: Subject) -> None:
    await s.rt.write_text("kept/file", "")
    await s.rt.write_text("tree/sub/file", "")
    await s.rt.shell("ln -s ../../kept tree/sub/link; ln -s kept one; ln -s kept two", check=True)
    with may_be_refused(s.rt):
        await s.rt.remove("one", recursive=True)
    full = await raises(OSError, s.rt.remove("tree"), "removing a full folder")
    same(full.errno, errno.ENOTEMPTY, "the errno for a full folder")
    await raises(OSError, s.rt.remove("two/.", recursive=True), "removing `link/.`")
    await s.rt.remove("two/", recursive=True)
    await s.rt.remove("tree", recursive=True)
    same(await _names(s.rt, "."), [".keep", "kept"], "what is left")
    expect(await exists(s.rt, "kept/file"), "a file behind a link was removed")
    await raises(FileNotFoundError, s.rt.remove("tree", recursive=True), "removing it again")
    await s.rt.remove("tree", missing_ok=True)


@check()
async def odd_names_work_in_every_file_call(s: Subject) -> None:
    names: tuple[str, ...] = _ODD_NAMES
    try:
        if s.rt._has_guest:  # Nothing says that another backend's API can carry such a name.
            await s.rt.write_text(_NOT_UTF8, "")
            names += (_NOT_UTF8,)
    except OSError as error:
        if error.errno != errno.EILSEQ:  # The file system takes only UTF-8, as Apple's does.
            raise
    with may_be_refused(s.rt):
        await s.rt.make_dir("odd")
        rt = s.rt.bind(cwd="odd")
        for name in names:
            await rt.make_dir(name)
            await rt.write_text(f"{name}/{name}", "text")
            await rt.move(f"{name}/{name}", f"{name}/{name}2")
            same(await _names(rt, name), [f"{name}2"], f"the listing of {name!r}")
            same((await rt.stat(f"{name}/{name}2")).size, 4, f"the size of {name!r}")
            same(await rt.read_bytes(f"{name}/{name}2", offset=1), b"ext", f"a part of {name!r}")
        same(await _names(rt, "."), sorted(names), "the names")
        if rt._has_guest:
            await _copy_out_and_in(rt, _ODD_NAMES)
        for name in names:
            await rt.remove(name, recursive=True)
            expect(not await rt.exists(name), f"{name!r} was not removed")


async def _copy_out_and_in(rt: Runtime, names: tuple[str, ...]) -> None:
    with tempfile.TemporaryDirectory() as local:
        for name in names:
            await rt.download(name, Path(local, name))
            await rt.upload(Path(local, name), f"{name}/copy")
            same(await rt.read_text(f"{name}/copy/{name}2"), "text", f"a copy of {name!r}")


@check()
async def parts_of_a_file_are_read(s: Subject) -> None:
    data = bytes(range(251)) * 8000
    await s.rt.write_bytes("f", data)
    for offset, length in ((0, 0), (0, 3), (5, 600_000), (len(data) - 2, 9), (2**70, 1), (7, None)):
        with may_be_refused(s.rt):
            part = await s.rt.read_bytes("f", offset=offset, length=length)
        expect(part == data[offset:][:length], f"{length} bytes from {offset} differ")
    same(await s.rt.read_bytes("f", offset=1, length=2, max_bytes=2), b"\1\2", "a part at the cap")
    await raises(FileTooLarge, s.rt.read_bytes("f", length=3, max_bytes=2), "a part past the cap")


@check()
async def copies_leave_out_what_is_excluded(s: Subject) -> None:
    names = ("a.log", "build/x", "keep.log", "src/b.log", "src/build", "src/top", "top")
    patterns, kept = ["*.log", "!keep.log", "build/", "/top"], ["keep.log", "src/build", "src/top"]

    def files_in(root: Path) -> list[str]:
        return sorted(str(path.relative_to(root)) for path in root.rglob("*") if path.is_file())

    with tempfile.TemporaryDirectory() as local, may_be_refused(s.rt):
        for path in (Path(local, "source", name) for name in names):
            os.makedirs(path.parent, exist_ok=True)
            path.touch()
        await s.rt.upload(Path(local, "source"), "some", exclude=patterns)
        await s.rt.download("some", Path(local, "up"))
        same(files_in(Path(local, "up")), kept, "what was uploaded")
        await s.rt.upload(Path(local, "source"), "all")
        await s.rt.download("all", Path(local, "down"), exclude=patterns)
        same(files_in(Path(local, "down")), kept, "what was downloaded")


@check("sh")
async def a_tilde_is_the_users_home(s: Subject) -> None:
    """Nothing is written in the real home, which may be on a mount."""
    home = (await s.rt.shell('printf %s "$HOME"')).stdout.rstrip("/")
    if home.startswith("/"):
        missing = await raises(OSError, s.rt.read_bytes("~/no such file"), "a missing file")
        expect(f"{home}/no such file" in str(missing), f"HOME is {home}, but: {missing}")
    rt = s.rt.bind(env={"HOME": f"{s.folder}/home"})
    await rt.write_text("~/sub/f", "text")
    same(await rt.read_text("home/sub/f"), "text", "a file that was written under ~")
    same((await rt.shell('read line <f; echo "$line"', cwd="~/sub")).stdout, "text\n", "a cwd")
    same(await rt.bind(cwd="~").read_text("sub/f"), "text", "a view of the home")
    expect(not await exists(rt, "./~/sub/f"), "a folder named ~ was made")
