"""Stopping a sandbox on behalf of a framework."""

import anyruntime as ar


async def stop(sandbox: ar.Runtime) -> None:
    """Stop it as a `with` block does. A RemovalFailed would fail a task that has its score."""
    await sandbox.__aexit__(None, None, None)
