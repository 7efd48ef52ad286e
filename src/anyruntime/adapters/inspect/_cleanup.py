"""`inspect sandbox cleanup anyruntime [ID]`."""

from __future__ import annotations

import asyncio

from rich.console import Console

import anyruntime as ar

from ._config import LABEL, PROFILE_VARIABLE, default_spec


async def clean_up(chosen: str | None) -> None:
    """Without an id, sandboxes that an eval may still be using are only listed."""
    spec, say = default_spec(), Console(highlight=False).out
    found = [sandbox for sandbox in await ar.list_sandboxes(spec) if LABEL in sandbox.labels]
    if chosen is None:
        doomed = [sandbox for sandbox in found if sandbox.owner_state == "dead"]
        for kept in (sandbox for sandbox in found if sandbox not in doomed):
            say(f"Kept {kept.name}: its eval may be running. Pass this name to remove it.")
    else:
        doomed = [sandbox for sandbox in found if chosen in (sandbox.name, sandbox.id)]
        if not doomed:
            raise ar.ConfigError(
                f"No sandbox of Inspect's on {spec} is named {chosen!r}. Leave the name out to "
                f"list them, or set {PROFILE_VARIABLE} to look on another backend."
            )

    async def remove(sandbox: ar.SandboxInfo) -> None:
        await ar.remove_sandbox(spec, sandbox)
        say(f"Removed {sandbox.name}.")

    # One that is stuck must not shield the rest.
    for failure in await asyncio.gather(*map(remove, doomed), return_exceptions=True):
        if failure:
            raise failure
    if not found:
        say("Inspect has no sandboxes here.")
