"""How to reach a cluster, and as whom. Importing this imports the client, which is slow."""

from __future__ import annotations

import logging
import os
import ssl
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from urllib.parse import quote, urlsplit

from kubernetes_asyncio import config as loaders
from kubernetes_asyncio.client import Configuration
from kubernetes_asyncio.config import incluster_config

from ..errors import BackendUnavailable, printable
from ..utils import in_thread, proxy_from_environment

# Without a handler, Python would print the errors that the loaders log before they raise them.
logging.getLogger("kubernetes_asyncio").addHandler(logging.NullHandler())


@dataclass(frozen=True)
class Source:
    """Where credentials are read from."""

    files: str | None
    """These kubeconfigs are joined as in KUBECONFIG. None means the harness's own pod."""
    context: str | None

    @classmethod
    def find(cls, kubeconfig: Path | None, context: str | None) -> Source:
        default = os.path.expanduser("~/.kube/config")
        named = str(kubeconfig or os.environ.get("KUBECONFIG", "").strip())
        is_in_cluster = "KUBERNETES_SERVICE_HOST" in os.environ and not os.path.exists(default)
        if is_in_cluster and not named and not context:
            return cls(None, None)
        files = [os.path.expanduser(file) for file in (named or default).split(os.pathsep) if file]
        if not any(map(os.path.isfile, files)):
            raise BackendUnavailable(
                f"There is no kubeconfig at {named or default}. Set `kubeconfig` or KUBECONFIG."
            )
        return cls(os.pathsep.join(map(os.path.abspath, files)), context)


@dataclass(frozen=True)
class Credentials:
    server: str
    namespace: str
    options: dict[str, Any] = field(repr=False)
    """These keyword arguments go with every aiohttp request and WebSocket."""


async def load(source: Source) -> Credentials:
    """Read the files and run any login plugin afresh, which also renews a token."""
    found, namespace = Configuration(), "default"
    headers: list[tuple[str, str]] = []
    try:
        if source.files is None:
            loaders.load_incluster_config(client_configuration=found)
            with suppress(OSError):
                folder = Path(incluster_config.SERVICE_TOKEN_FILENAME).parent
                namespace = (folder / "namespace").read_text().strip()
        else:
            loader = await loaders.load_kube_config(source.files, source.context, found)
            context: Any = loader.current_context
            namespace = context["context"].get("namespace") or namespace
            # The loader ignores these fields, and has no public way to the user's entry.
            headers += _impersonation(loader._user.value if loader._user else {})
        proxy = _checked_proxy(found.proxy or proxy_from_environment(str(found.host), os.environ))
        tls = await in_thread(_tls_context, found)
    except BackendUnavailable:
        raise
    except Exception as error:  # The loaders raise whatever a malformed file leads to.
        # A parser's message quotes the file, which may hold a key.
        is_safe = isinstance(error, loaders.ConfigException | OSError)
        cause = printable(str(error), 300).rstrip(".") if is_safe else type(error).__name__
        raise BackendUnavailable(
            f"The Kubernetes credentials in {source.files or 'this pod'} cannot be loaded: "
            f"{cause}. Check them with `kubectl config view`."
        ) from None
    if token := await found.get_api_key_with_prefix("BearerToken"):
        headers.append(("Authorization", token.strip()))
    options = {
        "ssl": tls,
        "headers": headers,
        "proxy": proxy,
        "server_hostname": found.tls_server_name,
    }
    return Credentials(str(found.host), namespace, options)


def _impersonation(user: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    """Yield the headers for a kubeconfig's `as`, `as-uid`, `as-groups` and `as-user-extra`."""
    if not user.get("as") and any(map(user.get, ("as-uid", "as-groups", "as-user-extra"))):
        raise loaders.ConfigException("as-uid, as-groups and as-user-extra need `as` beside them")
    extras = user.get("as-user-extra") or {}
    fields = {
        "User": user.get("as"),
        "Uid": user.get("as-uid"),
        "Group": user.get("as-groups"),
        **{f"Extra-{quote(key, safe='')}": values for key, values in extras.items()},
    }
    for name, given in fields.items():
        for value in given if isinstance(given, list) else filter(None, [given]):
            yield f"Impersonate-{name}", str(value)


def _checked_proxy(proxy: str | None) -> str | None:
    """The message leaves the address out, as it may hold a password."""
    with suppress(ValueError):
        url = urlsplit(proxy or "")
        if not proxy or (url.scheme in ("http", "https") and url.hostname and url.port != 0):
            return proxy
    raise BackendUnavailable(
        "The proxy for the Kubernetes cluster is not a valid http:// or https:// address, and "
        "SOCKS is not supported. Change `proxy-url` in the kubeconfig, or HTTPS_PROXY, or name "
        "the cluster in NO_PROXY."
    )


def _tls_context(found: Configuration) -> ssl.SSLContext:
    context = ssl.create_default_context(cafile=found.ssl_ca_cert)
    context.verify_flags &= ~ssl.VERIFY_X509_STRICT  # Many clusters' CAs predate its rules.
    if not found.verify_ssl:
        context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    if found.cert_file:
        context.load_cert_chain(found.cert_file, found.key_file)
    return context
