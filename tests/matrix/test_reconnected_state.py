"""What a sandbox keeps from one owner to the next: its options, its policy and its snapshots."""

import asyncio
import os

import pytest

import anyruntime as ar
from anyruntime._kit.record import options_to_record

from ..support.reconnecting import (
    LONG,
    left_running,
    listed,
    on_reconnecting_backends,
    until_none_is_left,
)
from ..support.servers import echo, serving, serving_files
from ..support.specs import BARE_PRIME, BUSYBOX, DEBIAN, DOCKER, on_containers, source_of
from ..support.waiting import exists, until

GOOD, OTHER = ar.Network(allow=["good.test"]), ar.Network(allow=["other.test"])


def small(spec):
    """An image with no Python is small, so its snapshots are quick. Prime needs bash in it."""
    return {"image": BARE_PRIME.image if spec.type == "prime" else BUSYBOX, "network": "none"}


@pytest.fixture
def web(internet, tmp_path):
    """Every name leads to one server of this test's."""
    (tmp_path / "page").write_text("served")
    with serving_files(tmp_path) as port:
        internet.ports[80] = port
        yield internet


async def reached(rt):
    script = 'for h in good other; do curl -sfm 60 -o /dev/null "$h.test/page" && echo $h; done'
    return (await rt.shell(script)).stdout.split()


async def has_route(rt):
    return len((await rt.read_text("/proc/net/route")).splitlines()) > 1


@on_containers()
async def test_a_policy_holds_with_no_owner_and_works_under_the_next(spec, lingering, web):
    later = "until [ -e go ]; do sleep 0.05; done; curl -sf good.test/page > a; mv a fetched"
    async with ar.create(lingering, network=GOOD) as first:
        await first.start_job(["sh", "-c", later])
        # A visitor can look around while there is no owner.
        async with await ar.connect(spec, first.name) as visitor:
            assert await reached(visitor) == ["good"]
            await first.detach()
            web.dialled.clear()
            assert (await reached(visitor), await has_route(visitor)) == ([], False)
            assert web.dialled == []
    async with await ar.connect(spec, first.name, network="open") as second:
        assert (second.network_policy, await reached(second)) == (GOOD, ["good"])
        assert not await has_route(second)
        assert (await second.shell("curl -sf --noproxy '*' good.test/page")).stdout == "served"
        await second.write_text("go", "")
        await until(lambda: exists(second, "fetched"))
        assert await second.read_text("fetched") == "served"


@on_containers()
async def test_visitors_and_the_next_owner_follow_a_changed_policy(spec, lingering, web):
    async with ar.create(lingering) as first, await ar.connect(spec, first.name) as visitor:
        assert await has_route(visitor)
        await first.set_network(GOOD)
        assert (await reached(visitor), await has_route(visitor)) == (["good"], False)
        await first.set_network(OTHER)
        assert await reached(visitor) == ["other"]
        await first.detach()
        async with await ar.connect(spec, first.name) as second:
            assert second.network_policy == OTHER
            assert (await reached(second), await has_route(second)) == (["other"], False)
            await second.set_network("open")
            assert await has_route(second)
            assert (await visitor.shell("env | grep -i _proxy")).stdout == ""
            await second.detach()
        async with await ar.connect(spec, first.name) as third:
            assert await has_route(third)
            await third.set_network("none")
            assert not await has_route(third)


@on_reconnecting_backends
async def test_ports_close_with_their_harness_and_can_be_opened_again(spec, lingering):
    call = "import socket, sys; socket.create_connection(sys.argv[1:])"
    async with serving(echo) as port:
        async with ar.create(lingering) as first:
            inside = await first.reach_host(port)
            argv = ["python3", "-c", call, inside.host, str(inside.port)]
            assert (await first.run(argv)).ok
            await first.detach()
        async with await ar.connect(spec, first.name) as second:
            assert not (await second.run(argv)).ok
            await second.reach_host(port, at=inside.port)
            assert (await second.run(argv)).ok


async def snapshots_of(config, name):
    return [found for found in await ar.list_snapshots(config) if found.source == name]


async def until_no_snapshot_is_left(config, name):
    async def is_empty():
        return not await snapshots_of(config, name)

    await until(is_empty)


@on_reconnecting_backends
@pytest.mark.slow("prime")
async def test_the_next_owner_forks_and_a_copy_outlives_it(spec, lingering, caplog):
    name = await left_running(lingering, **small(spec))
    async with await ar.connect(spec, name) as source:
        await source.write_text("state", "saved")
        await (await source.snapshot()).delete()
        kept, stopped = await source.fork(2)
        await kept.detach()
        await stopped.stop()
    async with await ar.connect(spec, kept.name) as copy:
        assert await copy.read_text("state") == "saved"
        (grandchild,) = await copy.fork(1)
        async with grandchild:
            assert await grandchild.read_text("state") == "saved"
    await until_no_snapshot_is_left(spec, name)
    assert caplog.messages == []


@on_reconnecting_backends
async def test_a_killed_harness_leaves_no_snapshot_under_a_lingering_copy(spec, plain, harness):
    program = harness(f"""
        with ar.sync.create({source_of(plain)}, **{small(spec)}) as source:
            (copy,) = source.fork(1, linger={LONG})
        print(source.name, copy.name)
        input()
    """)
    source, copy = (await program.line()).split()
    assert await snapshots_of(spec, source)
    await program.kill()
    await (await ar.connect(spec, copy)).stop()
    await until_none_is_left(plain)
    await until_no_snapshot_is_left(spec, source)


