"""Allowed traffic, from real clients."""

import asyncio
import hashlib
import random
import ssl
import subprocess
import zipfile

import pytest
import trustme

import anyruntime as ar

from ..support.internet import PUBLIC
from ..support.servers import connected, echo, serving, serving_files
from ..support.specs import on_containers
from ..support.waiting import until

pytestmark = [on_containers({"network_policy"}), pytest.mark.usefixtures("internet")]


@pytest.fixture
def site(tmp_path):
    (folder := tmp_path / "site").mkdir()
    (folder / "f").write_text("content")
    return folder


@pytest.fixture
def http(site):
    with serving_files(site) as port:
        yield port


@pytest.fixture
async def rt(spec):
    async with ar.create(spec, network=ar.Network(allow=["good.test", "*.cdn.test"])) as rt:
        yield rt


@pytest.fixture(params=["http", "https"])
async def url(request, rt, site):
    """Of the site, which is also at bad.test."""
    authority, tls = trustme.CA(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority.issue_cert("good.test", "bad.test").configure_cert(tls)
    await rt.write_bytes("/etc/ssl/certs/ca-certificates.crt", authority.cert_pem.bytes())
    with serving_files(site, tls if request.param == "https" else None) as port:
        yield f"{request.param}://good.test:{port}"
        await rt.stop()


async def works_only_where_allowed(rt, script, url, caplog):
    result = await rt.shell(script, env={"URL": url}, timeout=120)
    assert result.ok, result.stderr
    denied = await rt.shell(script, env={"URL": url.replace("good", "bad")}, timeout=120)
    assert not denied.ok
    assert "denies bad.test:" in caplog.text
    return result.stdout, denied.stdout + denied.stderr


async def test_curl(rt, url, caplog):
    output, denial = await works_only_where_allowed(rt, "curl -sfv $URL/f", url, caplog)
    assert output == "content"
    assert "403 The network policy denies bad.test:" in denial


async def test_pip(rt, url, site, caplog):
    (site / "tiny").mkdir()
    with zipfile.ZipFile(site / "tiny" / "tiny-1-py3-none-any.whl", "w") as wheel:
        wheel.writestr("tiny.py", "print('installed')")
        wheel.writestr("tiny-1.dist-info/METADATA", "Metadata-Version: 2.1\nName: tiny\nVersion: 1")
        wheel.writestr("tiny-1.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true")
        wheel.writestr("tiny-1.dist-info/RECORD", "")
    options = "-q --retries 0 --trusted-host good.test --trusted-host bad.test"
    script = f"cd $(mktemp -d); pip install {options} -i $URL -t . tiny && python3 tiny.py"
    assert (await works_only_where_allowed(rt, script, url, caplog))[0] == "installed\n"


async def test_apt(rt, url, site, caplog):
    index = ""
    for name in ("one", "two", "three"):
        (site / f"{name}.deb").write_bytes(data := name.encode() * 300_000)
        index += f"Package: {name}\nVersion: 1\nArchitecture: all\nFilename: {name}.deb\n"
        index += f"Size: {len(data)}\nSHA256: {hashlib.sha256(data).hexdigest()}\n\n"
    (site / "Packages").write_text(index)
    script = """
        cd $(mktemp -d); rm -f /etc/apt/sources.list.d/*
        echo "deb [trusted=yes] $URL ./" > /etc/apt/sources.list
        apt-get update --error-on=any >&2 && apt-get download one two three >&2 && ls | wc -l
    """
    output, denial = await works_only_where_allowed(rt, script, url, caplog)
    assert output == "3\n"
    assert "denies bad.test" in denial


async def test_git(rt, url, site, caplog):
    git = ["git", "-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    for step in ("init", "add f", "commit --no-gpg-sign -m One", "update-server-info"):
        subprocess.run([*git, *step.split()], cwd=site, check=True, capture_output=True)
    script = "cd $(mktemp -d); git clone -q $URL/.git copy && cat copy/f"
    assert (await works_only_where_allowed(rt, script, url, caplog))[0] == "content"


async def fetch(rt, *urls):
    return (await rt.run(["curl", "-sg", "--noproxy", "", *urls], timeout=60)).stdout


async def test_each_request_on_a_connection_is_checked(rt, http, internet):
    hosts = ("good.test", "a.cdn.test", "bad.test", "good.test")
    answers = await fetch(rt, *(f"http://{host}:{http}/f" for host in hosts))
    denial = f"The network policy denies bad.test:{http}: no rule allows it.\n"
    assert answers == f"contentcontent{denial}content"
    assert "bad.test" not in internet.looked_up


async def test_a_body_goes_through_and_the_host_is_the_checked_one(rt, http):
    await rt.write_bytes("body", bytes(5_000_000))
    options = ("--data-binary", "@body", "-H", "Host: bad.test", "--proxy-user", "a:b")
    assert await fetch(rt, *options, f"good.test:{http}") == f"5000000 good.test:{http} None"


async def test_the_address_that_was_checked_is_the_one_dialled(rt, http, internet):
    internet.names["good.test"] = ["127.0.0.1", PUBLIC]
    assert await fetch(rt, f"good.test:{http}/f") == "content"
    assert (internet.looked_up, internet.dialled) == (["good.test"], [PUBLIC])
    internet.names["good.test"] = ["127.0.0.1"]
    assert "its address is not public" in await fetch(rt, f"good.test:{http}/f")
    assert internet.dialled == [PUBLIC]


async def test_the_harnesss_loopback_takes_a_rule_that_names_it(rt, http):
    url = f"127.0.0.1:{http}/f"
    await rt.set_network(ar.Network(allow=[f"127.0.0.1:{http}"]))
    assert await fetch(rt, url) == "content"
    for policy in (ar.Network(allow=["*"]), ar.Network(block=[]), {"allow": ["127.0.0.1:1"]}):
        await rt.set_network(policy)
        assert f"denies 127.0.0.1:{http}" in await fetch(rt, url)


async def test_a_blocklist(rt, http):
    await rt.set_network(ar.Network(block=["other.test"]))
    assert await fetch(rt, f"bad.test:{http}/f") == "content"
    for rule in ("bad.test", "*.test", f"*:{http}", "93.184.0.0/16"):
        await rt.set_network(ar.Network(block=[rule]))
        assert "a rule blocks it" in await fetch(rt, f"bad.test:{http}/f")


async def test_a_failure_is_not_taken_for_a_denial(rt, internet):
    internet.names["a.cdn.test"] = []
    assert await fetch(rt, "a.cdn.test") == "a.cdn.test could not be resolved.\n"
    async with serving(echo) as port:
        assert "gave no HTTP answer" in await fetch(rt, f"good.test:{port}")
    assert "could not be reached" in await fetch(rt, f"good.test:{port}")


async def proxy_endpoint(rt):
    return await rt.expose(int((await rt.shell("echo ${https_proxy##*:}")).stdout))


async def test_tightening_closes_only_what_is_no_longer_allowed(rt):
    async def tunnel(streams, host):
        streams[1].write(f"CONNECT {host}:{port} HTTP/1.1\r\nHost: x\r\n\r\n".encode())
        assert b" 200 " in await streams[0].readuntil(b"\r\n\r\n")

    async def echoes(reader, writer):
        writer.write(b"x")
        return await reader.read(1) == b"x"

    proxy = await proxy_endpoint(rt)
    async with serving(echo) as port, connected(proxy) as kept, connected(proxy) as cut:
        await tunnel(kept, "good.test")
        await tunnel(cut, "a.cdn.test")
        assert await echoes(*cut)
        await rt.set_network(ar.Network(allow="good.test"))
        with pytest.raises(ConnectionResetError):
            await cut[0].read()
        await rt.set_network("open")
        assert await echoes(*kept)
        await rt.set_network("none")
        with pytest.raises(ConnectionResetError):
            await kept[0].read()


async def test_damaged_requests_dial_only_what_is_allowed(rt, http, internet, caplog):
    async def send(request):
        async with connected(proxy) as (reader, writer):
            writer.write(request)
            writer.write_eof()
            try:
                return (await reader.read())[9:12]
            except ConnectionResetError:
                return b"reset"

    proxy, rng, requests = await proxy_endpoint(rt), random.Random(0), []
    for _ in range(300):
        line = rng.choice([f"GET http://good.test:{http}/f", f"CONNECT good.test:{http}"])
        request = bytearray(f"{line} HTTP/1.1\r\nHost: good.test\r\n\r\n".encode())
        at = rng.choice([n for n in range(len(request)) if not chr(request[n]).isdigit()])
        request[at] = rng.choice(b"\0\r\n @#\\[.:x\xff\x1b")
        requests.append(bytes(request))
    requests.append(b"GET http://good.test/ HTTP/1.1\r\nHost: " + b"x" * 1_000_000)
    statuses = {await send(request) for request in requests}
    assert {b"200", b"400", b"403"} <= statuses
    assert set(internet.looked_up) == {"good.test"}
    assert all(record.name == "anyruntime.network" for record in caplog.records)
    assert all(message.isprintable() for message in caplog.messages)
    assert (await asyncio.wait_for(rt.run(["true"]), 60)).ok


async def test_a_client_that_gives_up_is_not_waited_for(rt):
    arrived, left = asyncio.Event(), asyncio.Event()

    async def silent(reader, writer):
        await reader.readuntil(b"\r\n\r\n")
        arrived.set()
        await reader.read()
        left.set()

    async with serving(silent) as port:
        async with await rt.spawn(["curl", f"good.test:{port}"]):
            await until(arrived.is_set)
        await until(left.is_set)
