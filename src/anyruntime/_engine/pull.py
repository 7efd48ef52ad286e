"""Pulling an image, and saying what a failure means."""

from __future__ import annotations

import logging
import re
import time
from typing import Any

import tenacity

from .._core.errors import AuthError, SandboxError, StartFailed, printable
from .._images.credentials import Login, registry_of
from .client import Engine, EngineError, is_gateway_error, messages

progress = logging.getLogger("anyruntime.progress")

_PROGRESS_INTERVAL = 1.0
_ATTEMPTS = 4
_WAIT = tenacity.wait_exponential(multiplier=0.5) + tenacity.wait_random(0, 0.25)

# The engine has only text for these, and quotes the image's name in it. A name holds no space,
# so each phrase holds one, and none can begin inside a name.
_REJECTED_LOGIN = re.compile(
    r"(^| )unauthorized: |401 Unauthorized|authentication required|no basic auth"
    r"|invalid username/password|incorrect username or password",
    re.IGNORECASE,
)
_RATE_LIMIT = re.compile(r"(^| )toomanyrequests: |429 Too Many")
_CERTIFICATE = re.compile(r"(^| )x509: |gave HTTP response to HTTPS client")
_NETWORK_FAULT = re.compile(
    r"connection (refused|reset|timed out)|no such host|no route to host|network is unreachable"
    r"|server misbehaving|failure in name resolution|i/o timeout|handshake timeout|broken pipe"
    r"|deadline exceeded|Timeout exceeded|unexpected EOF|: EOF|short read|stream error"
    r"|dial tcp|sent GOAWAY|\b5\d\d (Internal Server|Bad Gateway|Service Un|Gateway Time)"
)
_NO_SUCH_PLATFORM = re.compile(
    "no matching manifest|no match for platform|does not (match|provide) the specified platform"
    "|no image found in (manifest list|image index)"
)


def command_for(engine: Engine, words: str) -> str:
    return f"`{engine.endpoint.product.lower()} {words}`"


def _is_transient(error: BaseException) -> bool:
    if not isinstance(error, EngineError):
        return False
    # The engine's own 500 is its status for every failure, so only a proxy's status says more.
    return is_gateway_error(error) or bool(_NETWORK_FAULT.search(str(error)))


async def pull(engine: Engine, name: str, platform: str | None, login: Login | None) -> None:
    """A network fault is tried again. The engine keeps the layers that it has finished."""
    repository, tag = split_tag(name)
    query = {"fromImage": repository, "tag": tag, **({"platform": platform} if platform else {})}
    headers = {"X-Registry-Auth": login.header()} if login else {}
    retrying = tenacity.AsyncRetrying(
        retry=tenacity.retry_if_exception(_is_transient),
        stop=tenacity.stop_after_attempt(_ATTEMPTS),
        wait=_WAIT,
        before_sleep=lambda _: progress.info("Pulling %s again, after a network fault", name),
        reraise=True,
    )
    progress.info("Pulling %s", name)
    try:
        await retrying(_pull_once, engine, name, query, headers)
    except EngineError as error:
        raise explain_failure(engine, name, error) from None
    progress.info("Pulled %s", name)


def split_tag(name: str) -> tuple[str, str]:
    """The second part is the digest if there is one. With neither, the engine pulls every tag."""
    tagged, _, digest = name.partition("@")
    repository, _, tag = tagged.rpartition(":")
    if not repository or "/" in tag:
        repository, tag = tagged, "latest"
    return repository, digest or tag


async def _pull_once(
    engine: Engine, name: str, query: dict[str, str], headers: dict[str, str]
) -> None:
    tally = _Tally(name)
    async with engine.exchange("POST", "/images/create", query, None, headers) as response:
        async for message in messages(response):
            tally.add(message)


def explain_failure(engine: Engine, name: str, error: EngineError) -> SandboxError:
    reason, registry = str(error), registry_of(name)
    failure = f"The image {name} could not be pulled: {reason}."
    log_in = command_for(engine, f"login {registry}".removesuffix(" docker.io"))
    if _is_transient(error):
        return StartFailed(
            f"{failure} That is a network fault between the engine and {registry}, and it lasted "
            f"for {_ATTEMPTS} attempts. Check that the registry is up and the engine can reach it."
        )
    if _RATE_LIMIT.search(reason):
        return StartFailed(f"{failure} That is its rate limit. Wait, use a mirror or run {log_in}.")
    if _REJECTED_LOGIN.search(reason):
        return AuthError(f"{failure} Run {log_in}.")
    if _CERTIFICATE.search(reason):
        return StartFailed(
            f"{failure} The engine does not trust {registry}. Put its CA in the engine's "
            f"certs.d/{registry}, or list it as an insecure registry."
        )
    if _NO_SUCH_PLATFORM.search(reason):
        return StartFailed(f"{failure} Set `platform` to one that the image has.")
    if "no space left" in reason:
        return StartFailed(f"{failure} Free some of the engine's disk.")
    return StartFailed(f"{failure} Check its name, and run {log_in} if it is private.")


class _Tally:
    def __init__(self, name: str) -> None:
        self._name = name
        self._layers: dict[str, tuple[int, int]] = {}
        self._next_report = 0.0

    def add(self, message: dict[str, Any]) -> None:
        detail = message.get("progressDetail") or {}
        if message.get("status") != "Downloading" or not detail.get("total"):
            return
        self._layers[str(message.get("id"))] = (detail.get("current", 0), detail["total"])
        if time.monotonic() >= self._next_report:
            self._next_report = time.monotonic() + _PROGRESS_INTERVAL
            done, total = (sum(sizes) / 1e6 for sizes in zip(*self._layers.values(), strict=True))
            progress.info("Pulling %s: %.0f of %.0f MB", printable(self._name), done, total)
