"""Whose account is used, and what is said when it cannot be."""

import asyncio
import json
import logging
import socket
import traceback
from pathlib import Path

import pytest

import anyruntime as ar
from anyruntime.testing import probe


def settings_file(name, **settings):
    path = Path.home() / ".prime" / name
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(settings))
    return path


async def start_error(**options):
    with pytest.raises(ar.BackendUnavailable) as caught:
        await ar.create("prime", **options).start()
    return caught.value


async def team_used(cloud, **options):
    async with ar.create("prime", **options):
        return cloud.sandboxes()[0]["request"].get("team_id")


async def test_a_missing_key_is_found_before_any_request(cloud, monkeypatch):
    monkeypatch.delenv("PRIME_API_KEY")
    error = await start_error()
    assert type(error) is ar.AuthError
    assert "`prime login`" in str(error) and "PRIME_API_KEY" in str(error)
    assert cloud.requests() == []


async def test_settings_that_the_sdk_cannot_read_are_named(cloud, monkeypatch):
    monkeypatch.delenv("PRIME_API_KEY")
    path = settings_file("config.json", api_key="test-key")
    path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes())
    assert "byte-order mark" in str(await start_error())
    monkeypatch.setenv("PRIME_CONTEXT", "absent")
    error = await start_error()
    assert type(error) is ar.AuthError and "absent.json" in str(error)


async def test_key_and_team_resolve_as_in_the_sdk(cloud, monkeypatch):
    monkeypatch.setenv("PRIME_API_KEY", "")
    settings_file("config.json", api_key="test-key", team_id="of-file")
    assert await team_used(cloud) == "of-file"
    settings_file("config.json", api_key="stale", team_id="of-file")
    settings_file("environments/work.json", api_key="test-key", team_id="of-context")
    monkeypatch.setenv("PRIME_CONTEXT", "work")
    assert await team_used(cloud) == "of-context"
    monkeypatch.setenv("PRIME_TEAM_ID", "")
    assert await team_used(cloud) is None
    monkeypatch.setenv("PRIME_TEAM_ID", "of-variable")
    assert await team_used(cloud) == "of-variable"
    monkeypatch.setenv("PRIME_API_KEY", "stale")
    assert await team_used(cloud, api_key=" test-key\r\n", team_id="of-option") == "of-option"


async def test_rejected_unpaid_and_unreachable_are_told_apart(cloud, monkeypatch):
    rejected = await start_error(api_key="wrong")
    cloud.inject("create", 402)
    unpaid = await start_error()
    with socket.socket() as not_listening:
        not_listening.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{not_listening.getsockname()[1]}"
        monkeypatch.setenv("PRIME_API_BASE_URL", url)
        with pytest.raises(ar.BackendUnavailable) as caught:
            await ar.list_sandboxes("prime")
    unreachable = caught.value
    assert type(rejected) is ar.AuthError and "rejected the API key" in str(rejected)
    assert type(unpaid) is ar.PaymentRequired and "unpaid" in str(unpaid)
    assert not isinstance(unreachable, ar.AuthError)
    assert "unreachable" in str(unreachable) and url in str(unreachable)


@pytest.mark.parametrize("key", ["s3cret", "s3cret\nmore", "s3creté", "s3 s3cret"])
async def test_no_log_error_or_repr_holds_the_key(cloud, caplog, key):
    caplog.set_level(logging.DEBUG)
    rt = ar.create("prime", api_key=key)
    with pytest.raises(ar.AuthError) as caught:
        await rt.start()
    shown = [caplog.text, *traceback.format_exception(caught.value), rt, rt.config]
    assert "s3cret" not in f"{shown} {rt.config} {rt.config.model_dump_json()}"


async def test_the_probe_tries_the_key_and_names_its_endpoint(cloud):
    report = await probe("prime", api_key="wrong")
    assert (report.available, report.endpoint) == (False, cloud.url)
    assert "rejected" in report.reason
    assert [request["route"] for request in cloud.requests()] == ["list"]


async def test_an_expired_token_is_renewed(cloud):
    async with ar.create("prime", idle_timeout=None) as rt:
        cloud.advance(7200)
        assert (await rt.run(["true"])).ok
    assert cloud.requests("auth")


async def test_the_sandboxes_of_a_loop_share_one_client(cloud):
    runtimes = [ar.create("prime") for _ in range(3)]
    await asyncio.gather(*(rt.start() for rt in runtimes))
    assert len({id(rt._driver.sandbox.client) for rt in runtimes}) == 1
    await runtimes[0].stop()
    assert (await runtimes[1].run(["true"])).ok
    await asyncio.gather(*(rt.stop() for rt in runtimes))
