"""What options become on the wire, and what the platform's clocks become here."""

import asyncio
import logging

import pytest

import anyruntime as ar

from ..support.waiting import until


async def sent(cloud, **options):
    async with ar.create("prime", **options):
        return cloud.sandboxes()[0]["request"]


@pytest.mark.parametrize(
    ("options", "minutes"),
    [
        ({}, (-1, 60)),
        ({"idle_timeout": None}, (-1, None)),
        ({"lifetime": 61, "idle_timeout": 30}, (2, 1)),
        ({"lifetime": "10m"}, (10, None)),
        ({"lifetime": "2h", "vm": True}, (120, 60)),
        ({"idle_timeout": "24h"}, (-1, 1440)),
        ({"keep_on_error": "2h"}, (-1, 123)),
        ({"linger": "1m", "idle_timeout": None}, (-1, 4)),
        ({"linger": "24h"}, (-1, None)),
    ],
)
async def test_timeouts_are_sent_in_whole_minutes(cloud, options, minutes):
    request = await sent(cloud, **options)
    assert (request["timeout_minutes"], request.get("idle_timeout_minutes")) == minutes


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"vm": False}, "retired containers"),
        ({"guaranteed": True}, "applied to containers"),
        ({"lifetime": 0}, "more than 0"),
        ({"idle_timeout": "25h"}, "at most 24 hours"),
        ({"lifetime": "1m", "idle_timeout": "2m"}, "longer than lifetime"),
        ({"cpus": 0.5}, "whole number"),
        ({"gpu": 2}, "name a type"),
        ({"labels": {"a=b": "c"}}, "cannot hold '='"),
        ({"mounts": "/a:/b"}, "cannot honour 'mounts'"),
        ({"volumes": "data"}, "name:target"),
        ({"compose": "compose.yaml", "image": "x"}, "host_image"),
        ({"compose": "compose.yaml", "shm_gb": 1}, "shm_gb belongs in the Compose file"),
        ({"platform": "linux/arm64", "arch": "amd64"}, "contradicts arch"),
        ({"platform": "linux/arm/v7"}, "no VMs for the platform linux/arm/v7"),
        ({"extra_hosts": "me:host-gateway"}, "no 'host-gateway'"),
        ({"tmpfs": "/scratch"}, "cannot honour 'tmpfs'"),
        ({"ulimits": "nofile=64"}, "cannot honour 'ulimits'"),
        ({"read_only": True}, "cannot honour 'read_only'"),
        ({"container_overlay": {"Hostname": "a"}}, "cannot honour 'container_overlay'"),
        ({"build_target": "test"}, "cannot honour 'build_target'"),
        ({"network": {"allow": ["[::1]:80"]}}, "IPv6"),
        ({"network": {"block": ["example.com:22"]}}, "ports 80 and 443"),
        ({"network": {"allow": [f"h{n}.example" for n in range(1025)]}}, "more than 1024"),
    ],
)
def test_what_the_platform_cannot_take_is_refused_up_front(options, reason):
    with pytest.raises(ar.ConfigError, match=reason):
        ar.create("prime", **options)


async def test_platform_is_sent_as_arch(cloud):
    assert (await sent(cloud, platform="Linux/AArch64"))["arch"] == "arm64"


async def test_resources_and_placement(cloud):
    request = await sent(
        cloud,
        image="org/task:1",
        cpus=4,
        memory_gb=8,
        disk_gb=20,
        gpu="H100_80GB:2",
        region="eu",
        arch="ARM64",
        labels={"run": "a b=c"},
        volumes=["data:/data: RO", ar.PrimeVolume(name="team/out", target="/out")],
        env={"TOKEN": "s3cret"},
    )
    expected = {
        "docker_image": "org/task:1",
        "cpu_cores": 4,
        "memory_gb": 8,
        "disk_size_gb": 20,
        "gpu_type": "H100_80GB",
        "gpu_count": 2,
        "region": "eu",
        "arch": "arm64",
        "vm": True,
        "idempotency_key": request["name"],
        "volumes": [
            {"name": "data", "mount_path": "/data", "read_only": True},
            {"name": "team/out", "mount_path": "/out", "read_only": False},
        ],
    }
    assert {key: request[key] for key in expected} == expected
    assert {"anyruntime", "run=a b=c"} <= {*request["labels"]}
    assert "s3cret" not in str(request)


POLICIES = [
    ("none", ([], None)),
    ("open", (None, [])),
    (ar.Network(allow=[]), ([], None)),
    (ar.Network(block=[]), (None, [])),
    (ar.Network(allow=["*", "a.example"]), (None, [])),
    (ar.Network(block=["*"]), ([], None)),
    (
        ar.Network(allow=[" *.Example.COM.:443", "10.1.2.3"]),
        (["*.example.com:443", "10.1.2.3"], None),
    ),
    (ar.Network(block=["10.0.0.0/8:22", "*:25"]), (None, ["10.0.0.0/8:22", "0.0.0.0/0:25"])),
]


