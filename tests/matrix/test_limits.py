"""Passing a limit of docs/security.md is refused, under a cap on memory and CPU time.

Compose's limits are tested with Compose. Each test here checks many limits in one child, as the
child's imports take longer than the refusals do.
"""

import pytest

from ..support.capped import run_capped
from ..support.packages import ROOT

pytestmark = pytest.mark.lengthy

SETUP = """
from pathlib import Path
from pytest import raises
tmp = Path(sys.argv[1])
"""


@pytest.fixture
def capped(tmp_path):
    def run(program, setup="", **caps):
        env = {"PYTHONPATH": f"{ROOT}:{ROOT}/src"}
        run_capped(program, tmp_path, setup=SETUP + setup, env=env, **caps)

    return run


def sparse(path, size):
    with path.open("wb") as file:
        file.truncate(size)


def test_the_limits_of_commands(capped):
    capped("""
        with ar.sync.create() as rt:
            with raises(ar.ConfigError, match=r"argv\\[1\\], at 131072 bytes"):
                rt.run(["true", "a" * 2**17])
            with raises(ar.ConfigError, match=r"env\\['A'\\]"):
                rt.run(["true"], env={"A": "a" * 2**17})
            with raises(ar.ConfigError, match="2 MiB in all"):
                rt.run(["true", *["a" * 2**16] * 32])
            with raises(ar.ConfigError, match="1 to 4095 bytes"):
                rt.read_bytes("a" * 4096)
            result = rt.run(["head", "-c", "50000000", "/dev/zero"])
            assert (len(result.stdout_bytes), result.truncated) == (10 * 2**20, True)
    """)


def test_the_limits_of_descriptors(capped):
    capped("""
        resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64))
        async def main():
            async with ar.create() as rt:
                with raises(ar.SandboxFull, match="did not run"):
                    for _ in range(64):
                        await rt.spawn(["cat"])
                held = []
                with raises(OSError):
                    while True:
                        held.append(os.dup(0))
                with raises(ar.StartFailed, match="ulimit -n"):
                    await ar.create().start()
                for descriptor in held:
                    os.close(descriptor)
        asyncio.run(main())
    """)


def test_the_limits_of_files(capped, tmp_path):
    sparse(tmp_path / "huge", 2**33)
    sparse(tmp_path / "over", 100 * 2**20 + 1)
    (tmp_path / "deep" / ("d/" * 200)).mkdir(parents=True)
    (tmp_path / "many").mkdir()
    for number in range(3000):
        (tmp_path / "many" / str(number)).touch()
    capped("""
        with ar.sync.create(workdir=str(tmp)) as rt:
            with raises(ar.FileTooLarge):
                rt.read_bytes("over")
            with raises(ar.FileTooLarge):
                rt.download("huge", tmp / "huge-copy", max_bytes=2**20)
            with raises(ar.FileTooLarge, match="1,000 entries"):
                rt.download("many", tmp / "many-copy", max_bytes=0)
            with raises(OSError, match="too long"):
                rt.download("deep", tmp / "deep-copy")
            with raises(OSError, match="200 folders"):
                rt.upload(tmp / "deep", "deep-copy")
    """)
    assert len(list((tmp_path / "many-copy").iterdir())) == 1000


def test_the_limits_of_what_a_guest_sends(capped):
    program = """
        replies = {
            "oversized frame": f.data_header(CALL, f.STDOUT, 2**20 + 1),
            "a message of": result(exit_code=0, padding="x" * 2**16),
            "credit": f.frame(CALL, f.STARTED) + data(bytes(f.CHUNK)) * 80,
        }
        async def main():
            for cause, reply in replies.items():
                async with ScriptedGuest(reply) as rt:
                    with raises(ar.SandboxGone, match=cause):
                        await (await rt.spawn(["true"])).wait()
        asyncio.run(main())
    """
    setup = "from tests.matrix.test_hostile_guest import CALL, ScriptedGuest, data, f, result"
    capped(program, setup)


def test_the_limit_of_an_mcp_message(capped):
    program = """
        server = "import sys; input(); sys.stdout.write('a' * 80 * 2**20); sys.stdin.read()"
        installed = Installed(
            python=sys.executable, bin_dir="/", cached=True, uploaded=False, _programs=frozenset()
        )
        async def main():
            async with (
                ar.create() as rt,
                stdio(rt, installed, ["python", "-c", server]) as streams,
                ClientSession(*streams) as session,
            ):
                with raises(Exception, match="more than 64 MiB"):
                    await session.initialize()
        asyncio.run(main())
    """
    setup = "from mcp import ClientSession\nfrom anyruntime.mcp import Installed, _transport, stdio"
    capped(program, setup)


