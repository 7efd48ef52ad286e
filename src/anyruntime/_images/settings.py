"""Read the settings and the logins of the `docker` command, from its config.json and its variables.

The Docker SDK's own lookup cannot stop a credential helper that hangs, nor say which one failed.
"""

from __future__ import annotations

import base64
import json
import os
import re
import shutil
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

from .._core.container_options import normal_platform
from .._core.errors import AuthError, BackendUnavailable, ConfigError, printable
from .._core.programs import ProgramFailed, run_program

T = TypeVar("T", dict[str, Any], list[Any], str)

_PROXY_KINDS = ("http", "https", "ftp", "all", "no")
HUB_NAMES = ("docker.io", "index.docker.io", "registry-1.docker.io")
_HUB_KEY = "https://index.docker.io/v1/"
_NOT_FOUND = "credentials not found in native keychain"
_TOKEN_USER = "<token>"


def settings_folder() -> Path:
    return Path(os.environ.get("DOCKER_CONFIG") or os.path.expanduser("~/.docker")).absolute()


def read_json(path: Path) -> dict[str, Any]:
    """A missing or empty file is an empty table."""
    try:
        return dict(json.loads(path.read_text("utf-8-sig").strip() or "{}"))
    except (FileNotFoundError, NotADirectoryError):
        return {}
    except (OSError, ValueError, TypeError) as error:
        raise BackendUnavailable(
            f"Docker's settings in {path} cannot be read: {error}. "
            "Mend it, or point DOCKER_CONFIG at another folder."
        ) from None


def read_settings() -> dict[str, Any]:
    """Like the `docker` command, this does without a file that only another user may read."""
    path = settings_folder() / "config.json"
    return read_json(path) if os.access(path, os.R_OK) else {}


def field_of(table: object, name: str, kind: type[T]) -> T:
    """Docker ignores letter case in the names of settings. One that is not there is empty."""
    entries = table.items() if isinstance(table, dict) else ()
    found = (value for key, value in entries if key.lower() == name.lower())
    return next((value for value in found if isinstance(value, kind)), kind())


def configured_proxies(host: str) -> dict[str, str]:
    """Return the proxy variables that `docker` gives to builds and containers on this engine."""
    by_host = field_of(read_settings(), "proxies", dict)
    chosen = by_host.get(host, by_host.get("default"))
    return {
        name: value
        for kind in _PROXY_KINDS
        if (value := field_of(chosen, f"{kind}Proxy", str))
        for name in (f"{kind}_proxy", f"{kind}_proxy".upper())
    }


def extra_plugin_folders() -> list[Path]:
    return [Path(str(folder)) for folder in field_of(read_settings(), "cliPluginsExtraDirs", list)]


def default_platform() -> str | None:
    text = os.environ.get("DOCKER_DEFAULT_PLATFORM", "").strip().lower()
    try:
        return None if text in ("", "linux") else normal_platform(text)
    except ValueError as error:
        raise ConfigError(f"Invalid DOCKER_DEFAULT_PLATFORM: {error}.") from None


@dataclass(frozen=True)
class Login:
    server: str
    username: str
    """It is empty if the secret is an identity token."""
    secret: str = field(repr=False)

    def header(self) -> str:
        """Return the value of the header X-Registry-Auth."""
        fields = {"serveraddress": self.server, "username": self.username}
        fields["password" if self.username else "identitytoken"] = self.secret
        return base64.urlsafe_b64encode(json.dumps(fields).encode()).decode()


def registry_of(image: str) -> str:
    first, slash, _ = image.partition("/")
    is_host = slash and (re.search("[.:A-Z]", first) or first == "localhost")
    return first if is_host else HUB_NAMES[0]


def _key(address: str) -> str:
    """Older versions of Docker stored a whole URL for each registry, as all do for Docker Hub."""
    host = re.sub(r"^https?://", "", address.strip()).partition("/")[0]
    return _HUB_KEY if host in HUB_NAMES else host


async def find_login(registry: str, timeout: float) -> Login | None:
    """Return the login, or raise AuthError if it is unreadable. `timeout` bounds a helper."""
    settings, server = read_settings(), _key(registry)
    helpers = {_key(key): name for key, name in field_of(settings, "credHelpers", dict).items()}
    helper = helpers.get(server, field_of(settings, "credsStore", str))
    if helper and (login := await _ask_helper(f"docker-credential-{helper}", server, timeout)):
        return login
    auths = field_of(settings, "auths", dict)
    entry = auths.get(server) or {_key(key): entry for key, entry in auths.items()}.get(server)
    if token := field_of(entry, "identitytoken", str):
        return Login(server, "", token)
    username, password = field_of(entry, "username", str), field_of(entry, "password", str)
    if encoded := field_of(entry, "auth", str):
        try:
            username, password = base64.b64decode(encoded).decode().split(":", 1)
        except ValueError:
            raise AuthError(
                f"The login for {printable(registry)} in {settings_folder() / 'config.json'} is "
                "damaged. Run `docker login` again."
            ) from None
    return Login(server, username, password) if username else None


async def _ask_helper(helper: str, server: str, timeout: float) -> Login | None:
    def failure(what: str) -> AuthError:
        return AuthError(
            f"The credential helper {printable(helper)} {what}. Mend it, or take it out of "
            f"`credsStore` or `credHelpers` in {settings_folder() / 'config.json'}."
        )

    if not (program := shutil.which(helper)):
        raise failure("is not on PATH")
    try:
        printed, _ = await run_program(
            [os.path.abspath(program), "get"], os.environ, timeout, server
        )
    except ProgramFailed as error:
        if _NOT_FOUND in str(error):
            return None
        if '"secret"' in str(error).lower():
            raise failure("printed a login, but failed") from None
        raise failure(
            f"gave no login for {printable(server)}: {str(error) or 'it failed'}"
        ) from None
    try:
        answer = json.loads(printed)
    except ValueError:  # What it printed is not quoted, as it may hold the secret.
        raise failure("did not answer with JSON") from None
    username, secret = field_of(answer, "Username", str), field_of(answer, "Secret", str)
    return Login(server, "" if username == _TOKEN_USER else username, secret) if secret else None
