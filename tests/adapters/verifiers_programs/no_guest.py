"""Reads files on a backend with no guest. The argument is that backend's file."""

import asyncio
import runpy
import sys
import unittest
from pathlib import Path

from verifiers.v1.errors import SandboxError

import anyruntime as ar
from anyruntime.adapters.verifiers import Backend, Config


class WithReads(runpy.run_path(sys.argv[1])["GuestlessRuntime"]):
    async def _read(self, request):
        assert request.max_bytes is not None, "a capped read lost its cap"
        if len(data := Path(request.path).read_bytes()) > request.max_bytes:
            raise ar.FileTooLarge(request.path)
        return data


ar.register_backend("plain", WithReads)


class Plain(Backend, backend="plain"):
    pass


async def main():
    backend = Plain(Config(import_path="__main__.Plain"))
    await backend.start()
    try:
        runtime = backend.bind()
        await runtime.run(["sh", "-c", "printf 12345 > file"], {})
        assert await runtime.read("file", 5) == b"12345"
        assert await backend.read(runtime, "file", 3) == b"123"
        with unittest.TestCase().assertRaisesRegex(SandboxError, "over the 4 byte limit"):
            await runtime.read("file", 4)
    finally:
        await backend.stop()


asyncio.run(main())