def test_the_limits_of_toml(capped):
    program = """
        key = "a." * 40_000 + "a"
        profiles = [
            ("#" * 2**20, "over 1 MiB"),
            ("cpus = " + "9" * 500_000, "64 bits"),
            ("lifetime = [0x" + "f" * 500_000 + "]", "64 bits"),
            (f"{key} = 1", "50 levels"),
            (f"[{key}]", "50 levels"),
            ("a = {" + '"a" . ' * 40_000 + "a = 1}", "50 levels"),
            (f"a = '''x''''\\n{key} = 1", "50 levels"),
            ("a = " + "[" * 51 + "]" * 51, "50 levels"),
            ("a = " + "{a=" * 5000, "50 levels"),
            ("".join(f"k{n}{'.a' * 45} = 1\\n" for n in range(10_000)), "20,000 keys"),
            ("a = " + '"\\\\' * 400_000, "not valid TOML"),
        ]
        for text, message in profiles:
            (tmp / "p.toml").write_text(f'type = "docker"\\n{text}')
            with raises(ar.ConfigError, match=message):
                ar.create(tmp / "p.toml")
        with raises(ar.ConfigError, match="50 levels"):
            scripts._spec(f"# /// script\\n# {key} = 1\\n# ///\\n")
        (tmp / "pyproject.toml").write_text(f"{key} = 1")
        with raises(ar.InstallFailed, match="50 levels"):
            sources.read_toml(tmp / "pyproject.toml")
    """
    capped(program, "from anyruntime import scripts\nfrom anyruntime._install import sources")


def test_the_limits_of_builds_and_options(capped, tmp_path):
    sparse(tmp_path / "Dockerfile", 16 * 2**20 + 1)
    # Links to one folder make many files out of few.
    (tmp_path / "files").mkdir()
    (tmp_path / "package").mkdir()
    for number in range(317):
        (tmp_path / "files" / str(number)).touch()
        (tmp_path / "package" / str(number)).symlink_to("../files")
    (tmp_path / "large").mkdir()
    sparse(tmp_path / "large" / "data", 2**30 + 1)
    program = """
        with raises(ar.ConfigError, match="over 16 MiB"):
            read_dockerfile(tmp)
        for project in ("large", "package"):
            with raises(ar.InstallFailed, match="1 GiB or 100,000 files"):
                asyncio.run(list_files(tmp / project))
        with raises(ar.ConfigError, match="not an image name"):
            ar.create("docker", image="a" * 513)
        with raises(ar.ConfigError, match="24 hours"):
            ar.create("prime", idle_timeout="25h")
        with raises(ar.Unsupported, match="1024 rules"):
            egress_lists(ar.Network(allow=[f"h{n}.example.com" for n in range(1025)]))
    """
    setup = """
from anyruntime._install.wheels import list_files
from anyruntime._images.build_context import read_dockerfile
from anyruntime.backends.prime._config import egress_lists
"""
    capped(program, setup, cpu_seconds=60)


def test_the_limits_of_the_proxy(capped):
    setup = """
from anyruntime._channel import admission, egress
from anyruntime._channel.proxy import BadRequest, RequestParser
"""
    program = """
        for start in (b"GET http://a.test/", b"GET http://a.test/ HTTP/1.1\\r\\nA: "):
            parser = RequestParser()
            parser.feed(start + b"a" * 120_000)
            with raises(BadRequest):
                parser.feed(b"a" * 20_000)

        async def count_admitted(works):
            tasks = [asyncio.create_task(work) for work in works]
            for _ in range(10):  # None of them waits for anything but its turn.
                await asyncio.sleep(0)
            count = len(admitted)
            for task in tasks:
                task.cancel()
            await asyncio.wait(tasks)
            admitted.clear()
            return count

        async def stay(*_):
            admitted.append(None)
            await asyncio.Event().wait()

        async def connect(slots, destination):
            async with slots.take(destination):
                await stay()

        async def main():
            slots, many = admission.OutboundSlots(), range(admission.MAX_CLIENTS)
            assert await count_admitted(connect(slots, "one") for _ in many) == 256
            assert await count_admitted(connect(slots, number) for number in many) == 384
            way_out = egress.Egress("box", ar.Network(allow=["*.test"]))
            assert await count_admitted(way_out.open_ports(f"a{n}.test") for n in many) == 32
            clients, tasks = admission.Clients(), [asyncio.create_task(stay()) for _ in range(5000)]
            for task in tasks:
                clients.admit(task)
            assert [task for task in tasks if not task.cancelling()] == tasks[-768:]

        admitted, egress.resolve = [], stay
        asyncio.run(main())
    """
    capped(program, setup)


