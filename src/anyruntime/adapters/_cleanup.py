"""Stopping a sandbox on behalf of a framework."""

import anyruntime as ar


async def stop(sandbox: ar.Runtime) -> None:
    """As at the end of a block, a failed removal is logged, so that a task keeps its score."""
    await sandbox.__aexit__(None, None, None)
