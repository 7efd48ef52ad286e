"""Finding and running Compose."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from .._core.errors import ToolMissing, printable
from .._core.programs import ProgramFailed, run_program
from .._images.settings import extra_plugin_folders, settings_folder

_PLUGIN_FOLDERS = ("/usr/local/lib", "/usr/local/libexec", "/usr/lib", "/usr/libexec")
_VERSION_TIMEOUT = 60.0
_INSTALL = (
    "Install Compose v2 or newer, as Docker's plugin (the package docker-compose-plugin) "
    "or as `docker-compose` on PATH."
)

_versions: dict[tuple[Path, int], str] = {}


def docker_plugins(name: str) -> Iterator[Path]:
    """In the order in which the `docker` command looks for them."""
    usual = [settings_folder(), *(Path(folder, "docker") for folder in _PLUGIN_FOLDERS)]
    folders = [*extra_plugin_folders(), *(folder / "cli-plugins" for folder in usual)]
    return _programs(folder / f"docker-{name}" for folder in folders)


def _programs(paths: Iterator[Path]) -> Iterator[Path]:
    return (path.absolute() for path in paths if os.access(path, os.X_OK) and path.is_file())


@dataclass(frozen=True)
class Program:
    path: Path

    @classmethod
    async def find(cls) -> Program:
        """The plugin is run directly, so that it needs none of the harness's variables."""
        on_path = _programs(Path(folder, "docker-compose") for folder in os.get_exec_path())
        problem = "Compose was not found."
        for path in (*docker_plugins("compose"), *on_path):
            try:
                version = await cls(path)._version()
            except ProgramFailed as error:
                problem = f"{path} does not run: {error}."
                continue
            # A build without a version calls itself "dev".
            if not re.match(r"v?[01]\.", version):
                return cls(path)
            problem = f"{path} is Compose v1 ({printable(version, 40)}), which is too old."
        raise ToolMissing(f"{problem} {_INSTALL}", "compose")

    async def _version(self) -> str:
        key = (self.path, self.path.stat().st_mtime_ns)
        if key not in _versions:
            printed, _ = await self.run(["version", "--short"], os.environ, _VERSION_TIMEOUT)
            _versions[key] = printed.strip()
        return _versions[key]

    async def run(
        self,
        args: Sequence[str],
        env: Mapping[str, str],
        timeout: float | None,
        input: str = "",
        cwd: Path = Path("/"),
        max_memory: int | None = None,
    ) -> tuple[str, str]:
        return await run_program([self.path, *args], env, timeout, input, cwd, max_memory)