def test_the_limits_of_a_guest_s_lookups(capped):
    """The guest is a stand-in, which asks for more names at once than a real one would."""
    setup = """
from ipaddress import ip_address
from anyruntime._channel import admission, egress, lookups
from tests.support.waiting import until
"""
    program = """
        class Guest:
            has_ended = False

            def __init__(self, names):
                self.names, self.answers, self.ports = list(names), [], set()

            def open(self, request, *_, **__):
                return Call(self, request)

        class Call:
            def __init__(self, guest, request):
                self.guest, self.request = guest, request

            async def result(self):
                guest, request = self.guest, self.request
                await asyncio.sleep(0)
                match request["op"]:
                    case "next_lookup" if guest.names:
                        return {"name": guest.names.pop()}
                    case "answer_lookup":
                        guest.answers.append(request["address"])
                    case "listen":
                        guest.ports.add((request["host"], request["port"]))
                        return {"port": request["port"]}
                    case "unlisten":
                        guest.ports.remove((request["host"], request["port"]))
                    case _:
                        await asyncio.Event().wait()

            settle = wait_until_started = result

            def cancel(self):
                pass

        async def resolve(name):
            await may_resolve.wait()
            return [ip_address("93.184.216.34")]

        async def main():
            guest = Guest(f"a{n}.test" for n in range(5000))
            way_out = egress.Egress("box", ar.Network(allow=["*.test:443"]))
            answering = lookups.Lookups(guest, way_out, None, admission.Clients())
            await until(lambda: len(guest.answers) >= 5000 - 256)
            assert guest.answers == [None] * (5000 - 256)
            may_resolve.set()
            await until(lambda: len(guest.answers) == 5000 and len(guest.ports) == 128)
            assert len({*guest.answers[-256:]} - {None}) == 256
            assert {address for address, _ in guest.ports} == {*guest.answers[-128:]}
            await answering.close()
            assert not guest.ports

        egress.resolve, may_resolve = resolve, asyncio.Event()
        asyncio.run(main())
    """
    capped(program, setup)


def test_the_limits_of_relayed_connections(capped):
    setup = """
from contextlib import asynccontextmanager, closing
from functools import partial
from anyruntime._channel import egress, proxy
from anyruntime._channel.ports import Listener, relay_to_harness
from anyruntime._channel.sockets import HarnessSocket
from tests.support.servers import serving
from tests.support.waiting import until
"""
    program = """
        _cap(resource.RLIMIT_NOFILE, 2048)

        async def stay(reader, writer):
            served.append(await reader.readline())
            await reader.read()

        async def endless_head(reader, writer):
            writer.write(b"HTTP/1.1 200 OK\\r\\nA: ")
            while True:
                writer.write(b"a" * 2**16)
                await writer.drain()

        @asynccontextmanager
        async def dial(host, port, is_plain):
            with closing(await HarnessSocket.dial(str(host), port)) as server:
                yield egress.Route(server)

        @asynccontextmanager
        async def listening(rt, handler):
            await (listener := Listener(handler)).listen(await rt._current_channel())
            yield listener.number
            await listener.close()

        async def ask(port, request):
            reader, writer = await asyncio.open_connection("127.0.0.1", port)
            writer.write(request)
            return reader, writer

        async def main():
            async with ar.create() as rt:
                async with (
                    serving(stay) as port,
                    listening(rt, partial(relay_to_harness, port)) as at,
                ):
                    clients = [await ask(at, b"%d\\n" % number) for number in range(300)]
                    await until(lambda: len(served) >= 256)
                    await rt.run(["sleep", "0.2"])
                    assert len(served) == 256
                    for _, writer in clients:
                        writer.close()
                    await until(lambda: len(served) == 300)
                async with (
                    serving(endless_head) as port,
                    listening(rt, partial(proxy.serve, dial)) as at,
                ):
                    request = b"GET http://127.0.0.1:%d/ HTTP/1.0\\r\\n\\r\\n" % port
                    reader, writer = await ask(at, request)
                    assert (await reader.read()).startswith(b"HTTP/1.1 502 ")
                    writer.close()

        served = []
        asyncio.run(main())
    """
    capped(program, setup)
