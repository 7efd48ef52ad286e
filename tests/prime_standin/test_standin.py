"""The stand-in's limits and faults bite, as seen through the real SDK."""

import asyncio
import os

import prime_sandboxes as sdk
import pytest

from .client import CONTRARY

DEBIAN = "anyruntime-test:debian"


async def create(client, image=DEBIAN, **fields):
    request = sdk.CreateSandboxRequest(name="test", docker_image=image, **fields)
    return (await client.create(request)).id


async def read_all(stream):
    return b"".join([chunk async for chunk in stream])


@pytest.fixture
async def simulated(simulated_prime):
    async with sdk.AsyncSandboxClient() as client:
        yield client
    simulated_prime.reset()


@pytest.fixture
async def client(prime):
    async with sdk.AsyncSandboxClient() as client:
        yield client
    prime.reset()


async def test_limits(simulated):
    for fields in ({"cpu_cores": 0.5}, {"timeout_minutes": 0}, {"idempotency_key": "k" * 129}):
        with pytest.raises(sdk.APIError, match="HTTP 422"):
            await create(simulated, **fields)
    box = await create(simulated)
    with pytest.raises(sdk.APIError, match="413"):
        await simulated.upload_bytes(box, "/big", bytes((16 << 20) + 1), "big")
    await simulated.upload_bytes(box, "/big", bytes((10 << 20) + 1), "big")
    with pytest.raises(sdk.SandboxFileTooLargeError):
        await simulated.read_file(box, "/big", offset=0, length=1)


async def test_paging_and_bulk_delete(simulated_prime, simulated):
    simulated_prime.configure(max_per_page=2)
    boxes = [await create(simulated, labels=[label]) for label in "aaba"]
    first = await simulated.list(labels=["a"])
    second = await simulated.list(labels=["a"], cursor=first.next_cursor)
    assert [box.id for box in first.sandboxes + second.sandboxes] == [*boxes[:2], boxes[3]]
    assert (await simulated.bulk_delete(labels=["b"])).succeeded == [boxes[2]]
    await simulated.bulk_delete()
    assert simulated_prime.sandboxes() == []


async def test_the_clock(simulated_prime, simulated):
    simulated_prime.configure(token_seconds=90, running_job_holds_idle=True)
    idle, busy = [await create(simulated, idle_timeout_minutes=1) for _ in range(2)]
    job = await simulated.start_background_job(busy, "echo '- watch 0 0 0'")  # No news comes.
    assert not (await simulated.get_background_job(busy, job)).completed
    simulated_prime.advance(101)
    assert (await simulated.get(idle)).status == "TIMEOUT"
    assert not (await simulated.get_background_jobs([job]))[0].completed
    await simulated.execute_command(busy, "true")
    assert len(simulated_prime.requests("auth")) == 1


async def test_faults(simulated_prime, simulated):
    simulated_prime.inject("create", 402)
    with pytest.raises(sdk.PaymentRequiredError):
        await create(simulated)
    simulated_prime.inject("create", "late")
    with pytest.raises(TimeoutError):
        await asyncio.wait_for(create(simulated), 0.3)
    assert simulated_prime.sandboxes() == []
    simulated_prime.release()
    (box,) = simulated_prime.sandboxes()
    simulated_prime.inject("launch", "cut", match="needle")
    await simulated.start_background_job(box["id"], "echo needle")
    assert [entry["status"] for entry in simulated_prime.requests("launch")] == [None, 200]
    assert simulated_prime.sandboxes()[0]["launches"] == 1
    simulated_prime.lose_node(box["id"])
    with pytest.raises(sdk.SandboxNotRunningError) as caught:
        await simulated.execute_command(box["id"], "true")
    assert caught.value.error_type == "NODE_FAILURE"


async def test_networks_sync_late(simulated_prime, simulated):
    simulated_prime.configure(lan_delay=5)
    network = await simulated.create_lan_network("lan", rules=[sdk.LanRule(from_="*", to="*")])
    assert not (await simulated.add_lan_member(network.id, await create(simulated))).synced
    simulated_prime.advance(5)
    assert (await simulated.get_lan_network(network.id)).members[0].synced
    assert len(await simulated.list_lan_networks()) == 1


@pytest.mark.docker
async def test_a_missing_image(client):
    with pytest.raises(sdk.SandboxImagePullError, match="absent:1"):
        await client.wait_for_creation(await create(client, "absent:1"))


@pytest.mark.docker
async def test_streams(prime, client):
    box, data = await create(client), os.urandom(1 << 20)
    process = await client.open_process(box, f"head -c {2 * len(data)}")
    await process.write_stdin(data)
    prime.cut_streams(box)
    prime.inject("send_input", "cut")
    await process.write_stdin(data[::-1])
    assert await read_all(process.stdout) == data + data[::-1]
    await process.aclose()
    prime.inject("start", "missing_output")
    with pytest.raises(sdk.ProcessOutputLostError):
        process = await client.open_process(box, "echo lost")
        await process.wait()
    await process.aclose()


@pytest.mark.docker
async def test_a_guest_with_no_python(prime, client, tmp_path):
    box = await create(client, "anyruntime-test:bash")
    job = await client.start_background_job(box, "sleep 100")
    assert not (await client.get_background_job_statuses([job]))[0].completed
    await client.execute_command(box, "kill -9 -1; kill -INT 1; sleep 0.1")
    with pytest.raises(sdk.APIError, match="no exit code"):
        await client.get_background_job_statuses([job])
    with pytest.raises(sdk.APIError, match="invalid_argument"):
        await client.execute_command(box, "true", user="stranger")
    await client.upload_bytes(box, "/new/file", b"\xff\0", "file")
    await client.download_file(box, "/new/file", str(tmp_path / "file"))
    assert (tmp_path / "file").read_bytes() == b"\xff\0"
    await client.execute_command(box, "cat /dev/zero > /tmp/fill")
    with pytest.raises(sdk.SandboxDiskFullError):
        await client.upload_bytes(box, "/tmp/more", bytes(1 << 16), "more")


@pytest.mark.docker
async def test_contrary_settings(prime, client):
    box = await create(client)
    command = "id -un; (sleep 0.2; echo late) & kill -9 $$"
    result = await client.execute_command(box, command, user="nobody")
    assert (result.stdout, result.exit_code) == ("nobody\n", 137)
    prime.configure(**CONTRARY)
    result = await client.execute_command(box, command, user="nobody")
    assert (result.stdout, result.exit_code) == ("root\nlate\n", -1)


@pytest.mark.docker
async def test_egress_follows_the_applied_policy(prime, client):
    box = await create(client, network_allowlist=[])

    async def reaches():
        return (await client.execute_command(box, f"curl -s {prime.url}")).exit_code == 0

    prime.configure(policy_delay=30)
    assert not (await client.set_network(box, allow=["127.0.0.0/8"])).applied
    assert not await reaches()
    prime.advance(30)
    assert await reaches()
