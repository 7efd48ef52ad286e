"""Reaching the engine that the `docker` command would."""

import asyncio
import os
import shutil
import signal
import ssl
import subprocess
import sys
from contextlib import suppress
from pathlib import Path
from urllib.parse import urlsplit

import pytest
import trustme

import anyruntime as ar

from ..support import leaks
from ..support.cuts import work_through_cuts
from ..support.relay import Relay
from ..support.specs import DEBIAN, DOCKER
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


@pytest.fixture
def real_tls(main_engine, monkeypatch, tmp_path):
    """A copy of the files with which the real engine is reached over TLS."""
    folder = shutil.copytree(main_engine.tls_folder, tmp_path / "tls")
    monkeypatch.setenv("DOCKER_HOST", main_engine.tls_host)
    monkeypatch.setenv("DOCKER_TLS_VERIFY", "1")
    monkeypatch.setenv("DOCKER_CERT_PATH", str(folder))
    return folder


async def test_a_real_engine_builds_and_runs_over_tls(real_tls, tmp_path, engine):
    (task := tmp_path / "task").mkdir()
    (task / "data").write_bytes(data := os.urandom(3_000_000))
    (task / "Dockerfile").write_text(f"FROM {DEBIAN}\nCOPY data /\n")
    async with ar.create(DOCKER, image=None, dockerfile=task) as rt:
        assert await rt.read_bytes("/data") == data
    engine.api.remove_image(rt._image_in_use())


async def test_work_is_exact_through_cuts_of_tls(real_tls, main_engine, tmp_path):
    async with Relay(lambda: urlsplit(main_engine.tls_host).port) as relay:
        host = relay.url.replace("https", "tcp")
        async with ar.create(DOCKER, docker_host=host, network="none") as rt:
            await work_through_cuts(rt, relay.cut, tmp_path, cuts=5)


def another_ca(folder):
    trustme.CA().cert_pem.write_to_path(folder / "ca.pem")


def another_client(folder):
    client = trustme.CA().issue_cert("client.invalid")
    client.cert_chain_pems[0].write_to_path(folder / "cert.pem")
    client.private_key_pem.write_to_path(folder / "key.pem")


def unreadable_key(folder):
    (folder / "key.pem").unlink()
    (folder / "key.pem").mkdir()  # Root can read a file of any mode.


def encrypted_key(folder):
    key = (folder / "key.pem").read_bytes()
    encrypt = ["openssl", "pkey", "-aes128", "-passout", "pass:word", "-out", folder / "key.pem"]
    subprocess.run(encrypt, input=key, check=True)


@pytest.mark.parametrize(
    ("spoil", "words"),
    [
        (another_ca, "Put the CA that signed its certificate in {}/ca.pem"),
        (lambda folder: (folder / "ca.pem").write_text("?"), "{}/ca.pem holds no PEM"),
        (lambda folder: (folder / "cert.pem").unlink(), "client certificate, add {}/cert.pem."),
        (another_client, "Check that {}/cert.pem is in date"),
        (unreadable_key, "{}/key.pem cannot be read"),
        (encrypted_key, "{}/key.pem are not a PEM certificate and its unencrypted key"),
    ],
)
async def test_a_fault_of_tls_names_its_file(real_tls, spoil, words):
    spoil(real_tls)
    with pytest.raises(ar.BackendUnavailable) as caught:
        await ar.create(DOCKER).start()
    assert words.format(real_tls) in str(caught.value)
    assert "Start Docker" not in str(caught.value)


async def test_tls_on_one_side_alone_names_the_setting(real_tls, proxy, monkeypatch):
    async def answer_in_plain(reader, writer):
        writer.write(b"HTTP/1.1 400 Bad Request\r\n\r\n")
        await reader.read()
        writer.close()
        answered.set()

    answered = asyncio.Event()
    async with await asyncio.start_server(answer_in_plain, "127.0.0.1", 0) as plain:
        host = f"tcp://127.0.0.1:{plain.sockets[0].getsockname()[1]}"
        with pytest.raises(ar.BackendUnavailable, match="plain HTTP: unset DOCKER_TLS_VERIFY"):
            await ar.create(DOCKER, docker_host=host).start()
        await answered.wait()
    monkeypatch.delenv("DOCKER_TLS_VERIFY")
    with pytest.raises(ar.BackendUnavailable, match="wants TLS: set DOCKER_TLS_VERIFY"):
        await ar.create(DOCKER).start()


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


@pytest.fixture
def ssh_host(proxy, monkeypatch, tmp_path):
    """The stand-in for ssh runs the command here, and notes its own arguments."""
    ssh = tmp_path / "ssh"
    ssh.write_text(
        f"#!{sys.executable} -S\nimport os, sys\n"
        f"open('{tmp_path}/args', 'w').write(' '.join(sys.argv[1:]))\n"
        "os.execv('/bin/sh', ['sh', '-c', 'exec ' + ' '.join(sys.argv[sys.argv.index('--') + 2:])])"
    )
    ssh.chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    return f"ssh://me@box.invalid:2222{proxy.socket}"


@needs_cli
async def test_ssh_runs_the_remote_docker_command(proxy, ssh_host, tmp_path):
    assert await goes_through(proxy, docker_host=ssh_host)
    assert "-l me -p 2222 -- box.invalid docker" in (tmp_path / "args").read_text()
    await until(lambda: not leaks.descendants(os.getpid()))


@needs_cli
async def test_work_is_exact_though_ssh_dies(ssh_host, tmp_path):
    def kill_ssh():
        for pid in leaks.descendants(os.getpid()):
            with suppress(OSError):
                if b"dial-stdio" in Path(f"/proc/{pid}/cmdline").read_bytes():
                    os.kill(pid, signal.SIGKILL)

    async with ar.create(DOCKER, docker_host=ssh_host, network="none") as rt:
        await work_through_cuts(rt, kill_ssh, tmp_path, cuts=5)
    await leaks.removals()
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
