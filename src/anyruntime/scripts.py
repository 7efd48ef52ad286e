"""PEP 723 scripts in any sandbox, with dependencies from the cache that `anyruntime.mcp` uses."""

from __future__ import annotations

import hashlib
import os
import re
from collections.abc import Mapping, Sequence
from typing import Any

from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet

from ._core import arguments
from ._core.arguments import MAX_OUTPUT, Data, Seconds, StrPath
from ._core.errors import ConfigError, WrongType, printable
from ._core.requests import OnOutput
from ._core.results import Result
from ._core.runtime import Runtime, User
from ._core.toml import parse_toml
from ._install.environments import ensure
from ._install.progress import installing
from ._install.sources import InstallSpec, file_of
from ._install.target import FIND_FOLDER, in_folder

__all__ = ["prepare_script", "run_script"]

# A script may hold a grader's answers, so only its user can read it.
_KEEP = f"""{FIND_FOLDER}
umask 077
script=$folder/scripts/$3.py
mkdir -p "$folder/scripts" && cat >"$script.$4" && mv "$script.$4" "$script" && printf %s "$script"
"""
_ACTIVATE = """
import os, sys
folder = os.path.dirname(sys.executable)
path = os.pathsep.join((folder, os.environ.get("PATH", os.defpath)))
os.environ.update(VIRTUAL_ENV=os.path.dirname(folder), PATH=path)
os.execv(sys.executable, [sys.executable, "-I", *sys.argv[1:]])
"""


async def prepare_script(
    rt: Runtime,
    text: str,
    *,
    activate: bool = True,
    refresh: bool = False,
    timeout: Seconds | None = 600,
) -> list[str]:
    """Put a script and its dependencies in the sandbox, and return the argv that runs it.

    With `activate`, its children find its environment first on PATH. Raises InstallFailed.
    """
    if not isinstance(text, str):
        raise WrongType(f"A script is its text, not {type(text).__name__}. Read its file first.")
    name = hashlib.sha256(arguments.encoded(text, "The script")).hexdigest()[:32]
    spec = _spec(text)
    async with installing(spec.label, timeout):
        python = (await ensure(rt, spec, refresh)).python
        path = await in_folder(rt, _KEEP, name, os.urandom(4).hex(), input=text)
    return [python, "-I", "-c", _ACTIVATE, path] if activate else [python, "-I", path]


async def run_script(
    rt: Runtime,
    text: str,
    args: Sequence[StrPath] = (),
    *,
    activate: bool = True,
    input: Data | str | None = None,
    cwd: StrPath | None = None,
    env: Mapping[str, str] | None = None,
    user: User | None = None,
    timeout: Seconds | None = None,
    max_output: int | None = MAX_OUTPUT,
    check: bool = False,
    merge_stderr: bool = False,
    on_output: OnOutput | None = None,
    timeout_grace: Seconds | None = None,
) -> Result:
    """Call `prepare_script`, then `Runtime.run`. `timeout` covers the script alone."""
    if isinstance(args, str):
        raise WrongType("args must be a list such as ['--fast'], not text.")
    rt = rt.bind(user=user)
    argv = [*await prepare_script(rt, text, activate=activate), *args]
    # A backend may have overridden `run` before it had these, so they are passed only if set.
    newer: dict[str, Any] = {
        "merge_stderr": merge_stderr,
        "on_output": on_output,
        "timeout_grace": timeout_grace,
    }
    return await rt.run(
        argv,
        input=input,
        cwd=cwd,
        env=env,
        timeout=timeout,
        max_output=max_output,
        check=check,
        **{name: value for name, value in newer.items() if value not in (None, False)},
    )


def _block(text: str) -> list[str]:
    """Return the lines of the metadata, each without its leading "# "."""
    lines = [line.rstrip() for line in re.split(r"\r\n?|\n", text.removeprefix("\ufeff"))]
    starts = [n for n, line in enumerate(lines) if re.fullmatch(r"(?i)\s*#\s*///\s*script", line)]
    if not starts:
        return []
    end = None
    for number in range(starts[0] + 1, len(lines)):
        if not lines[number].startswith("#"):
            break
        if re.fullmatch(r"#\s*///", lines[number]):
            end = number
    if end is None or len(starts) > 1:
        raise ConfigError(
            "A script may have one '# /// script' block. Each of its lines must begin with '#', "
            "not indented, and the last must be '# ///'."
        )
    return [line[1:].removeprefix(" ") for line in lines[starts[0] + 1 : end]]


def _spec(text: str) -> InstallSpec:
    block = _block(text)
    try:
        metadata = parse_toml("\n".join(block))
        if unknown := sorted(metadata.keys() - {"dependencies", "requires-python", "tool"}):
            raise ValueError(f"it has the unknown key {unknown[0]!r}")
        dependencies, python = metadata.get("dependencies", []), metadata.get("requires-python", "")
        if not isinstance(dependencies, list) or not isinstance(python, str):
            raise ValueError("dependencies must be a list, and requires-python text")
        requirements = [Requirement(dependency) for dependency in dependencies]
        names = [requirement.name for requirement in requirements]
        if "sources" in metadata.get("tool", {}).get("uv", {}) or any(map(file_of, requirements)):
            raise ValueError("tool.uv.sources and file: URLs work only in a project")
        SpecifierSet(python)
    except (ValueError, TypeError, AttributeError) as error:
        reason = printable(str(error).partition("\n")[0], 300)
        raise ConfigError(f"The script's metadata is not valid: {reason}. Mend it.") from None
    return InstallSpec(
        label=f"a script that needs {printable(', '.join(names), 100) or 'nothing'}",
        requires_python=python,
        script_metadata="\n".join(block) if names else "",
    )
