"""Pull from a registry, by the OCI distribution specification."""

from __future__ import annotations

import hashlib
import re
import ssl
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import aclosing, asynccontextmanager
from pathlib import Path
from typing import IO, TypeVar

import httpx

from .._core.errors import AuthError, StartFailed, printable
from .._core.tasks import in_turn
from .._core.threads import in_thread
from .._images.pulls import ATTEMPTS, Tally, retrying_pull
from .._images.settings import HUB_NAMES, Login, find_login
from .authorization import Refusal, basic, bearer, parse_challenges
from .documents import BadImage, Descriptor, Manifest, check_digest, parse, verified
from .helper.streams import CHUNK
from .references import DIGEST, Reference
from .sources import Blob, Contents, resolve
from .web import (
    Web,
    certificate_folders,
    is_distrust,
    is_loopback,
    join_url,
    read_document,
    same_origin,
)

T = TypeVar("T")

_HUB_API = "registry-1.docker.io"
_MANIFEST_TYPES = (
    "application/vnd.oci.image.index.v1+json",
    "application/vnd.oci.image.manifest.v1+json",
    "application/vnd.docker.distribution.manifest.list.v2+json",
    "application/vnd.docker.distribution.manifest.v2+json",
)
_PASSING = (408, 500, 502, 503, 504)
_FAULTS = (httpx.TransportError, ssl.SSLError)  # httpx lets some of TLS's own through.


def _is_transient(error: BaseException) -> bool:
    if isinstance(error, Refusal):
        return error.status in _PASSING
    is_lasting = is_distrust(error) or _is_not_tls(error) or _wants_certificate(error)
    return isinstance(error, _FAULTS) and not is_lasting


def _is_not_tls(error: BaseException) -> bool:
    reasons = "WRONG_VERSION_NUMBER|RECORD_LAYER_FAILURE|PACKET_LENGTH_TOO_LONG"
    return isinstance(error, httpx.ConnectError) and bool(re.search(reasons, str(error)))


def _wants_certificate(error: BaseException) -> bool:
    alerts = "ALERT_(CERTIFICATE_|BAD_CERTIFICATE|UNKNOWN_CA)"
    return isinstance(error, _FAULTS) and bool(re.search(alerts, str(error)))


class _Download:
    """This is a layer on its way into a file. It outlasts the connections that break."""

    def __init__(self, layer: Descriptor, file: IO[bytes]) -> None:
        self._layer, self._file = layer, file
        self.restart()

    def restart(self) -> None:
        self._hash = hashlib.new(self._layer.digest.partition(":")[0])
        self.received = self._file.truncate(self._file.seek(0))

    def add(self, chunk: bytes) -> None:
        if self.received + len(chunk) > self._layer.size:
            raise BadImage(f"its layer {self._layer.digest} is larger than its manifest says")
        self._file.write(chunk)
        self._hash.update(chunk)
        self.received += len(chunk)

    def verify(self) -> None:
        check_digest(f"{self._hash.name}:{self._hash.hexdigest()}", self._layer.digest)


