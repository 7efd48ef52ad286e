"""Uses each feature through verifiers' own Runtime. The arguments are a class and its config."""

import asyncio
import json
import sys
import urllib.request
from contextlib import contextmanager
from pathlib import Path

from verifiers.v1.errors import SandboxError
from verifiers.v1.runtimes import (
    CustomRuntimeConfig,
    NetworkPolicyConfig,
    backend_cls,
    make_backend,
    provision_runtime,
)

import anyruntime as ar
from anyruntime.adapters.verifiers._network import egress_policy

NAME, SETTINGS, HOST_URL = sys.argv[1], json.loads(sys.argv[2]), sys.argv[3]
FETCH = "import sys, urllib.request as u; print(u.urlopen(sys.argv[1]).read().decode(), end='')"


def config(name=NAME, **settings):
    path = f"anyruntime.adapters.verifiers.{name}"
    return CustomRuntimeConfig.model_validate({"import_path": path, **settings})


@contextmanager
def raises(kind, text):
    try:
        yield
    except kind as error:
        assert text in str(error) and "hunter2" not in str(error), error
    else:
        raise AssertionError(f"no error about {text!r}")


async def sh(runtime, script, **env):
    result = await runtime.run(["sh", "-c", script], env)
    assert result.exit_code == 0, result
    return result.stdout.strip()


async def until_true(runtime, condition):
    await sh(runtime, f"until {condition}; do sleep 0.02; done")


async def commands_and_files(runtime):
    result = await runtime.run(["sh", "-c", "cat; echo $A$B; echo e >&2; exit 7"], {"B": "b"})
    assert (result.exit_code, result.stdout, result.stderr) == (7, "ab\n", "e\n")
    data = bytes(range(256))
    await runtime.write("new/file", data)
    assert await sh(runtime, "wc -c < new/file") == "256"
    assert await runtime.read("new/file") == await runtime.read("new/file", 256) == data
    assert await runtime.backend.read(runtime, "new/file", 200) == data[:200]
    with raises(SandboxError, "over the 255 byte limit"):
        await runtime.read("new/file", 255)
    await runtime.write("~/literal", b"no home")
    assert await sh(runtime, "cat './~/literal'") == "no home"
    assert await runtime.read("~/literal") == b"no home"
    with raises(SandboxError, "missing"):
        await runtime.read("missing")


async def streaming(runtime):
    script = "read word; echo $word; echo e >&2; exec sleep 600"
    process = await runtime.exec(["sh", "-c", script], {})
    await process.write(b"ping\n")
    assert (await anext(process.stdout), await anext(process.stderr)) == (b"ping\n", b"e\n")
    assert await process.poll() is None
    await process.terminate()
    assert await process.wait() == await process.poll() == 143
    process = await runtime.exec(["sleep", "600"], {})
    await process.kill()
    assert await process.wait() == 137


async def ports(runtime):
    await runtime.write("page", b"from inside")
    await runtime.run_background(["python3", "-um", "http.server", "-b127.0.0.1", "0"], {}, "log")
    await until_true(runtime, "grep -q 'port.*)' log")
    port = int((await runtime.read("log")).split(b"port ")[1].split()[0])
    url = await runtime.expose(port)
    with await asyncio.to_thread(urllib.request.urlopen, f"{url}/page") as response:
        assert await asyncio.to_thread(response.read) == b"from inside"
    with raises(SandboxError, "cannot be written"):
        await runtime.run_background(["true"], {}, "no/folder/log")
    await reaches_host(runtime)
    assert runtime.host_url("https://example.invalid/v1") == "https://example.invalid/v1"


async def reaches_host(runtime):
    result = await runtime.run(["python3", "-c", FETCH, runtime.host_url(HOST_URL)], {})
    assert result.stdout == "from the host", result


async def users(runtime):
    nobody = runtime.with_user("nobody", "/tmp")
    assert await sh(nobody, "echo $(id -un) $HOME") == "nobody /tmp"
    await nobody.write("/tmp/theirs", b"")
    assert await sh(runtime, "stat -c %U /tmp/theirs; : > /tmp/s; chmod 600 /tmp/s") == "nobody"
    with raises(SandboxError, "Permission denied"):
        await nobody.read("/tmp/s")
    with raises(SandboxError, "stranger"):
        await runtime.with_user("stranger").run(["true"], {})


