"""Pulls from a registry: logins, redirects, TLS, faults and lies."""

import asyncio
import json
import logging
import ssl
from random import Random

import httpx
import pytest
import trustme
from hypothesis import given
from hypothesis import strategies as st

import anyruntime as ar
from anyruntime._store import limits
from anyruntime._store.authorization import parse_challenges
from anyruntime._store.web import may_visit, proxy_for

from ..support.registry import PrivateImages
from .fake_registry import Reply, basic
from .making import Image, Index, describe, digest, entry, tar
from .using import kept, layers_in, names_on, obtain, run_on

IMAGE = Image(tar("a"), tar("b"))


async def test_a_pull_reports_progress_and_is_not_repeated(store, registry, caplog):
    caplog.set_level(logging.INFO)
    name = registry.push(Index(Image(tar("x"), architecture="s390x"), IMAGE))
    with pytest.raises(ar.StartFailed, match=f"pulling is off. Run `runtime images pull {name}`"):
        await obtain(store, name, pull="never")
    assert registry.requests == []
    image = await obtain(store, name)
    assert (image.id, await names_on(store, image)) == (IMAGE.id, ["a", "b"])
    assert {record.name for record in caplog.records} == {"anyruntime.progress"}
    assert {f"Pulling {name}: 0 of 0 MB", f"Unpacking {name}: layer 2 of 2"} < {*caplog.messages}
    registry.requests.clear()
    assert await obtain(store, name.removesuffix(":latest"), pull="never") == image
    assert registry.requests == []


async def test_a_moved_tag_is_followed_only_on_demand(store, registry):
    old = await obtain(store, name := registry.push(IMAGE))
    registry.push(newer := Image(tar("a"), tar("c")))
    assert await obtain(store, name) == old
    registry.intercept = lambda request: Reply(404) if "/blobs/" in request.path else None
    with pytest.raises(ar.StartFailed):
        await obtain(store, name, pull="always")
    assert await store.find(name) == old
    registry.intercept = lambda request: None
    new = await obtain(store, name, pull="always")
    assert (new.id, layers_in(store)) == (newer.id, set(new.layers))
    assert len(registry.asked_for(IMAGE.layers[0]) + registry.asked_for(newer.layers[1])) == 2


@pytest.mark.parametrize("kind", ["anonymous", "password", "helper", "identity token"])
async def test_a_token_is_asked_for_with_dockers_login(
    store, registry, settings, kind, tmp_path, monkeypatch
):
    if kind == "password":
        settings.update(auths={registry.host: {"auth": basic("me:pass")}})
    elif kind == "identity token":
        settings.update(auths={registry.host: {"identitytoken": "lasting"}})
    elif kind == "helper":
        helper = tmp_path / "docker-credential-test"
        helper.write_text("""#!/bin/sh\necho '{"Username": "me", "Secret": "pass"}'""")
        helper.chmod(0o755)
        monkeypatch.setenv("PATH", str(tmp_path), prepend=":")
        settings.update(credHelpers={registry.host: "test"})
    registry.require_tokens(key="access_token" if kind == "identity token" else "token")
    assert (await obtain(store, registry.push(IMAGE))).id == IMAGE.id
    (asked,) = [request for request in registry.requests if request.path == "/token"]
    fields = {"service": "fake", "scope": "repository:team/task:pull"}
    if kind == "identity token":
        fields |= {"grant_type": "refresh_token", "refresh_token": "lasting"}
        fields |= {"client_id": "anyruntime"}
    assert (asked.method, asked.fields) == ("POST" if "grant_type" in fields else "GET", fields)
    sent = f"Basic {basic('me:pass')}" if kind in ("password", "helper") else None
    assert asked.headers.get("authorization") == sent


async def test_a_token_that_expires_is_renewed_once(store, registry):
    check = registry.require_tokens()

    def expire_after_the_config(request):
        reply = check(request)
        if request.path.endswith(IMAGE.id):
            registry.tokens.clear()
        return reply

    registry.intercept = expire_after_the_config
    assert (await obtain(store, registry.push(IMAGE))).id == IMAGE.id
    assert len(registry.tokens) == 1


async def test_a_refused_login_differs_from_a_missing_image(store, registry, settings):
    settings.update(auths={registry.host: {"auth": basic("me:hunter2")}})
    registry.require_tokens(lambda request: False)
    with pytest.raises(ar.AuthError, match=f"Run `docker login {registry.host}`") as caught:
        await obtain(store, name := registry.push(IMAGE))
    assert "hunter2" not in str(caught.value)
    check = registry.require_tokens()
    registry.intercept = lambda request: check(request) or registry.tokens.clear() or check(request)
    with pytest.raises(ar.StartFailed, match=r"401 Unauthorized\. Check its name"):
        await obtain(store, name)
    assert kept(store) == []


