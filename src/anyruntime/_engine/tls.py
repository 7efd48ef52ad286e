"""TLS to an engine, with errors that name the file or the setting at fault."""

from __future__ import annotations

import os
import ssl
from pathlib import Path

from .._core.errors import printable

_SETTINGS = "DOCKER_CERT_PATH or the Docker context"
# Verification codes of OpenSSL.
_WRONG_NAME = (62, 64)
_OUT_OF_DATE = (9, 10)


class TLSFileError(OSError):
    """A certificate or a key cannot be used. The message names it."""


def _files(folder: str) -> tuple[Path, Path, Path]:
    return Path(folder, "ca.pem"), Path(folder, "cert.pem"), Path(folder, "key.pem")


def _is_there(path: Path) -> bool:
    """The `ssl` module does not say which file it could not open, so each is tried first."""
    try:
        path.open("rb").close()
    except FileNotFoundError:
        return False
    except OSError as error:
        raise TLSFileError(f"{path} cannot be read ({error.strerror})") from None
    return True


def tls_context(folder: str, verify: bool) -> ssl.SSLContext:
    ca, cert, key = _files(folder)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    if not verify:
        context.check_hostname = False
        context.verify_mode = ssl.CERT_NONE
    elif _is_there(ca):
        try:
            context.load_verify_locations(ca)
        except ssl.SSLError:
            raise TLSFileError(f"{ca} holds no PEM certificate") from None
    else:
        context.load_default_certs()
    if _is_there(cert) and _is_there(key):
        try:
            context.load_cert_chain(cert, key, password="")  # Or OpenSSL would prompt for one.
        except ssl.SSLError:
            raise TLSFileError(
                f"{cert} and {key} are not a PEM certificate and its unencrypted key"
            ) from None
    return context


def advice_on_tls(folder: str | None, error: BaseException) -> str | None:
    """What to do about a failed request, if TLS is the likely cause. `folder` is the endpoint's."""
    if folder is None:
        if "HTTP request to an HTTPS server" not in str(error):
            return None
        return "It wants TLS: set DOCKER_TLS_VERIFY=1 and DOCKER_CERT_PATH, or use a context."
    ca, cert, key = (printable(str(path)) for path in _files(folder))
    if isinstance(error, TLSFileError):
        return f"Mend that, or change {_SETTINGS}."
    if isinstance(error, ssl.SSLCertVerificationError):
        if error.verify_code in _WRONG_NAME:
            return "Put a name that its certificate holds in DOCKER_HOST or the Docker context."
        if error.verify_code in _OUT_OF_DATE:
            return f"Check this machine's clock, and renew the engine's certificate or {ca}."
        return f"Put the CA that signed its certificate in {ca}, or change {_SETTINGS}."
    reason = getattr(error, "reason", None) or ""
    if reason in ("WRONG_VERSION_NUMBER", "RECORD_LAYER_FAILURE", "PACKET_LENGTH_TOO_LONG"):
        return "It speaks plain HTTP: unset DOCKER_TLS_VERIFY and DOCKER_TLS, or change the port."
    # In TLS 1.3 a client is refused after the handshake, and a reset may overtake the alert.
    if isinstance(error, ssl.SSLError | ConnectionResetError | BrokenPipeError):
        if missing := [path for path in (cert, key) if not os.path.exists(path)]:
            return f"If it wants a client certificate, add {' and '.join(missing)}."
        return f"Check that {cert} is in date, and signed by a CA that the engine trusts."
    return None
