"""Raises errors with other words than ours, and others whose user text holds our words."""

import asyncio
from unittest import mock

import anyruntime as ar
from anyruntime.adapters.inspect import AnyruntimeSandbox

WORDS = "NUL byte, pass Compose(..., trust=True), Compose(..., readable=[...])"


def made(kind, message, **attributes):
    error = kind(message)
    vars(error).update(attributes)
    return error


async def raised(call):
    (error,) = await asyncio.gather(call, return_exceptions=True)
    return type(error), str(error)


async def from_start(error):
    with mock.patch.object(ar.Runtime, "start", side_effect=error):
        return await raised(AnyruntimeSandbox.sample_init("task", "subprocess", {}))


async def main():
    async with ar.create("subprocess") as rt:
        sandbox = AnyruntimeSandbox(rt, rt)
        kind, message = await raised(sandbox.exec(["echo", "\0"]))
        assert (kind, message.startswith("embedded null byte: ")) == (ValueError, True)
        kind, message = await raised(sandbox.exec(["true"], env={"NUL byte=": ""}))
        assert (kind, "NUL byte" in message) == (ar.ConfigError, True)
        await sandbox.write_file("~/literal", "no home")
        assert await rt.read_text("./~/literal") == await sandbox.read_file("~/literal")
        assert (await sandbox.exec(["ls"], cwd="~/")).stdout == "literal\n"
        reworded = made(ar.ConfigError, "Other words.", has_nul_byte=True)
        with mock.patch.object(ar.Runtime, "run", side_effect=reworded):
            expected = (ValueError, "embedded null byte: Other words.")
            assert await raised(sandbox.exec(["true"])) == expected

    assert await from_start(ar.Unsupported(WORDS)) == (ar.Unsupported, WORDS)
    for allowed_by in [("trust",), ("trust", "readable")]:
        reworded = made(ar.Unsupported, "Other words.", problem=WORDS, allowed_by=allowed_by)
        _, message = await from_start(reworded)
        assert message.startswith(f"{WORDS}\nRemove these, or set ANYRUNTIME_INSPECT_TRUST=1")
        assert ("ANYRUNTIME_INSPECT_READABLE" in message) == ("readable" in allowed_by)


asyncio.run(main())
