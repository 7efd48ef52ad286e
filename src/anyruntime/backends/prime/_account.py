"""Credentials, and the one SDK client that all of an event loop's sandboxes share."""

from __future__ import annotations

import asyncio
import fcntl
import hashlib
import logging
import os
import re
import struct
import time
from collections.abc import Awaitable
from dataclasses import dataclass, field
from typing import Self, TypeVar

import httpx
import platformdirs
from prime_sandboxes import (
    APIError,
    AsyncSandboxClient,
    CommandResponse,
    PaymentRequiredError,
    UnauthorizedError,
)
from prime_sandboxes.core import Config

from ..errors import AuthError, BackendUnavailable, PaymentRequired, printable, without_login
from ..utils import SharedClient, in_thread, retrying, silent_at_most, unless_status
from ._config import PrimeConfig
from ._poller import Poller
from ._programs import SAFE_ENV

T = TypeVar("T")

# Without a handler, Python prints the SDK's warnings in a program that has not set up logging.
logging.getLogger("prime_sandboxes").addHandler(logging.NullHandler())

# The SDK's errors have two base classes. A reply that it cannot read raises a ValueError.
SDK_ERRORS = (APIError, RuntimeError, ValueError)
_LOG_IN = "Run `prime login`, or set PRIME_API_KEY"
_TIME = struct.Struct("d")


@dataclass(frozen=True)
class Credentials:
    url: str
    key: str = field(repr=False)
    team: str | None

    @classmethod
    def resolve(cls, config: PrimeConfig) -> Credentials:
        try:
            settings = Config()
            key = (config.api_key or settings.api_key or "").strip()
            found = cls(settings.base_url, key, config.team_id or settings.team_id)
        except (ValueError, OSError, AttributeError) as error:
            raise AuthError(
                f"Prime's settings cannot be read: {printable(str(error), 300)}. "
                "Check PRIME_CONTEXT and the files in ~/.prime, or run `prime login`."
            ) from None
        if not key:
            is_unread = not settings.config and settings.config_file.exists()
            cause = (
                f": {settings.config_file} is empty, or is not plain JSON with no byte-order mark"
            )
            raise AuthError(f"There is no Prime API key{cause if is_unread else ''}. {_LOG_IN}.")
        if not re.fullmatch(r"[!-~]+", key):
            raise AuthError(f"The Prime API key holds a space or a stray character. {_LOG_IN}.")
        return found

    @property
    def endpoint(self) -> str:
        return printable(without_login(self.url), 300)


class PlatformError(BackendUnavailable):
    """`status` is that of the platform's refusal, or None if no answer came."""

    def __init__(self, message: str, status: int | None = None, reason: str = "") -> None:
        super().__init__(message)
        self.status, self.reason = status, reason


# The SDK repeats a request for a 502 to 504 or a 429, but not for a 500.
repeated_on_500 = retrying(lambda e: getattr(e, "status", 0) == 500, attempts=4, pause=0.2).wraps


class _Client(AsyncSandboxClient):
    async def execute_command(
        self,
        sandbox_id: str,
        command: str,
        working_dir: str | None = None,
        env: dict[str, str] | None = None,
        timeout: int | None = None,
        user: str | None = None,
    ) -> CommandResponse:
        """A job's launch comes through here, and runs `mkdir`, `nohup` and `sh` as root."""
        env = SAFE_ENV if env is None else env
        return await super().execute_command(sandbox_id, command, working_dir, env, timeout, user)


def _new_client(key: str) -> AsyncSandboxClient:
    """Make the SDK's client with no cap on its connections. It caps its requests anyway.

    httpcore never frees a connection whose request was cancelled before it used it. With a cap,
    enough of those would leave every later request waiting, even a delete.
    """
    client = _Client(key)
    capped = client.client.client
    client.client.client = httpx.AsyncClient(
        headers=capped.headers,
        timeout=capped.timeout,
        follow_redirects=capped.follow_redirects,
        limits=httpx.Limits(max_connections=None, max_keepalive_connections=20),
    )
    return client


