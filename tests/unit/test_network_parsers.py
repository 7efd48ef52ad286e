"""The parsers of proxy requests, rules and DNS questions take any input."""

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from anyruntime._channel.proxy import MAX_HEAD, BadRequest, RequestParser

from ..fuzz import network
from ..support.damage import damaged

_SYNTAX = [bytes([byte]) for byte in b"\0\r\n\t @#?\\[]%.:/\xff"]
_RULE_PARTS = [
    *"*.:/[]%1a-é\0 \n\u3002\u00ad\ud800",
    "::",
    "10.0.0.0",
    "xn--",
    "ffff:",
    "/8",
    ":80",
]


@settings(max_examples=300)
@given(st.binary() | damaged(network.SEEDS[network.requests], _SYNTAX))
@example(b"\n\0")
@example(b"x\r\nGET a HTTP/1.0\r\n")
@example(b"PUT http://a/ HTTP/1.1\r\nHost: a\r\nContent-Length: " + b"1" * 5000 + b"\r\n\r\n")
def test_any_bytes_are_a_request_or_a_bad_one(data):
    network.requests(data)


@settings(max_examples=300)
@given(st.text() | st.lists(st.sampled_from(_RULE_PARTS), max_size=7).map("".join))
@example("good.test" + "\u00ad" * 300 + ".bad.test")
def test_any_text_is_a_rule_or_a_config_error(text):
    network.rule_text(text)


@given(st.binary() | damaged(network.SEEDS[network.questions]))
def test_any_packet_is_a_question_or_ignored(data):
    network.questions(data)


@pytest.mark.parametrize("start", [b"GET http://a/", b"GET http://a/ HTTP/1.1\r\nHost: "])
def test_an_endless_head_is_refused(start):
    parser = RequestParser()
    assert parser.feed(start + b"x" * (MAX_HEAD - 100)) is None
    with pytest.raises(BadRequest):
        parser.feed(b"x" * 200)
