"""Find and run Compose."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from .._core.errors import ToolMissing, printable
from .._core.programs import ProgramFailed, run_program
from .._engine.endpoint import Endpoint
from .._images.settings import extra_plugin_folders, settings_folder

_PLUGIN_FOLDERS = ("/usr/local/lib", "/usr/local/libexec", "/usr/lib", "/usr/libexec")
_VERSION_TIMEOUT = 60.0
_INSTALL = (
    "Install Compose v2 or newer, as Docker's plugin (the package docker-compose-plugin) "
    "or as `docker-compose` on PATH."
)
# Compose reads JSON as YAML, which takes neither these characters nor escaped surrogate pairs.
_NOT_PLAIN_IN_YAML = re.compile("[\x7f-\x9f\u2028\u2029\ufeff\ufffe\uffff]")
_NO_SETTINGS = "/nonexistent"
_PASSED_ON = ("PATH", "HOME", "TMPDIR", "DOCKER_CONFIG", "SSH_AUTH_SOCK", "XDG_RUNTIME_DIR")

_versions: dict[tuple[Path, int], str] = {}


def docker_plugins(name: str) -> Iterator[Path]:
    """Yield the plugins of this name, in the order in which the `docker` command looks."""
    usual = [settings_folder(), *(Path(folder, "docker") for folder in _PLUGIN_FOLDERS)]
    folders = [*extra_plugin_folders(), *(folder / "cli-plugins" for folder in usual)]
    return _programs(folder / f"docker-{name}" for folder in folders)


def _programs(paths: Iterator[Path]) -> Iterator[Path]:
    return (path.absolute() for path in paths if os.access(path, os.X_OK) and path.is_file())


async def find_compose() -> Path:
    """The plugin is run directly, so that it needs none of the harness's variables."""
    on_path = _programs(Path(folder, "docker-compose") for folder in os.get_exec_path())
    problem = "Compose was not found."
    for path in (*docker_plugins("compose"), *on_path):
        try:
            version = await _version_of(path)
        except ProgramFailed as error:
            problem = f"{path} does not run: {error}."
            continue
        # A build without a version calls itself "dev".
        if not re.match(r"v?[01]\.", version):
            return path
        problem = f"{path} is Compose v1 ({printable(version, 40)}), which is too old."
    raise ToolMissing(f"{problem} {_INSTALL}", "compose")


async def _version_of(program: Path) -> str:
    key = (program, program.stat().st_mtime_ns)
    if key not in _versions:
        argv = [str(program), "version", "--short"]
        printed, _ = await run_program(argv, os.environ, _VERSION_TIMEOUT)
        _versions[key] = printed.strip()
    return _versions[key]


@dataclass(frozen=True)
class Driver:
    """This gives Compose a finished model and an engine, and nothing else of the harness's."""

    program: Path
    endpoint: Endpoint
    project: str
    variables: Mapping[str, str]
    gives_proxies: bool
    """If it is set, services get the proxies of Docker's settings, which may hold a password."""

    async def run(self, table: dict[str, Any], command: str, timeout: float | None = None) -> None:
        sources = [*table.get("secrets", {}).values(), *table.get("configs", {}).values()]
        named = [source["environment"] for source in sources if "environment" in source]
        env = {name: self.variables[name] for name in named}
        env |= {name: os.environ[name] for name in _PASSED_ON if name in os.environ}
        if not self.gives_proxies and command != "build":  # Compose would add them by itself.
            env["DOCKER_CONFIG"] = _NO_SETTINGS
        env["DOCKER_HOST"] = self.endpoint.host
        if self.endpoint.tls_folder is not None:
            env["DOCKER_CERT_PATH"] = self.endpoint.tls_folder
            env["DOCKER_TLS_VERIFY" if self.endpoint.verify else "DOCKER_TLS"] = "1"
        options = ["--ansi=never", f"--env-file={os.devnull}", "--file=-"]
        options.append(f"--project-name={self.project}")
        text = json.dumps(_escaped(table), ensure_ascii=False)
        text = _NOT_PLAIN_IN_YAML.sub(lambda match: f"\\u{ord(match[0]):04x}", text)
        await run_program([self.program, *options, command], env, timeout, text)


def _escaped(value: object) -> object:
    """Compose interpolates values, and leaves keys alone."""
    if isinstance(value, dict):
        return {key: _escaped(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_escaped(item) for item in value]
    return value.replace("$", "$$") if isinstance(value, str) else value
