"""How the guest gets into a Python, and who is given the bytecode that a sandbox compiles."""

import os
import random
import sys
from itertools import pairwise
from pathlib import Path

import pytest

import anyruntime as ar
from anyruntime._channel import boot
from anyruntime.backends import Link, NoUsablePython, ProcessLink, boot_guest

# With this, our own Python takes itself for another version.
OTHER_VERSION = "import _frozen_importlib_external as b; b.MAGIC_NUMBER = %r\n"
# The standard library may still be compiled, as the magic number of its bytecode no longer fits.
NO_COMPILER = """
import builtins, sys
def compile(source, name, *args, real=compile, **options):
    if name == "guest":
        sys.exit("it had to compile")
    return real(source, name, *args, **options)
builtins.compile = compile
del compile
"""
OLDEST_PYTHON = os.environ.get("ANYRUNTIME_TEST_PYTHON37")


@pytest.fixture(autouse=True)
def empty_cache(monkeypatch):
    monkeypatch.setattr(boot, "_cached_bytecode", {})


async def start(prelude, key, python=sys.executable):
    link = await ProcessLink.open([python, *boot.PYTHON_OPTIONS, "-c", prelude + boot.LOADER])
    try:
        await boot_guest(link, sandbox="it", timeout=120, cache_key=key)
    finally:
        await link.end()


class Scripted(Link):
    def __init__(self, *replies):
        self.replies, self.written = list(replies), b""

    async def read(self):
        return self.replies.pop(0) if self.replies else b""

    def write(self, data):
        self.written += data

    async def drain(self):
        pass

    def close(self):
        pass


def having_compiled(bytecode):
    return boot._SOURCES_WANTED + len(bytecode).to_bytes(4, "big") + bytecode + boot._HELLO


async def boot_scripted(key, *replies):
    await boot_guest(link := Scripted(*replies), sandbox="it", timeout=120, cache_key=key)
    return link.written


async def test_our_own_version_compiles_nothing_and_learns_no_path():
    await start(NO_COMPILER, None)
    assert os.fsencode(Path(ar.__file__).parent) not in await boot_scripted(None, boot._HELLO)


@pytest.mark.parametrize("python", [*filter(None, [sys.executable, OLDEST_PYTHON])])
async def test_another_version_compiles_once_for_each_key(python):
    other = OTHER_VERSION % b"else"
    for key in ("image", None):
        await start(other, key, python)
    await start(other + NO_COMPILER, "image", python)
    for key in ("another image", None):
        with pytest.raises(NoUsablePython, match="had to compile"):
            await start(other + NO_COMPILER, key, python)


async def test_bytecode_of_the_wrong_version_is_replaced():
    await start(OTHER_VERSION % b"old!", "image")
    await start(OTHER_VERSION % b"new!", "image")
    await start(OTHER_VERSION % b"new!" + NO_COMPILER, "image")
    assert boot._cached_bytecode["image"].startswith(b"new!")


@pytest.mark.parametrize("seed", range(5))
async def test_bytecode_is_passed_on_unread_however_it_is_cut(seed):
    chance = random.Random(seed)
    reply = having_compiled(bytecode := chance.randbytes(50))
    cuts = [0, *sorted(chance.sample(range(1, len(reply)), 20)), len(reply)]
    await boot_scripted("image", *(reply[a:b] for a, b in pairwise(cuts)))
    assert (await boot_scripted("image", boot._HELLO)).endswith(bytecode)
    assert bytecode not in await boot_scripted("another image", boot._HELLO)


@pytest.mark.parametrize(
    "reply",
    [
        having_compiled(bytes(boot._LARGEST_BYTECODE + 1)),
        having_compiled(b"code")[:-1],
        having_compiled(b"code") + b"more",
        having_compiled(b"code").removesuffix(boot._HELLO) + boot._SOURCES_WANTED,
    ],
    ids=["too large", "cut short", "goes on", "asks again"],
)
async def test_nothing_is_kept_from_a_failed_start(reply):
    with pytest.raises(NoUsablePython):
        await boot_scripted("image", reply)
    assert boot._cached_bytecode == {}


async def test_the_bytecode_that_was_used_longest_ago_is_dropped(monkeypatch):
    monkeypatch.setattr(boot, "_MOST_CACHED", 2)
    for key in "ab":
        await boot_scripted(key, having_compiled(b"code"))
    await boot_scripted("a", boot._HELLO)
    await boot_scripted("c", having_compiled(b"code"))
    assert set(boot._cached_bytecode) == {"a", "c"}
