from __future__ import annotations

import os
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress

from .._core.errors import SandboxError
from .._core.tasks import uninterrupted
from .site import Site

_CLEAN_UP_TIMEOUT = 30.0


@asynccontextmanager
async def draft_in(site: Site) -> AsyncIterator[str]:
    """A new path in the sandbox, so that no attempt can spoil the next. A failure removes it."""
    draft = f"{site.folder}/.draft-{os.urandom(8).hex()}"
    try:
        yield draft
    except BaseException:
        with suppress(SandboxError, OSError):
            removal = ["/bin/rm", "-rf", draft, f"{draft}.zip"]
            await uninterrupted(site.installer.run(removal, timeout=_CLEAN_UP_TIMEOUT))
        raise
