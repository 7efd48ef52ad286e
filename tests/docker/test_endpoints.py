"""Reaching the engine that the `docker` command would."""

import asyncio
import os
import shutil
import ssl
import subprocess
import sys

import pytest
import trustme

import anyruntime as ar

from ..support import leaks
from ..support.specs import DOCKER
from ..support.waiting import until

pytestmark = pytest.mark.docker

needs_cli = pytest.mark.skipif(not shutil.which("docker"), reason="there is no docker command")


@pytest.fixture(autouse=True)
def own_settings(proxy, monkeypatch, tmp_path):
    for name in [name for name in os.environ if name.startswith("DOCKER_")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("DOCKER_CONFIG", str(tmp_path / "settings"))


async def docker(*args):
    await asyncio.to_thread(subprocess.run, ["docker", *args], check=True, capture_output=True)


async def goes_through(proxy, **options):
    proxy.requests.clear()
    async with ar.create(DOCKER, **options) as rt:
        data = os.urandom(3_000_000)
        assert (await rt.run(["cat"], input=data)).stdout_bytes == data
    return bool(proxy.seen("POST /containers/create"))


@pytest.fixture
async def tls_host(proxy, tmp_path):
    """A port that demands the client certificate in `tmp_path`."""
    authority = trustme.CA()
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.verify_mode = ssl.CERT_REQUIRED
    authority.configure_trust(context)
    authority.issue_cert("127.0.0.1").configure_cert(context)
    client = authority.issue_cert("client.invalid")
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    client.cert_chain_pems[0].write_to_path(tmp_path / "cert.pem")
    client.private_key_pem.write_to_path(tmp_path / "key.pem")
    return await proxy.listen_on_loopback(context)


async def test_docker_host_over_tcp(proxy, monkeypatch):
    monkeypatch.setenv("DOCKER_HOST", await proxy.listen_on_loopback())
    assert await goes_through(proxy)


async def test_tls_from_the_environment(proxy, tls_host, monkeypatch, tmp_path):
    monkeypatch.setenv("DOCKER_HOST", tls_host)
    monkeypatch.setenv("DOCKER_TLS_VERIFY", "1")
    monkeypatch.setenv("DOCKER_CERT_PATH", str(tmp_path))
    assert await goes_through(proxy)
    trustme.CA().cert_pem.write_to_path(tmp_path / "ca.pem")
    with pytest.raises(ar.BackendUnavailable, match="certificate verify failed"):
        await goes_through(proxy)


@needs_cli
async def test_the_active_context_is_used(proxy):
    await docker("context", "create", "other", "--docker", f"host={proxy.host}")
    await docker("context", "use", "other")
    assert await goes_through(proxy)


@needs_cli
async def test_a_context_with_tls(proxy, tls_host, tmp_path):
    files = ",".join(f"{name}={tmp_path}/{name}.pem" for name in ("ca", "cert", "key"))
    await docker("context", "create", "secure", "--docker", f"host={tls_host},{files}")
    assert await goes_through(proxy, docker_context="secure")


@needs_cli
@pytest.mark.parametrize("variables", [(), ("HOST",), ("CONTEXT",), ("HOST", "CONTEXT")], ids=str)
async def test_precedence_is_the_docker_commands(proxy, monkeypatch, variables):
    hosts = {name: await proxy.listen_on_loopback() for name in ("active", "named", "host")}
    for name in ("active", "named"):
        await docker("context", "create", name, "--docker", f"host={hosts[name]}")
    await docker("context", "use", "active")
    for variable in variables:
        monkeypatch.setenv(
            f"DOCKER_{variable}", {"HOST": hosts["host"], "CONTEXT": "named"}[variable]
        )
    ask = ["docker", "context", "inspect", "--format", "{{.Endpoints.docker.Host}}"]
    theirs = subprocess.run(ask, check=True, capture_output=True, text=True).stdout.strip()
    proxy.fail("GET /_ping", 500)
    with pytest.raises(ar.BackendUnavailable, match=f"engine at {theirs} "):
        await ar.create(DOCKER).start()


@needs_cli
async def test_ssh_runs_the_remote_docker_command(proxy, monkeypatch, tmp_path):
    """The stand-in for ssh runs the command here."""
    ssh = tmp_path / "ssh"
    ssh.write_text(
        f"#!{sys.executable} -S\nimport os, sys\n"
        f"open('{tmp_path}/args', 'w').write(' '.join(sys.argv[1:]))\n"
        "os.execv('/bin/sh', ['sh', '-c', 'exec ' + ' '.join(sys.argv[sys.argv.index('--') + 2:])])"
    )
    ssh.chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    assert await goes_through(proxy, docker_host=f"ssh://me@box.invalid:2222{proxy.socket}")
    assert "-l me -p 2222 -- box.invalid docker" in (tmp_path / "args").read_text()
    await until(lambda: not leaks.descendants(os.getpid()))


async def test_an_old_engine_is_refused(proxy):
    async def old(request):
        request.reply(200, "OK", "Api-Version: 1.40\r\n")

    proxy.on("GET /_ping", old)
    with pytest.raises(ar.BackendUnavailable, match=r"20\.10 or newer"):
        await goes_through(proxy, docker_host=proxy.host)


async def test_an_unknown_context_is_named():
    with pytest.raises(ar.BackendUnavailable, match="no Docker context 'typo'"):
        await ar.create(DOCKER, docker_context="typo").start()
