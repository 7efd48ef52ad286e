"""Fuzz targets for the parsers of proxy requests, egress rules and DNS questions."""

from ipaddress import ip_address

import anyruntime as ar
from anyruntime._channel.proxy import BadRequest, RequestParser
from anyruntime._core.policy import Policy, Rule, parse_host, split_port
from anyruntime._guest import resolver

_PRIVATE, _PUBLIC = ip_address("169.254.0.1"), ip_address("93.184.216.34")


def _parse(pieces):
    parser = RequestParser()
    try:
        return next(filter(None, map(parser.feed, pieces)), None)
    except BadRequest:
        return "refused"


def requests(data):
    """The outcome is a request, a wait for more or BadRequest, wherever the stream is split."""
    whole = _parse([data])
    for size in (1, 13):
        assert _parse(data[at : at + size] for at in range(0, len(data), size)) == whole
    if whole not in (None, "refused"):
        # What was checked is what the Host header names, and nothing can end a line early.
        assert parse_host(split_port(whole.authority.decode())[0]) == whole.host
        assert parse_host(str(whole.host)) == whole.host
        assert 0 < whole.port < 65536
        assert min(whole.authority + whole.path) > ord(" ")
        assert whole.path[:1] == (b"" if whole.head.method == b"CONNECT" else b"/")


def rule_text(text):
    """The outcome is ConfigError, or a rule that allows just what it blocks."""
    try:
        ar.Network(allow=[text])
    except ar.ConfigError:
        return
    rule, allowing, blocking = Rule.parse(text), Policy(allow=[text]), Policy(block=[text])
    port = rule.port or 443
    if isinstance(rule.pattern, str):
        own = rule.pattern.replace("*", "a")
        assert allowing.refusal(own, port, _PRIVATE)
    else:
        own = rule.pattern.network_address
    assert not allowing.refusal(own, port)
    for host in (own, "a.test", _PUBLIC, _PRIVATE):
        assert bool(allowing.refusal(host, port)) != bool(blocking.refusal(host, port))


def rules(data):
    rule_text(data.decode(errors="surrogateescape"))


def questions(data):
    """A packet is ignored, or answered with its own question."""
    if question := resolver.parse_question(data):
        name, query = question
        assert resolver.parse_question(resolver.reply(query, 0, "127.64.0.1"))[0] == name


SEEDS = {
    requests: [
        b"CONNECT [::1]:443 HTTP/1.1\r\nHost: a\r\n\r\nearly",
        b"\r\nGET http://u:p@A.test.:80?q=caf\xc3\xa9 HTTP/1.0\r\nUpgrade: websocket\r\n\r\n",
        b"POST https://10.0.0.1/ HTTP/1.1\nHost: a\nTransfer-Encoding: chunked\n\n1\r\na\r\n",
        b"PUT http://xn--bcher-kva.test HTTP/1.1\r\nHost: a\r\nContent-Length: 1\r\n\r\na",
    ],
    rules: [b"*.a.test:443", b"10.0.0.0/8:1", b"[fd00::/8]:80", "b\u00fccher.test.".encode(), b"*"],
    questions: [bytes.fromhex("0001 0100 0001 0000 0000 0000  0161 0474657374 00 0001 0001")],
}