async def test_another_host_never_gets_the_login(store, registry, serve, settings):
    settings.update(auths={registry.host: {"auth": basic("me:pass")}})
    (storage := await serve()).push(IMAGE)

    def redirect(request):
        if request.headers.get("authorization") != f"Basic {basic('me:pass')}":
            return Reply(401, headers={"WWW-Authenticate": 'Basic realm="x"'})
        if request.path.startswith("/v2/"):
            place = storage.url if "/blobs/" in request.path else "/moved"
            return Reply(307, headers={"Location": place + request.path})
        return None

    registry.intercept = redirect
    name = registry.push(IMAGE)
    assert (await obtain(store, name)).id == IMAGE.id
    storage.require_tokens()
    with pytest.raises(ar.StartFailed, match="401"):
        await obtain(store, name, pull="always")
    assert [request.headers.get("authorization") for request in storage.requests] == [None] * 4


@pytest.mark.parametrize(
    ("url", "registry", "allowed"),
    [
        ("https://b.test", "https://a.test", True),
        ("http://a.test", "https://a.test", False),
        ("http://localhost", "https://a.test", False),
        ("http://a.test", "http://localhost", False),
        ("http://localhost.test", "http://localhost", False),
        ("http://[::1]:1", "http://127.0.0.2", True),
        ("ftp://localhost", "http://localhost", False),
    ],
)
def test_plain_http_stays_on_loopback(url, registry, allowed):
    assert may_visit(httpx.URL(url), httpx.URL(registry)) is allowed


def test_the_proxy_comes_from_the_environment(monkeypatch):
    monkeypatch.setenv("https_proxy", "proxy.test:3128")
    monkeypatch.setenv("no_proxy", ".near.test")
    hosts = ("far.test", "a.near.test:5000", "localhost")
    proxies = [proxy_for(httpx.URL(f"https://{host}")) for host in hosts]
    assert proxies == ["http://proxy.test:3128", None, None]


async def test_a_pull_goes_through_the_proxy(store, registry, monkeypatch):
    monkeypatch.setenv("https_proxy", f"http://me:pass@{registry.host}")
    monkeypatch.setenv("no_proxy", "")
    registry.intercept = lambda request: Reply(403)
    with pytest.raises(ar.StartFailed, match=r"403 .*HTTPS_PROXY"):
        await obtain(store, "registry.invalid/task")
    asked = registry.requests[0]
    assert (asked.method, asked.path) == ("CONNECT", "registry.invalid:443")
    assert asked.headers["proxy-authorization"] == f"Basic {basic('me:pass')}"


@pytest.mark.parametrize("trust", ["certs.d", "SSL_CERT_FILE"])
async def test_tls_is_verified_and_shows_a_client_certificate(
    store, serve, settings, monkeypatch, trust
):
    ca, context = trustme.CA(), ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    ca.issue_cert("127.0.0.1").configure_cert(context)
    ca.configure_trust(context)
    context.verify_mode = ssl.CERT_REQUIRED
    registry = await serve(context)
    (folder := settings.folder / "certs.d" / registry.host).mkdir(parents=True)
    with pytest.raises(ar.StartFailed, match=f"does not trust .* {folder}/ca.crt"):
        await obtain(store, name := registry.push(IMAGE))
    ca.cert_pem.write_to_path(path := folder / ("ca.crt" if trust == "certs.d" else "bundle"))
    if trust == "SSL_CERT_FILE":
        monkeypatch.setenv(trust, str(path))
    with pytest.raises(ar.StartFailed, match=r"client\.cert and|network fault"):
        await obtain(store, name)  # A reset may overtake the alert.
    client = ca.issue_cert("client")
    client.cert_chain_pems[0].write_to_path(folder / "client.cert")
    with pytest.raises(ar.StartFailed, match=r"client\.cert cannot be used"):
        await obtain(store, name)
    client.private_key_pem.write_to_path(folder / "client.key")
    assert (await obtain(store, name)).id == IMAGE.id


@pytest.mark.parametrize("takes_ranges", [True, False])
async def test_a_download_goes_on_after_faults(store, registry, takes_ranges):
    image = Image(tar(entry("big", Random(0).randbytes(3 * 2**20))), compress=bytes)
    (layer,) = image.layers
    faults = [Reply(503), Reply(200, layer, cut_after=2**21 + 5)]
    faults += [] if takes_ranges else [Reply(200, layer)]
    registry.intercept = lambda r: r.path.endswith(digest(layer)) and faults and faults.pop(0)
    assert (await obtain(store, registry.push(image))).id == image.id
    ranges = [request.headers.get("range") for request in registry.asked_for(layer)]
    assert ranges == [None, None, f"bytes={2**21}-"]


def _challenge(text):
    return Reply(401, headers={"WWW-Authenticate": text})