async def network_phases(runtime):
    """The host's server is allowed as `localhost`, through the proxy, and by no other way."""
    interfaces = "tail -n +3 /proc/net/dev | cut -d: -f1 | xargs"
    await runtime.backend.prepare_setup()
    assert "eth" in await sh(runtime, interfaces)
    wait = 'until [ -e go ]; do sleep 0.02; done; no_proxy= "$@"; echo; echo ended'
    await runtime.run_background(
        ["sh", "-c", wait, "sh", "python3", "-c", FETCH, HOST_URL], {}, "early"
    )
    await runtime.backend.prepare_execution([runtime.host_url(HOST_URL)])
    assert "eth" not in await sh(runtime, interfaces)
    await reaches_host(runtime)
    await until_true(runtime, ": > go; grep -q ended early")
    assert await runtime.read("early") == b"from the host\nended\n"
    await runtime.set_network(NetworkPolicyConfig(allow=["other.invalid"]))
    denied = await runtime.run(["python3", "-c", FETCH, HOST_URL], {"no_proxy": ""})
    assert denied.exit_code == 1 and "403" in denied.stderr, denied
    await runtime.backend.prepare_setup()
    assert "eth" in await sh(runtime, interfaces)


async def cleanup_and_faults(runtime):
    process = await runtime.exec(["sleep", "600"], {})
    for _ in range(2):
        await asyncio.to_thread(runtime.backend.cleanup)
    for call in (lambda: runtime.run(["true"], {}), process.wait, process.poll):
        with raises(SandboxError, "stopped"):
            await call()


async def bad_settings():
    with raises(TypeError, "in a profile"):
        config(options={"env": {"KEY": "hunter2"}})
    with raises(ValueError, "is not a rule"):
        config("Docker", allow=["a*b.invalid"])
    Path("other.toml").write_text('type = "docker"')
    for settings, text in [
        (config(options={"lifetim": 1}), "lifetime"),
        (config(profile="other.toml"), "The profile is for docker"),
        (config("Docker", options={"network": "none"}), "`allow` or `block`"),
    ]:
        with raises(SandboxError, text):
            async with provision_runtime(settings):
                pass


def rules():
    routes = ["http://127.0.0.1:1/v1", "https://tools.invalid/mcp"]
    closed = NetworkPolicyConfig(allow=[])
    assert egress_policy(closed, routes[:1]) == "none"
    assert egress_policy(closed, routes) == ar.Network(allow=["tools.invalid:443"])
    blocking = NetworkPolicyConfig(block=["a.invalid", "*.b.invalid", "10.0.0.1", "10.0.0.0/8"])
    assert egress_policy(blocking, routes).block == (*blocking.block, "*.a.invalid")
    with raises(ar.ConfigError, "needs x.a.invalid"):
        egress_policy(blocking, ["https://x.a.invalid"])


def cleanup_with_no_loop_running():
    for loop_is_closed in (False, True):
        backend = make_backend(config())
        backend.cleanup()  # Before a start, there is nothing to do.
        with asyncio.Runner() as runner:
            runner.run(backend.start())
            scratch = Path(runner.run(sh(backend.bind(), "pwd")))
            assert scratch.exists()
            if loop_is_closed:
                runner.close()
            backend.cleanup()
            assert not scratch.exists()


async def main():
    cls, isolated = backend_cls(config()), NAME != "Subprocess"
    assert cls.is_local and cls.SUPPORTS_PORT_EXPOSURE and not cls.SUPPORTS_COMPOSE
    assert cls.SUPPORTS_TASK_IMAGES == cls.SUPPORTS_USER_SWITCHING == isolated
    async with provision_runtime(config(**SETTINGS), env={"A": "a"}) as runtime:
        assert await sh(runtime, "echo $FROM_PROFILE") == "yes"
        await commands_and_files(runtime)
        await streaming(runtime)
        await ports(runtime)
        if isolated:
            assert await sh(runtime, "pwd") == runtime.config.workdir == "/app"
            await users(runtime)
        if NAME in ("Docker", "Bubblewrap"):
            await network_phases(runtime)
        if NAME == "Prime":
            await runtime.backend.prepare_execution([runtime.host_url(HOST_URL)])
            await reaches_host(runtime)
        print(runtime.info.id, flush=True)
        await cleanup_and_faults(runtime)


asyncio.run(main())
if NAME == "Subprocess":
    asyncio.run(bad_settings())
    rules()
    cleanup_with_no_loop_running()
