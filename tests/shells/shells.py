"""The shells that sessions are tested on.

Docker's image has bash, the bare one has BusyBox's sh, and the host has dash.
"""

import asyncio
import shutil

import pytest

from anyruntime.testing import matrix

from ..support.engines import current_engine
from ..support.specs import BARE_DOCKER, DOCKER, GVISOR, PRIME, on_standin

NEEDS_GVISOR = pytest.mark.skipif(not current_engine(), reason="needs tests/engines/run.sh")
EVERY_SHELL = pytest.mark.parametrize(
    ("spec", "shell"),
    [
        pytest.param(*param.values, shell, id=name, marks=param.marks)
        for name, shell, (param,) in [
            ("bash", "bash", matrix(specs=[DOCKER])),
            ("busybox", "sh", matrix(specs=[BARE_DOCKER])),
            ("gvisor", "bash", [pytest.param(GVISOR, marks=[pytest.mark.docker, NEEDS_GVISOR])]),
            ("dash", "sh", matrix(specs=["subprocess"])),
            ("prime", "bash", on_standin(matrix, specs=[PRIME])),
        ]
    ],
)


async def open_session(rt, shell, tmp_path, **options):
    if rt.config.type != "subprocess" or shell == "bash":
        return await rt.session(**options)
    for program in ("sh", "sleep", "cat", "setsid", "head", "mv"):
        (tmp_path / program).symlink_to(shutil.which(program))
    return await rt.session(env={"PATH": str(tmp_path)}, **options)


def outcome(result):
    return result.exit_code, result.stdout, result.stderr


async def cancel_once_begun(rt, session, script):
    """The script must make the file `began`."""
    running = asyncio.create_task(session.run(script))
    await rt.shell("until [ -e began ]; do sleep 0.01; done; rm began")
    running.cancel()
    await asyncio.wait([running])