@on_reconnecting_backends
@pytest.mark.slow("prime", "docker")
async def test_a_pool_keeps_only_the_sandbox_of_a_failed_block(spec, lingering):
    def use_pool():
        sources = []

        def setup(rt):
            sources.append(rt.name)
            rt.write_text("state", "saved")

        with ar.sync.Pool(
            lingering, size=0, setup=setup, keep_on_error=LONG, **small(spec)
        ) as pool:
            with pool.acquire() as rt:
                rt.run(["true"])
            with pytest.raises(KeyError) as caught, pool.acquire() as rt:
                raise KeyError
        assert rt.name in caught.value.__notes__[0]
        return *sources, rt.name

    source, kept = await asyncio.to_thread(use_pool)

    async def only_that_is_left():
        return [found.name for found in await listed(lingering)] == [kept]

    await until(only_that_is_left)
    async with await ar.connect(spec, kept) as rt:
        assert await rt.read_text("state") == "saved"
    await until_no_snapshot_is_left(spec, source)


@on_containers()
async def test_the_next_owner_has_the_same_options(spec, lingering, tmp_path):
    options = {
        "name": "Org/task",
        "env": {f"V{n}": os.urandom(50_000).hex() for n in range(4)} | {"ODD": "\u00e9\n\"'"},
        "user": "nobody",
        "workdir": "/tmp",
        "mounts": [f"{tmp_path}:/data"],
        "read_only": True,
        "tmpfs": ["/tmp:size=8m"],
        "ulimits": {"nofile": (512, 1024)},
        "extra_hosts": {"db": "127.0.0.9"},
        "network": ar.Network(block=["*.bad.test"]),
        "lifetime": "1h",
    }
    async with ar.create(lingering, **options) as first:
        before = await first.shell(script := "env | sort; id; pwd; ulimit -n", check=True)
        await first.detach()
    async with await ar.connect(spec, first.name, response_timeout=77) as second:
        assert second.config == ar.create(first.config, response_timeout=77).config
        assert second.capabilities == first.capabilities
        assert (await second.shell(script)).stdout == before.stdout


@pytest.mark.docker
@pytest.mark.parametrize("spec", [DOCKER], ids=["docker"])
@pytest.mark.parametrize("image", [DEBIAN, BUSYBOX])
async def test_a_guest_that_is_not_root_is_entered_as_its_user(spec, lingering, image):
    name = await left_running(lingering, image=image, user="65534", cap_drop="ALL", workdir="/tmp")
    async with await ar.connect(spec, name) as rt:
        assert ar.Capability.USER_SWITCHING not in rt.capabilities
        assert (await rt.run(["id", "-u"])).stdout == "65534\n"


_COMMON = {
    "name": "n",
    "image": "i",
    "workdir": "/w",
    "user": "u:g",
    "env": {"A": "b"},
    "labels": {"a": "b"},
    "cpus": 1,
    "memory_gb": 0.5,
    "platform": "linux/arm64",
    "shm_gb": 1,
    "lifetime": "1h",
    "idle_timeout": "10m",
    "linger": 5,
    "keep_on_error": "1m",
    "tmpfs": ["/t:size=1m"],
    "ulimits": ["nofile=1:-1"],
    "read_only": True,
    "pull": "never",
    "extra_hosts": {"db": "::1"},
    "guest_image": "g",
    "fallback_workdir": "/f",
}
_LOCAL = {"mounts": ["/tmp:/a:rw", "/tmp:/b"], "pids_limit": 99, "network": OTHER}
_ENGINE = {
    "command": ["a", "b"],
    "cap_add": ["SYS_PTRACE"],
    "cap_drop": "ALL",
    "container_overlay": {"HostConfig": {"Sysctls": {"a": "1"}, "Dns": ["127.0.0.9"]}},
}
_BUILT = {"dockerfile": __file__, "build_context": "/tmp", "build_args": {"A": "b"}}
_POD = {
    "pull_secrets": ["s"],
    "node_selector": {"a": "b"},
    "tolerations": [{"key": "k"}],
    "restricted": False,
    "pod_overlay": {"spec": {"priority": 1}},
    "gpu": "A100:2",
}


@pytest.mark.parametrize(
    "config",
    [
        ar.DockerConfig(**_COMMON, **_LOCAL, **_ENGINE, gpu=2, disk_gb=1, oci_runtime="runsc"),
        ar.DockerConfig(**_BUILT, build_target="t", network="none"),
        ar.DockerConfig(snapshot="anyruntime-snapshot:0123456789abcdef"),
        ar.PodmanConfig(**_COMMON, **_LOCAL, **_ENGINE),
        ar.BubblewrapConfig(**_COMMON, **_LOCAL),
        ar.KubernetesConfig(**_COMMON, **_POD),
        ar.PrimeConfig(volumes=["v:/v:ro"], region="r", arch="arm64", network=GOOD),
    ],
    ids=lambda config: config.type,
)
def test_options_survive_as_json(config):
    recorded, access = options_to_record(config), config._options_for("access")
    assert recorded.keys().isdisjoint(access)
    callers = {name: value for name, value in config._given().items() if name in access}
    assert type(config)(**recorded, **callers) == config
