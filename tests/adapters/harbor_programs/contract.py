"""Calls the environment as Harbor and its agents do.

The arguments are a test image with Python, and the file of a backend with no guest.
"""

import asyncio
import http.server
import runpy
import sys
import threading
import unittest
from pathlib import Path
from unittest import mock

from harbor.environments.base import BaseEnvironment
from harbor.environments.factory import EnvironmentFactory
from harbor.models.task.config import EnvironmentConfig, NetworkPolicy
from harbor.models.trial.paths import TrialPaths

import anyruntime as ar
from anyruntime.adapters.harbor import Environment

IMAGE = sys.argv[1]
raises = unittest.TestCase().assertRaisesRegex


def environment(folder="empty", task=None, **kwargs):
    Path(folder).mkdir(exist_ok=True)
    return EnvironmentFactory.create_environment_from_import_path(
        "anyruntime.adapters.harbor:Environment",
        environment_dir=Path(folder),
        environment_name="contract",
        session_id="contract__env",
        trial_paths=TrialPaths(Path("trial")),
        task_env_config=EnvironmentConfig(docker_image=IMAGE, **task or {}),
        **{"backend": "profile.toml", **kwargs},
    )


async def output(env, command, /, **kwargs):
    result = await env.exec(command, **kwargs)
    assert result.return_code == 0, result
    return result.stdout.strip()


def allowing(*hosts):
    return NetworkPolicy(network_mode="allowlist", allowed_hosts=list(hosts))


async def check_refusals():
    for kwargs, reason in [
        ({"backend": "subprocess"}, "no task_images: Harbor writes to /logs"),
        ({"guest_imag": IMAGE}, "guest_image"),
        ({"image": IMAGE}, "docker_image in task.toml"),
        ({"mounts": ["a:/a"]}, "Harbor's --mounts"),
        ({"network": "none"}, "the task decides 'network'"),
    ]:
        with raises(ar.ConfigError, reason):
            Environment.preflight(kwargs)
    with raises(ValueError, "IPv6 addresses is not supported"):
        environment(backend="prime", network_policy=allowing("::1"))
    with raises(ar.SandboxError, "has not been started"):
        await environment().exec("true")
    with raises(ar.Unsupported, "of type 'volume'"):
        await environment(mounts=[{"type": "volume", "source": "v", "target": "/v"}]).start(False)
    project = environment("privileged")
    Path("privileged/docker-compose.yaml").write_text("services: {main: {privileged: true}}")
    with raises(ar.Unsupported, "(?s)privileged.*--ek trust=true"):
        await project.start(False)
    await project.stop(True)
    reworded = ar.Unsupported("Other words.")
    reworded.allowed_by = ("trust",)
    for error, message in [
        (reworded, r"^Other words\. In Harbor, .*--ek trust=true"),
        (ar.Unsupported("A user's trust=True"), "^A user's trust=True$"),
    ]:
        failing = mock.patch.object(ar.Runtime, "start", side_effect=error)
        with failing, raises(ar.Unsupported, message):
            await environment().start(False)


async def check_commands(env):
    result = await env.exec("echo a; echo b >&2; echo c; exit 7")
    assert (result.stdout, result.return_code) == ("a\nb\nc\n", 7), result
    assert "syntax error" in (await env.exec("fi")).stdout
    assert await output(env, "echo $PWD $A $B $C", env={"C": "call"}) == "/ profile task call"
    with env.with_default_user("nobody"), env.scoped_exec_env({"C": "scope"}):
        assert await output(env, "echo $(id -un) $C $PWD", cwd="/tmp") == "nobody scope /tmp"
        assert await output(env, "id -u", user=0) == "0"
    limits = "cat memory.max cpu.max || cat memory/memory.limit_in_bytes cpu/cpu.cfs_quota_us"
    found = await output(env, f"({limits}) 2>/dev/null", cwd="/sys/fs/cgroup")
    assert found.split()[:2] == [str(256 * 1024**2), "150000"], found

    chunks = []

    async def collect(text, stream):
        chunks.append(text)
        await env.upload_file("profile.toml", "/tmp/heard")

    with env.scoped_output_callback(collect):
        script = "sleep 60 & echo $!; until [ -e /tmp/heard ]; do sleep 0.01; done; echo é >&2"
        result = await env.exec(script)
    assert result.stdout == "".join(chunks) and result.stdout.endswith("é\n"), chunks
    await output(env, f"kill {chunks[0]}")  # What it left in the background lived on.

    async def give_up(text, stream):
        raise LookupError(text)

    with env.scoped_output_callback(give_up), raises(LookupError, "enough"):
        await env.exec("echo enough; sleep 60")

    async def time_out(name):
        with raises(RuntimeError, "timed out after 1 seconds"):
            await env.exec(f"echo $$ > /tmp/{name}; sleep 60", timeout_sec=1)

    with env.scoped_output_callback(collect):
        streamed = asyncio.create_task(time_out("streamed"))
    await asyncio.gather(streamed, time_out("buffered"))
    for pid in (await output(env, "cat /tmp/streamed /tmp/buffered")).split():
        assert not await env.is_dir(f"/proc/{pid}")