class Registry:
    def __init__(self, reference: Reference, timeout: float) -> None:
        self._reference, self._timeout = reference, timeout
        host = _HUB_API if reference.place in HUB_NAMES else reference.place
        self._base = join_url(httpx.URL(), f"https://{host}/v2/{reference.repository}/")
        self._web = Web(self._base, timeout)
        self._has_answered = False
        self._login: Login | None = None
        self._authorization: str | None = None
        self._tally = Tally(reference.name)

    async def aclose(self) -> None:
        await self._web.aclose()

    async def contents(self, platform: str) -> Contents:
        version = self._reference.version
        data, claimed = await self._retried(self._read_first, f"manifests/{version}")
        if ":" in version:
            verified(data, version)
        manifest = parse(Manifest, data, "manifest")
        # The digest of a manifest of schema 1 leaves out its signature.
        if re.fullmatch(DIGEST, claimed) and manifest.schemaVersion != 1:
            verified(data, claimed)
        return await resolve(self, manifest, platform)

    async def read_manifest(self, digest: str) -> bytes:
        return (await self._retried(self._read, f"manifests/{digest}"))[0]

    async def read_config(self, digest: str) -> bytes:
        return (await self._retried(self._read, f"blobs/{digest}"))[0]

    async def fetch_layer(self, layer: Descriptor, path: Path) -> Blob:
        async def attempt(url: str) -> None:
            is_partial = 0 < download.received < layer.size
            rest = {"Range": f"bytes={download.received}-"} if is_partial else {}
            async with self._get(url, rest) as response:
                if response.status_code != httpx.codes.PARTIAL_CONTENT:
                    download.restart()
                async for chunk in response.aiter_raw(CHUNK):
                    await in_thread(download.add, chunk)
                    self._tally.add(layer.digest, download.received, layer.size)
            if download.received < layer.size:
                raise httpx.ReadError("a layer ended early")

        with path.open("wb") as file:
            download = _Download(layer, file)
            await self._retried(attempt, f"blobs/{layer.digest}")
        download.verify()
        return Blob(str(path), 0, layer.size)

    async def _retried(self, attempt: Callable[[str], Awaitable[T]], path: str) -> T:
        return await retrying_pull(self._reference.name, _is_transient)(attempt, path)

    async def _read(self, path: str) -> tuple[bytes, str]:
        """Return a document, and the digest that the registry claims for it."""
        async with self._get(path, {"Accept": ", ".join(_MANIFEST_TYPES)}) as response:
            return await read_document(response), response.headers.get("Docker-Content-Digest", "")

    async def _read_first(self, path: str) -> tuple[bytes, str]:
        """As for Docker, a registry on loopback may do without TLS."""
        if self._has_answered or not is_loopback(self._base.host):
            return await self._read(path)
        self._base = self._base.copy_with(scheme="https")
        try:
            return await self._read(path)
        except (httpx.ConnectError, httpx.ConnectTimeout) as error:
            if self._has_answered or is_distrust(error) or _wants_certificate(error):
                raise
        self._base = self._base.copy_with(scheme="http")
        return await self._read(path)

    @asynccontextmanager
    async def _get(self, path: str, headers: dict[str, str]) -> AsyncIterator[httpx.Response]:
        """Any request may be challenged once, as a token can expire during a pull."""
        for is_last in (False, True):
            used = self._authorization
            async with self._web.request(self._base.join(path), headers, used) as response:
                self._has_answered = True
                if response.is_success:
                    yield response
                    return
                # A host that the registry redirects to cannot ask for the login.
                is_challenge = response.status_code == 401 and same_origin(response.url, self._base)
                challenges = parse_challenges(response.headers.get_list("WWW-Authenticate"))
                # A registry that gave a token has accepted the login, and may lack the image.
                refusal = await Refusal.of(response, is_challenge and "bearer" not in challenges)
            if is_last or not is_challenge or not await self._authorize(challenges, used):
                raise refusal

    async def _authorize(self, challenges: dict[str, dict[str, str]], refused: str | None) -> bool:
        """Return whether there is anything to try in place of what was refused."""
        async with in_turn(self):
            if self._authorization == refused:  # Or else another download has renewed it.
                self._login = self._login or await find_login(self._reference.place, self._timeout)
                if "bearer" in challenges:
                    repository = self._reference.repository
                    self._authorization = await bearer(
                        self._web, self._base, challenges["bearer"], repository, self._login
                    )
                    return True
                self._authorization = basic(self._login)
            return self._authorization != refused


@asynccontextmanager
async def open_registry(reference: Reference, timeout: float) -> AsyncIterator[Registry]:
    """Its failures leave the block as StartFailed or AuthError."""
    try:
        async with aclosing(Registry(reference, timeout)) as registry:
            yield registry
    except (Refusal, *_FAULTS) as error:
        raise _explain_failure(reference, error) from None
    except httpx.InvalidURL:
        raise BadImage("its registry asks for too long an address", "Check the registry.") from None


def _explain_failure(reference: Reference, error: Exception) -> StartFailed | AuthError:
    registry = reference.place
    reason = printable(str(error) or type(error).__name__, 400).rstrip(".")
    failure = f"The image {reference.name} could not be pulled: {reason}."
    log_in = f"`docker login {registry}`".replace(" docker.io`", "`")
    if _is_transient(error):
        return StartFailed(
            f"{failure} That is a network fault between this machine and {registry}, and it lasted "
            f"for {ATTEMPTS} attempts. Check that the registry is up, and check HTTPS_PROXY."
        )
    if is_distrust(error):
        return StartFailed(
            f"{failure} This machine does not trust {registry}, or a host that it points to. Put "
            f"the CA in {certificate_folders(registry)[0]}/ca.crt, or name it in SSL_CERT_FILE."
        )
    if _wants_certificate(error):
        folder = certificate_folders(registry)[0]
        return StartFailed(
            f"{failure} Put a client.cert and client.key that it accepts in {folder}."
        )
    if not isinstance(error, Refusal):
        return StartFailed(f"{failure} Only a registry on loopback may speak plain HTTP.")
    if error.status == httpx.codes.TOO_MANY_REQUESTS:
        return StartFailed(f"{failure} That is its rate limit. Wait, use a mirror or run {log_in}.")
    if error.of_login:
        return AuthError(f"{failure} Run {log_in}.")
    return StartFailed(f"{failure} Check its name, and run {log_in} if it is private.")
