"""Giving Compose a finished model and an engine, and nothing else of the harness's."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass

from .._engine.endpoint import Endpoint
from .program import Program
from .trust import Table

# Compose reads JSON as YAML, which takes neither these characters nor escaped surrogate pairs.
_NOT_PLAIN_IN_YAML = re.compile("[\x7f-\x9f\u2028\u2029\ufeff\ufffe\uffff]")
_NO_SETTINGS = "/nonexistent"
_PASSED_ON = ("PATH", "HOME", "TMPDIR", "DOCKER_CONFIG", "SSH_AUTH_SOCK", "XDG_RUNTIME_DIR")


@dataclass(frozen=True)
class Driver:
    program: Program
    endpoint: Endpoint
    project: str
    variables: Mapping[str, str]
    gives_proxies: bool
    """Whether services get the proxies of Docker's settings, which may hold a password."""

    async def run(self, table: Table, *args: str, timeout: float | None = None) -> None:
        sources = [*table.get("secrets", {}).values(), *table.get("configs", {}).values()]
        named = [source["environment"] for source in sources if "environment" in source]
        env = {name: self.variables[name] for name in named}
        env |= {name: os.environ[name] for name in _PASSED_ON if name in os.environ}
        if not self.gives_proxies and "build" not in args:  # Compose would add them by itself.
            env["DOCKER_CONFIG"] = _NO_SETTINGS
        env["DOCKER_HOST"] = self.endpoint.host
        if self.endpoint.tls_folder is not None:
            env["DOCKER_CERT_PATH"] = self.endpoint.tls_folder
            env["DOCKER_TLS_VERIFY" if self.endpoint.verify else "DOCKER_TLS"] = "1"
        options = ["--ansi=never", f"--env-file={os.devnull}", "--file=-"]
        text = json.dumps(_escaped(table), ensure_ascii=False)
        text = _NOT_PLAIN_IN_YAML.sub(lambda match: f"\\u{ord(match[0]):04x}", text)
        await self.program.run(
            [*options, f"--project-name={self.project}", *args], env, timeout, text
        )


def _escaped(value: object) -> object:
    """Compose interpolates values, and leaves keys alone."""
    if isinstance(value, dict):
        return {key: _escaped(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_escaped(item) for item in value]
    return value.replace("$", "$$") if isinstance(value, str) else value
