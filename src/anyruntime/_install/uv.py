"""Running uv, and saying what its failures mean."""

from __future__ import annotations

import os
import re
import sys
from collections.abc import Mapping
from pathlib import Path

from uv import find_uv_bin

from .._core.errors import InstallFailed
from .._core.programs import ProgramFailed, run_program

# These variables are about the harness's own environment.
_NOT_PASSED_ON = ("VIRTUAL_ENV", "CONDA_PREFIX", "PYTHONPATH", "UV_PROJECT", "UV_LOCKED")
_ADVICE = {
    r"Failed to (fetch|download)|error sending request|network was disabled": (
        "The harness needs its package index until the install is cached; the sandbox never does. "
        "Check its network, or point uv at a mirror."
    ),
    r"no (usable )?wheels|Wheels are|[Bb]uilding .*is disabled|binary distribution|platform": (
        "Dependencies are not built from source. Choose a version with a wheel for that platform, "
        "or build one and give uv its folder in UV_FIND_LINKS, or use another image."
    ),
}


class UvFailed(InstallFailed):
    def __init__(self, message: str, output: str = "") -> None:
        super().__init__(message)
        self.output = output


async def uv(
    action: str,
    *args: str | Path,
    cwd: Path,
    env: Mapping[str, str] = {},
    is_isolated: bool = False,
    advice: str = "Mend what it names.",
) -> tuple[str, str]:
    """Run uv. With `is_isolated`, it has no index or settings, and installs only given files."""
    inherited = {
        name: value
        for name, value in os.environ.items()
        if name not in _NOT_PASSED_ON and not (is_isolated and re.match("UV_(?!CACHE_DIR)", name))
    }
    options = ["--python", sys.executable, "--no-python-downloads", "--color=never"]
    options += ["--no-config", "--no-index", "--offline"] if is_isolated else []
    try:
        return await run_program([find_uv_bin(), *args, *options], {**inherited, **env}, cwd=cwd)
    except ProgramFailed as error:
        output = re.sub(
            r"(?m)^(Using CPython|warning: (The `--pylock`|Requirements file)).*\n", "", str(error)
        )
        flat = " ".join(output.split())
        advice = next((text for sign, text in _ADVICE.items() if re.search(sign, flat)), advice)
        raise UvFailed(f"uv could not {action}. {advice} It said:\n{output}", flat) from None