def applied(cloud):
    policy = cloud.sandboxes()[0]["policy"]
    allow, deny = policy.get("allowlist"), policy.get("denylist")
    return allow, [] if allow is None and deny is None else deny


async def test_a_policy_is_the_same_at_start_and_later_and_is_awaited(cloud):
    async with ar.create("prime") as changing:
        cloud.configure(policy_delay=0.15)
        for policy, lists in POLICIES:
            await changing.set_network(policy)
            assert applied(cloud) == lists
    for policy, lists in POLICIES:
        async with ar.create("prime", network=policy):
            assert applied(cloud) == lists


async def test_a_policy_in_doubt_ends_the_sandbox(cloud):
    async with ar.create("prime") as rt:
        with pytest.raises(ar.Unsupported, match="IPv6"):
            await rt.set_network(ar.Network(block=["::1"]))
        assert await rt.alive()
        cloud.inject("set_egress", 500)
        with pytest.raises(ar.SandboxGone, match="network could not be changed"):
            await rt.set_network("none")
        await until(lambda: not cloud.sandboxes())


@pytest.mark.parametrize("idle_report", ["TIMEOUT", "TERMINATED"])
@pytest.mark.parametrize(
    ("options", "seconds", "reason"),
    [
        ({}, 3601, "idle"),
        ({"lifetime": "2h"}, 3601, "idle"),
        ({"lifetime": "10m"}, 601, "lifetime"),
        ({"lifetime": "2h", "idle_timeout": None}, 7201, "lifetime"),
    ],
)
async def test_expiry_on_the_platform_gives_its_reason(
    cloud, idle_report, options, seconds, reason
):
    cloud.configure(idle_report=idle_report)
    async with ar.create("prime", **options) as rt:
        await until(lambda: not cloud.sandboxes()[0]["streams"])  # A stream counts as activity.
        cloud.advance(seconds - 30)
        assert cloud.sandboxes()
        cloud.advance(30)
        with pytest.raises(ar.SandboxGone) as caught:
            await rt.run(["true"])
        assert caught.value.reason == reason


@pytest.mark.parametrize("is_generous", [False, True])
async def test_a_long_silent_command_does_not_idle_out(cloud, is_generous):
    cloud.configure(
        job_seconds=200, job_polls_reset_idle=is_generous, running_job_holds_idle=is_generous
    )
    async with ar.create("prime", idle_timeout=1) as rt:
        running = asyncio.create_task(rt.run(["sleep", "200"]))
        await until(lambda: cloud.requests("launch"))
        for _ in range(4):
            cloud.advance(50)
            seen = len(cloud.requests("start"))
            await until(lambda: running.done() or len(cloud.requests("start")) > seen)  # noqa: B023
        assert (await running).ok


async def test_a_first_use_image_build_is_reported_and_has_its_own_deadline(cloud, caplog):
    caplog.set_level(logging.INFO, "anyruntime.progress")
    cloud.configure(image_build_seconds=600)
    with pytest.raises(ar.StartFailed, match=r"build a VM image of big:1 .* `build_timeout`"):
        await ar.create("prime", image="big:1", start_timeout=0.2, build_timeout=1).start()
    caplog.clear()
    starting = asyncio.create_task(ar.create("prime", image="big:2", start_timeout=0.2).start())
    await until(lambda: starting.done() or caplog.text.count("building a VM image of big:2") > 2)
    assert starting.cancel()
    await asyncio.wait([starting])


async def test_a_slow_start_is_waited_for_and_a_stuck_one_is_deleted(cloud):
    cloud.configure(provision_seconds=0.5)
    async with ar.create("prime") as rt:
        assert rt.id == cloud.sandboxes()[0]["id"]
    cloud.configure(provision_seconds=600)
    with pytest.raises(ar.StartFailed, match="`start_timeout`"):
        await ar.create("prime", start_timeout=0.5).start()


async def test_public_ports_are_one_lan_rule_that_goes_with_them(cloud):
    def public():
        return [(rule["from"], rule["ports"]) for n in cloud.networks() for rule in n["rules"]]

    cloud.configure(lan_delay=0.2)
    cloud.inject("create_network", "cut")  # The SDK then makes a second.
    async with ar.create("prime", public_domain="example.test") as rt:
        first, again, other = [await rt.expose(port, public=True) for port in (80, 80, 8000)]
        assert (first.url, first.port) == (f"https://80-{rt.id}.example.test", 443)
        assert (len(cloud.networks()), public()) == (1, [("internet", [80, 8000])])
        assert cloud.networks()[0]["synced"]
        for endpoint in (first, first, other):
            await endpoint.close()
        assert public() == [("internet", [80])]
        await again.close()
        assert public() == []
    assert len(cloud.requests("create_network")) == 2


async def test_other_backends_have_no_public_ports():
    async with ar.create("subprocess") as rt:
        with pytest.raises(ar.Unsupported, match="no public addresses"):
            await rt.expose(80, public=True)
