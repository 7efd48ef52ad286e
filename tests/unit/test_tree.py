"""Seeded properties of the stream that carries file trees."""

import os
from contextlib import closing, suppress

import pytest

from anyruntime._guest import tree
from anyruntime._guest.framing import ProtocolError

from ..support.pieces import pieces

NAMES = ["a", "b c", "é", "-x", "...", "line\nbreak", "\\", "n" * 255]


def grow(rng, folder, depth=0):
    folder.mkdir()
    for name in rng.sample(NAMES, rng.randint(2, 6)):
        path, kind = folder / name, rng.randrange(3 if depth < 2 else 2)
        if kind == 0:
            path.symlink_to(rng.choice(["..", "../..", "a", "nowhere"]))
            continue
        if kind == 1:
            path.write_bytes(rng.randbytes(rng.choice([0, 10, 100])))
        else:
            grow(rng, path, depth + 1)
        path.chmod(0o700 | rng.randrange(0o100))
        os.utime(path, ns=(0, rng.getrandbits(60)))


def describe(path):
    if path.is_symlink():
        return os.readlink(path)
    content = {p.name: describe(p) for p in path.iterdir()} if path.is_dir() else path.read_bytes()
    return path.stat().st_mode, path.stat().st_mtime_ns, content


def unpack(chunks, target):
    with closing(tree.Unpacker(str(target), trusted=False)) as unpacker:
        for chunk in chunks:
            unpacker.feed(chunk)
        unpacker.finish()


@pytest.fixture
def packed(rng, tmp_path):
    grow(rng, tmp_path / "source")
    return b"".join(tree.pack(str(tmp_path / "source")))


def test_a_tree_survives_any_split(rng, packed, tmp_path):
    unpack(pieces(rng, packed), tmp_path / "copy")
    assert describe(tmp_path / "copy") == describe(tmp_path / "source")


def test_a_tree_cut_short_is_noticed_and_leaves_no_draft(rng, packed, tmp_path):
    for _ in range(10):
        with pytest.raises(ProtocolError, match="cut short"):
            unpack([packed[: rng.randrange(len(packed))]], tmp_path / "copy")
    assert list(tmp_path.rglob(".anyruntime-*")) == []


def test_a_damaged_tree_writes_nothing_outside(rng, packed, tmp_path):
    outer = tmp_path / "outer"
    (outer / "inner").mkdir(parents=True)
    for _ in range(40):
        damaged = bytearray(packed)
        for _ in range(3):
            damaged[rng.randrange(len(damaged))] = rng.choice(b'./"\0\1\5\6' + rng.randbytes(1))
        with suppress(ProtocolError, OSError):
            unpack([bytes(damaged)], outer / "inner" / "copy")
    assert (os.listdir(outer), os.listdir(outer / "inner")) == (["inner"], ["copy"])