@pytest.mark.parametrize(
    ("where", "reply", "reason"),
    [
        ("latest", Reply(502), "lasted for 4 attempts"),
        ("latest", Reply(429), "rate limit"),
        ("latest", Reply(404, b'{"errors": [{"message": "\\u001b[2J"}]}'), r"\\x1b.*its name"),
        ("latest", Reply(200, b"<html>"), "manifest is not valid"),
        ("latest", Reply(200, b"[" * 5000), "manifest is not valid"),
        ("latest", Reply(200, b" " * (limits.DOCUMENT_BYTES + 1)), "of more than"),
        ("latest", Reply(200, b'{"schemaVersion": 1}'), "schema 1"),
        ("latest", Reply(200, b'{"config": {"digest": "../x", "size": 1}}'), "config.digest"),
        ("latest", Reply(200, IMAGE.manifest, {"Docker-Content-Digest": IMAGE.id}), "should have"),
        ("latest", Reply(302, headers={"Location": "latest"}), "without end"),
        ("latest", Reply(302, headers={"Location": "http://127.0.0.1:x"}), "malformed address"),
        ("latest", Reply(302, headers={"Location": "ftp://127.0.0.1/"}), "not HTTPS"),
        ("latest", _challenge(f'Bearer realm="/{IMAGE.id}"'), "no token"),
        ("latest", _challenge(f'Bearer realm="/",service="{"/" * 30_000}"'), "too long"),
        (IMAGE.id, Reply(200, Image(tar()).config), "should have the digest"),
        (digest(IMAGE.layers[0]), Reply(200, IMAGE.layers[0][::-1]), "should have the digest"),
        (digest(IMAGE.layers[0]), Reply(200, IMAGE.layers[0] * 2), "larger than"),
        (digest(IMAGE.layers[0]), Reply(200, b"short"), "ended early"),
    ],
    ids=lambda value: value[:24] if isinstance(value, str) else "",
)
async def test_a_bad_reply_is_explained_and_leaves_nothing(store, registry, where, reply, reason):
    registry.intercept = lambda request: request.path.endswith(where) and reply
    with pytest.raises(ar.StartFailed, match=reason):
        await obtain(store, registry.push(IMAGE))
    assert kept(store) == []


async def test_a_name_with_a_digest_gets_only_that_manifest(store, registry):
    name = f"{registry.push(IMAGE)}@{digest(IMAGE.manifest)}"
    assert (await obtain(store, name)).id == IMAGE.id
    registry.content[digest(IMAGE.manifest)] = IMAGE.manifest + b" "
    with pytest.raises(ar.StartFailed, match="should have the digest"):
        await obtain(store, name, pull="always")


async def test_indexes_are_followed_only_so_far(store, registry):
    name, manifest = registry.push(IMAGE), IMAGE.manifest
    for _ in range(limits.NESTED_INDEXES + 1):
        assert (await obtain(store, name, pull="always")).id == IMAGE.id
        manifest = json.dumps({"manifests": [describe(manifest)]}).encode()
        registry.content |= {"latest": manifest, digest(manifest): manifest}
    with pytest.raises(ar.StartFailed, match="no manifest of an image"):
        await obtain(store, name, pull="always")


async def test_a_silent_registry_meets_a_deadline(store, registry):
    registry.intercept = lambda request: asyncio.Future()
    with pytest.raises(ar.StartFailed, match=r"took more than 0\.2 s\. Raise `pull_timeout`"):
        await obtain(store, name := registry.push(IMAGE), pull_timeout=0.2)
    with pytest.raises(ar.StartFailed, match=r"Timeout\. That is a network fault"):
        await obtain(store, name, response_timeout=0.1)
    assert kept(store) == []


@given(st.dictionaries(st.sampled_from(["realm", "service", "scope"]), st.text('a ,="\\:/')))
def test_a_challenge_is_read_as_it_was_written(fields):
    escaped = {k: v.replace("\\", "\\\\").replace('"', '\\"') for k, v in fields.items()}
    text = ", ".join(f'{name.upper()}="{value}"' for name, value in escaped.items())
    found = parse_challenges([f"Basic realm=x, BEARER {text}"])
    assert found == {"basic": {"realm": "x"}, "bearer": fields}


async def test_the_real_registry_serves_what_docker_pushed(store, main_engine, settings, tmp_path):
    host = "10.200.0.1:5000"  # Only the engine can resolve the registry's name.
    pushed = PrivateImages(main_engine, tmp_path / "pusher").push(
        "RUN mkdir -p /data/old && chown 1000:1001 /data && rm /bin/ls",
        "RUN rm -r /data/old && mkdir /data/new",
        "ENV FROM=registry",
    )
    name = pushed.replace(main_engine.registry, host)
    with pytest.raises(ar.StartFailed, match="does not trust"):
        await obtain(store, name)
    (folder := settings.folder / "certs.d" / host).mkdir(parents=True)
    (folder / "ca.crt").write_bytes((main_engine.tls_folder / "ca.pem").read_bytes())
    for auths in ({}, {host: {"auth": basic(f"{main_engine.username}:wrong")}}):
        settings.update(auths=auths)
        with pytest.raises(ar.AuthError, match="docker login"):
            await obtain(store, name)
    settings.update(auths={host: {"auth": basic(f"{main_engine.username}:{main_engine.password}")}})
    image = await obtain(store, name)
    assert "FROM=registry" in image.config["Env"]
    found = await run_on(store, image, "cat name; ls data; stat -c %u:%g data; test ! -e bin/ls")
    assert found == [pushed, "new", "1000:1001"]
    with pytest.raises(ar.StartFailed, match="manifest unknown"):
        await obtain(store, f"{name}:absent")