async def check_with_no_guest():
    """It is not started, as that would write to this machine's /logs."""
    ar.register_backend("plain", runpy.run_path(sys.argv[2])["GuestlessRuntime"])
    env = environment()
    async with ar.create("plain") as env._runtime:
        result = await env.exec("echo a; echo b >&2; echo c > f; cat f; exit 7")
        assert (result.stdout, result.return_code) == ("a\nb\nc\n", 7), result
        assert [await env.is_file(path) for path in ("f", ".", "none")] == [True, False, False]
        assert [await env.is_dir(path) for path in ("f", ".", "f/in")] == [False, True, False]


async def check_files(env):
    Path("tree/deep").mkdir(parents=True)
    Path("tree/deep/f").write_text("text")
    with env.with_default_user("nobody"):
        await env.upload_dir("tree", "/root/new/tree")
        for target in ("/root/named", "/root/slash/", "/root/new"):
            await env.upload_file("tree/deep/f", target)
        await env.download_dir("/root/new", "back/tree")
        await env.download_file("/root/named", "back/also/named")
    assert await output(env, "cat /root/slash/f /mounted/loose") == "textmounted"
    found = {str(path): path.read_text() for path in Path("back").rglob("*") if path.is_file()}
    names = ("back/tree/tree/deep/f", "back/tree/f", "back/also/named")
    assert found == dict.fromkeys(names, "text"), found


async def check_kinds(env):
    """Harbor's own methods, which run `test`, are the reference."""
    await env.upload_file("profile.toml", "~/literal")
    await output(env, "test -f './~/literal'")
    links = "ln -s /etc folder; ln -s /etc/passwd file; ln -s nowhere broken; ln -s loop loop"
    await output(env, f"mkdir -p /k/closed/in; cd /k; chmod 700 closed; mkfifo pipe; {links}")
    names = ("folder", "folder/", "file", "file/", "file/..", "broken", "loop", "pipe", "closed/in")
    for path in ("", "etc", "~/literal", "~/.bashrc", *(f"/k/{name}" for name in names)):
        for user in (None, "nobody"):
            with env.with_default_user(user):
                assert await env.is_dir(path) == await BaseEnvironment.is_dir(env, path), path
                assert await env.is_file(path) == await BaseEnvironment.is_file(env, path), path


class Counting(http.server.BaseHTTPRequestHandler):
    served = 0

    def do_GET(self):
        Counting.served += 1
        self.send_response(204)
        self.end_headers()


async def check_policies(env, port):
    """Through the proxy, loopback is this process's, where the only server is ours."""

    async def reaches(host):
        before = Counting.served
        fetch = f"import urllib.request as web; web.urlopen('http://{host}:{port}')"
        result = await env.exec(f'env -u no_proxy -u NO_PROXY python3 -c "{fetch}"')
        assert Counting.served - before == (result.return_code == 0), result
        return result.return_code == 0

    async def interfaces():
        return {line.split(":")[0].strip() for line in await lines("grep : /proc/net/dev")}

    async def lines(command):
        return (await output(env, command)).splitlines()

    assert await reaches("localhost") and not await reaches("127.0.0.1")
    closed = await interfaces()
    for entry in ("127.0.0.1", "127.0.0.0/8"):
        await env.set_network_policy(allowing(entry))
        assert await reaches("127.0.0.1")
    await env.set_network_policy(allowing("*.example.invalid", "::1", "fd00::/8"))
    assert not await reaches("127.0.0.1")
    await env.set_network_policy(NetworkPolicy(network_mode="public"))
    assert await interfaces() > closed
    await env.set_network_policy(NetworkPolicy(network_mode="no-network"))
    assert await interfaces() == closed and not await reaches("localhost")


async def main():
    Path("profile.toml").write_text(
        f'type = "docker"\nguest_image = "{IMAGE}"\npull = "never"\nenv = {{A = "profile"}}'
    )
    await check_refusals()
    await check_with_no_guest()
    Path("shared").mkdir()
    Path("shared/loose").write_text("mounted")
    env = environment(
        task={"env": {"B": "task"}, "cpus": 1.5, "memory_mb": 256, "storage_mb": 10240},
        network_policy=allowing("localhost"),
        mounts=[{"type": "bind", "source": "shared", "target": "/mounted", "read_only": True}],
    )
    with http.server.HTTPServer(("127.0.0.1", 0), Counting) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        await env.start(force_build=False)
        try:
            await check_commands(env)
            await check_files(env)
            await check_kinds(env)
            await check_policies(env, server.server_port)
        finally:
            await env.stop(delete=True)
    with raises(ar.SandboxGone, "stopped"):
        await env.exec("true")


asyncio.run(main())
