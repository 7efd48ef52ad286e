"""Read a project as `compose config` interprets it, and check it before anything starts."""

from __future__ import annotations

import asyncio
import os
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

import yaml

from .._core.config import Compose
from .._core.errors import ConfigError, UnsupportedOption, printable, suggestion
from .._core.events import log
from .._core.programs import ProgramFailed, run_program
from .documents import References, check_text
from .trust import Folders, Outside, Table, outside, reaching_the_host

_FILE_NAMES = ("compose.yaml", "compose.yml", "docker-compose.yaml", "docker-compose.yml")
_MAIN_NAMES = ("main", "default", "client")
_SECTIONS = ("name", "version", "services", "networks", "volumes", "secrets", "configs")
# Each runs something that no label, policy or clean-up of ours would cover.
_UNMANAGED = ("provider", "models", "pre_start")
# Variables and env files can multiply a project's size too, and only Compose can expand those.
_MAX_COMPOSE_MEMORY = 512 * 1024 * 1024
# Compose quotes any text that looks like one of these. PyYAML knows more, such as dates.
_PLAIN_SCALARS = {
    "null": "null",
    "bool": "true|false",
    "int": "-?(0|[1-9][0-9]{0,19})",
    "float": r"-?[0-9]+(\.[0-9]+)?e[-+][0-9]+|-?[0-9]+\.[0-9]+",
}


@dataclass(frozen=True)
class Model:
    table: Table
    main: str


async def read_model(program: Path, compose: Compose, name: str, timeout: float) -> Model:
    files = [_file_at(path) for path in compose.files]
    folder = compose._folder()
    folders = Folders(folder, compose.readable)
    if missing := [path for path in compose.readable if not os.path.exists(path)]:
        raise ConfigError(f"There is no folder or file at {missing[0]}. Check `readable`.")
    if not compose.trust:
        references = References(folders, compose.variables)
        await asyncio.to_thread(references.scan_project, files, folder)
        linked = [file for file in files if file.is_symlink() and not folders.may_read(file)]
        links = [outside(f"{file}, a link that leads") for file in linked]
        _refuse_untrusted([*references.findings, *links])
    args = ["--project-name", name, "--project-directory", str(folder)]
    args += [f"--file={file}" for file in files]
    try:
        # Its whole environment is `variables`, so there is nothing else to interpolate.
        text, warnings = await run_program(
            [program, *args, "config"],
            compose.variables,
            timeout,
            cwd=folder,
            max_memory=None if compose.trust else _MAX_COMPOSE_MEMORY,
        )
        if not compose.trust:
            await asyncio.to_thread(check_text, files[0], text)
        table = await asyncio.to_thread(_parse_config, text)
    except (ProgramFailed, yaml.YAMLError) as error:
        raise ConfigError(f"Compose could not read {files[0]}: {error}. Mend the file.") from None
    if not table.get("services"):
        raise ConfigError(f"{files[0]} has no services. Add one, or enable its profile.")
    if unset := sorted(set(re.findall(r'(\w+)\\?" variable is not set', warnings))):
        log.warning("%s takes %s as blank. Set them in `variables`.", files[0], ", ".join(unset))
    for service in table["services"].values():
        # An optional dependency may be in a profile that is off.
        for absent in service.get("depends_on", {}).keys() - table["services"].keys():
            del service["depends_on"][absent]
        # The engine's default bridge would let in other tools' containers.
        if service.get("network_mode") in ("bridge", "default"):
            del service["network_mode"]
            service["networks"] = {"default": None}
            table.setdefault("networks", {}).setdefault("default", {})
    if unhonoured := list(_cannot_be_honoured(table, compose)):
        raise UnsupportedOption(
            f"These keys of {files[0]} cannot be honoured:{_listed(unhonoured)}\nRemove them.",
            "compose",
        )
    if not compose.trust:
        _refuse_untrusted(await asyncio.to_thread(list, reaching_the_host(table, folders)))
    return Model(table, choose_main(table["services"], compose.main))


def _file_at(path: Path) -> Path:
    candidates = [path / name for name in _FILE_NAMES] if path.is_dir() else [path]
    for candidate in candidates:
        if candidate.is_file():
            return candidate
    raise ConfigError(f"There is no Compose file at {path}. Check `compose`.")


def _listed(lines: Iterable[str]) -> str:
    return "".join(f"\n  {printable(line, 300)}" for line in list(dict.fromkeys(lines))[:50])


def _refuse_untrusted(findings: list[str]) -> None:
    if not findings:
        return
    advice = "Remove these, or pass Compose(..., trust=True) if you would run it as root yourself."
    if has_paths := any(isinstance(finding, Outside) for finding in findings):
        advice += " To let it only read a folder, name that in Compose(..., readable=[...])."
    problem = f"This Compose project reaches the host, so nothing was started:{_listed(findings)}"
    error = UnsupportedOption(f"{problem}\n{advice}", "compose")
    error.problem, error.allowed_by = problem, ("trust", "readable") if has_paths else ("trust",)
    raise error


def _cannot_be_honoured(table: Table, compose: Compose) -> Iterator[str]:
    yield from (key for key in table if key not in _SECTIONS and not key.startswith("x-"))
    for name, service in table["services"].items():
        yield from (f"services.{name}.{key}" for key in _UNMANAGED if service.get(key))
        if {service.get("scale", 1), service.get("deploy", {}).get("replicas", 1)} != {1}:
            yield f"services.{name}: scale or replicas other than 1"
    for kind in ("secrets", "configs"):
        for name, entry in table.get(kind, {}).items():
            if entry.get("environment") not in (None, *compose.variables):
                yield f"{kind}.{name}.environment, which is not in `variables`"


def choose_main(services: Table, chosen: str | None) -> str:
    if chosen is not None:
        if chosen not in services:
            hint = suggestion(chosen, list(services))
            raise ConfigError(f"The project has no service {chosen!r}. {hint}")
        return chosen
    marked = [name for name, s in services.items() if str(s.get("x-default")).lower() == "true"]
    conventional = [name for name in _MAIN_NAMES if name in services][:1]
    candidates = marked or conventional or list(services)
    if len(candidates) > 1:
        raise ConfigError(
            f"Any of {', '.join(candidates)} could be the main service. "
            "Pass Compose(..., main=...), or give just one `x-default: true`."
        )
    return candidates[0]


class _Loader(yaml.CSafeLoader):
    yaml_implicit_resolvers = {  # noqa: RUF012
        None: [
            (f"tag:yaml.org,2002:{k}", re.compile(rf"({v})\Z")) for k, v in _PLAIN_SCALARS.items()
        ]
    }


def _parse_config(text: str) -> Table:
    """Read the YAML that `compose config` prints, as its JSON drops `x-` keys and some zeros.

    Compose escapes each dollar sign, so that its output can be read again.
    """
    return dict(yaml.load(text.replace("$$", "$"), _Loader))
