"""Going out through the harness's own proxy. Every server here is on the test's loopback."""

import base64
import ssl

import pytest
import trustme

import anyruntime as ar
from anyruntime._channel import sockets
from anyruntime._channel.egress import Denied, Egress, Unreachable
from anyruntime._channel.upstream import Upstream
from anyruntime._core.policy import parse_host

from ..support.internet import PUBLIC
from ..support.servers import echo, serving
from ..support.specs import on_containers

COMPANY = "10.9.9.9"
LOGIN = b"Proxy-Authorization: Basic " + base64.b64encode(b"me:p@ss")
LISTED = ar.Network(allow=["*.test", "10.1.0.0/16", "localhost", "8.8.8.8"])


class CompanyProxy:
    """It notes each request's head, and answers for every server."""

    def __init__(self):
        self.heads, self.status = [], b"200 OK"

    @property
    def lines(self):
        return [head.partition(b" HTTP/")[0].decode() for head in self.heads]

    async def __call__(self, reader, writer):
        self.heads.append(await reader.readuntil(b"\r\n\r\n"))
        writer.write(b"HTTP/1.1 %b\r\n\r\nfirst words" % self.status)


@pytest.fixture
async def company(internet, monkeypatch):
    async with serving(proxy := CompanyProxy()) as port:
        for name in ("HTTP_PROXY", "https_proxy"):
            monkeypatch.setenv(name, f"http://me:p%40ss@{COMPANY}:{port}")
        yield proxy


async def dial(policy, host, port=443):
    async with Egress("box", policy).connect(parse_host(host), port, False) as route:
        return await route.socket.read()


@pytest.mark.parametrize(
    ("policy", "host", "addresses", "asked_for"),
    [
        (LISTED, "a.test", [PUBLIC], "a.test"),
        (LISTED, "a.test", [], "a.test"),
        (LISTED, "a.test", ["10.1.2.3"], "a.test"),
        (LISTED, "8.8.8.8", [], "8.8.8.8"),
        (LISTED, "a.test", ["10.2.0.1", PUBLIC], PUBLIC),
        (ar.Network(allow=["*"]), "a.test", [PUBLIC], PUBLIC),
        (ar.Network(block=["b.test"]), "a.test", [PUBLIC], PUBLIC),
    ],
)
async def test_only_a_listed_name_is_left_to_it(
    company, internet, policy, host, addresses, asked_for
):
    internet.names[host] = addresses
    assert await dial(policy, host) == b"first words"
    assert (company.lines, internet.dialled) == ([f"CONNECT {asked_for}:443"], [COMPANY])
    assert LOGIN in company.heads[0]


@pytest.mark.parametrize(
    ("policy", "host", "addresses", "error"),
    [
        (LISTED, "a.invalid", [PUBLIC], Denied),
        (LISTED, "a.test", ["10.2.0.1"], Denied),
        (ar.Network(block=[]), "10.2.0.1", [], Denied),
        (ar.Network(block=["93.184.0.0/16"]), "a.test", [PUBLIC], Denied),
        (ar.Network(block=[]), "a.test", [], Unreachable),
        (ar.Network(allow=["*"]), "a.test", [], Unreachable),
    ],
)
async def test_the_policy_and_the_guard_come_first(
    company, internet, policy, host, addresses, error
):
    internet.names[host] = addresses
    with pytest.raises(error):
        await dial(policy, host)
    assert internet.dialled == []


@pytest.mark.parametrize(
    ("no_proxy", "host", "address"),
    [(".test", "a.test", PUBLIC), ("10.0.0.0/8", "a.test", "10.1.2.3"), ("", "localhost", "::1")],
)
async def test_no_proxy_and_the_loopback(company, internet, monkeypatch, no_proxy, host, address):
    monkeypatch.setenv("NO_PROXY", no_proxy)
    internet.names[host] = [address]
    async with serving(echo) as port, Egress("box", LISTED).connect(host, port, False):
        assert internet.dialled == [address]


async def test_its_failures_are_named_without_its_login(company, monkeypatch):
    company.status = b"407 Who is me:p@ss?"
    with pytest.raises(Unreachable, match=r"reached: the harness's own proxy answered 407$"):
        await dial(LISTED, "a.test")
    monkeypatch.setenv("https_proxy", "ftp://me:secret@proxy.test")
    with pytest.raises(Unreachable, match=r"reached: the harness's HTTPS_PROXY is no http"):
        await dial(LISTED, "a.test")


def test_a_socks_proxy_is_passed_over(monkeypatch):
    monkeypatch.setenv("HTTPS_PROXY", "http://proxy.test")
    assert Upstream.find("a.test", 443, is_plain=False)
    monkeypatch.setenv("HTTPS_PROXY", "socks5://proxy.test")
    assert Upstream.find("a.test", 443, is_plain=False) is None


async def test_one_that_takes_tls(internet, monkeypatch):
    authority, context = trustme.CA(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority.issue_cert("proxy.test").configure_cert(context)
    authority.configure_trust(trusting := ssl.create_default_context())
    monkeypatch.setattr(sockets, "_tls_context", lambda: trusting)
    proxy = CompanyProxy()

    async def secured(reader, writer):
        await writer.start_tls(context)
        await proxy(reader, writer)

    async with serving(secured) as port:
        monkeypatch.setenv("HTTPS_PROXY", f"https://proxy.test:{port}")
        assert await dial(LISTED, "a.test") == b"first words"


@on_containers()
@pytest.mark.network_policy
async def test_a_sandboxs_requests(spec, company, internet):
    internet.names["a.test"] = []
    async with ar.create(spec, network=LISTED) as rt:
        assert (await rt.shell("curl -s a.test/x")).stdout == "first words"
        await rt.shell("curl -s https://a.test; curl -sX TRACE a.test; env -i curl -s a.test")
        assert "denies b.invalid" in (await rt.shell("curl -s b.invalid")).stdout
        company.status = b"407 Who is me:p@ss?"
        assert (await rt.shell("curl -s a.test")).stdout == (
            "The harness's own proxy answered 407.\n"
        )
        company.status = b"503 me:p@ss\r\nX-Squid-Error: ERR_CONNECT_FAIL 111"
        assert (await rt.shell("curl -s a.test")).stdout == (
            "The harness's own proxy answered 503.\n"
        )
        assert COMPANY not in (await rt.shell("env; cat /etc/environment")).stdout
    tunnels = ["CONNECT a.test:443", "CONNECT a.test:80", "CONNECT a.test:80"]
    assert company.lines == ["GET http://a.test/x", *tunnels, *["GET http://a.test/"] * 2]
    assert all(LOGIN in head for head in company.heads)