class Account(SharedClient[Credentials]):
    _first_process: int | None = None

    def __init__(self, credentials: Credentials) -> None:
        super().__init__(credentials)
        self.credentials = credentials
        self.pacer = _Pacer(f"{credentials.url} {credentials.key}")

    @classmethod
    async def acquire(cls, key: Credentials) -> Self:
        cls._first_process = cls._first_process or os.getpid()
        if cls._first_process != os.getpid():
            raise BackendUnavailable(
                "Prime's SDK hangs in a fork of a process that has used it, as its threads are "
                'not copied. Start workers with multiprocessing\'s "spawn" or "forkserver".'
            )
        return await super().acquire(key)

    async def _open(self) -> None:
        try:
            self.client = await in_thread(_new_client, self.credentials.key)
        except (ValueError, OSError, ImportError) as error:
            raise BackendUnavailable(
                f"Prime's SDK could not make a client: {self.redact(error)}. "
                "Check the proxy and certificate variables."
            ) from None
        self.client.client.base_url = self.credentials.url
        self.poller = Poller(self.client)

    async def _close(self) -> None:
        await self.poller.close()
        await self.client.aclose()

    async def call(self, action: str, request: Awaitable[T], seconds: float) -> T:
        """Await a request to the platform once, with a deadline, and translate its errors."""
        try:
            async with silent_at_most(seconds):
                return await request
        except TimeoutError:
            raise self._failure(action, f"no answer came in {seconds:g} s", None) from None
        except SDK_ERRORS as error:
            self.raise_if_denied(error)
            status = re.match(r"HTTP (\d{3})", reason := self.redact(error))
            raise self._failure(action, reason, int(status[1]) if status else None) from None

    async def call_if_exists(self, action: str, request: Awaitable[T], seconds: float) -> T | None:
        """Act like `call`, but return None if there is no such object."""
        return await unless_status(404, self.call(action, request, seconds))

    def raise_if_denied(self, error: BaseException) -> None:
        endpoint = self.credentials.endpoint
        if isinstance(error, UnauthorizedError):
            raise AuthError(f"Prime at {endpoint} rejected the API key. {_LOG_IN}.") from None
        if isinstance(error, PaymentRequiredError):
            raise PaymentRequired(
                f"Prime at {endpoint} took the API key, but the account is unpaid. "
                "Add credit in its billing settings."
            ) from None
        if str(error).startswith("HTTP 403"):
            raise AuthError(
                f"Prime at {endpoint} does not let this key do that ({self.redact(error)}). "
                "Check its `sandbox` scope, and the team in `team_id` or PRIME_TEAM_ID."
            ) from None

    def redact(self, error: object) -> str:
        text = str(error).replace(self.credentials.key, "<key>")
        text = text.replace(self.credentials.url, self.credentials.endpoint)
        return printable(text[:500] or type(error).__name__).rstrip(".")

    def _failure(self, action: str, reason: str, status: int | None) -> PlatformError:
        advice = "Try again later."
        if status is None:
            advice = "It is unreachable: check the network, and PRIME_API_BASE_URL if you set it."
        elif status == 429:
            advice = "Slow down, with `creates_per_min` if you start many sandboxes."
        elif status < 500:
            advice = "Check the config against its reason."
        message = f"Prime at {self.credentials.endpoint} could not {action}: {reason}. {advice}"
        return PlatformError(message, status, reason)


class _Pacer:
    """Spaces out creates, across all of one user's processes on this machine.

    No turn is booked ahead, so a caller that is cancelled or killed delays nobody.
    """

    def __init__(self, account: str) -> None:
        name = hashlib.sha256(account.encode()).hexdigest()[:32]
        self._path = platformdirs.user_cache_path("anyruntime") / "prime-creates" / name
        self._queue = asyncio.Lock()

    async def wait_for_turn(self, per_minute: float) -> None:
        async with self._queue:
            try:
                while wait := await in_thread(self._take_turn, 60 / per_minute):
                    await asyncio.sleep(wait)
            except OSError as error:
                raise BackendUnavailable(
                    f"`creates_per_min` cannot keep its count in {self._path}: {error.strerror}. "
                    "Set XDG_CACHE_HOME to a folder that can be written."
                ) from None

    def _take_turn(self, interval: float) -> float:
        """Take the turn and return 0, or return how long to wait before asking again."""
        self._path.parent.mkdir(parents=True, exist_ok=True)
        with open(os.open(self._path, os.O_RDWR | os.O_CREAT, 0o600), "r+b", buffering=0) as file:
            fcntl.lockf(file, fcntl.LOCK_EX)  # Unlike flock, it is not handed to a fork.
            last = _TIME.unpack(file.read(_TIME.size).ljust(_TIME.size, b"\0"))[0]
            if 0 <= (passed := time.time() - last) < interval:
                return float(interval - passed)
            os.pwrite(file.fileno(), _TIME.pack(time.time()), 0)
        return 0.0
