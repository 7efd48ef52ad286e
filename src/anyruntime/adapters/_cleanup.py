"""Stopping a sandbox on behalf of a framework."""

import logging

import anyruntime as ar

_log = logging.getLogger("anyruntime")


async def stop(sandbox: ar.Runtime) -> None:
    """A failed removal is tried again later. Raised, it would fail a task that has its score."""
    try:
        await sandbox.stop()
    except (ar.RemovalFailed, ar.AuthError) as error:
        _log.warning("Sandbox %s could not be removed: %s", sandbox.name, error)
