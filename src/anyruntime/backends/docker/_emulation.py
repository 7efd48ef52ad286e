"""Refusing an image whose programs the engine's machine cannot run."""

from __future__ import annotations

import errno
import os

from ..._channel import commands
from ..._channel.channel import Channel
from ..._core.errors import MachineLacks
from ..._core.requests import CommandRequest
from ._images import Image

_CANNOT_EXECUTE = 126


async def check_programs_run(channel: Channel, image: Image) -> None:
    """A lent Python starts in an image of any platform. Every command might then fail with 126."""
    request = CommandRequest(
        argv=("/bin/sh", "-c", ":"), cwd="/", env={}, user=None, timeout=60, max_output=4096
    )
    result = await commands.run(channel, request)
    if result.exit_code == _CANNOT_EXECUTE and os.strerror(errno.ENOEXEC) in result.stderr:
        raise MachineLacks(
            f"This engine cannot run the programs of {image.name}, which is for {image.platform}. "
            "Install QEMU's binfmt handlers on its machine, or set `platform` to the engine's own.",
            "platform",
        )
