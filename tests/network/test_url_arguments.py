"""What `reach_url` takes as a URL and as headers."""

import traceback

import pytest

import anyruntime as ar
from anyruntime._core.urls import url_request
from anyruntime.testing import CHECKS

from ..support import backends
from .origins import KEY

URL = "http://127.0.0.1:1"


@pytest.mark.parametrize(
    ("url", "headers", "complaint"),
    [
        (f"a.test/?key={KEY}", None, "must begin with http://"),
        (f"ftp://me:{KEY}@a.test", None, "must begin with http://"),
        ("", None, "must begin with http://"),
        (f"https://me:{KEY}/x@a.test", None, "no valid host and port"),
        (f"https://me:{KEY}@[::1", None, "no valid host and port"),
        (f"https:///?key={KEY}", None, "no valid host and port"),
        (f"https://me:12/{KEY}@a.test", None, "may end a login"),
        ("https://a.test//v1", None, "begins with //"),
        ("https://a.test:0", None, "no valid host and port"),
        ("https://a.test:65536", None, "no valid host and port"),
        ("https://faß.test", None, "in ASCII"),
        (f"https://a.test/?key={KEY}\r\nX: y", None, "control character"),
        (f"https://a.test/?key={KEY}#rest", None, "'#'"),
        ("https://a.test\\@b.test", None, "backslash"),
        (f"https://a.test/?key={KEY}\ud800", None, "control character"),
        pytest.param(f"https://a.test/{KEY * 999}", None, "longer than", id="long"),
        (f"https://a.test/?key={KEY}".encode(), None, "url cannot be bytes"),
        (URL, [("X-Key", KEY)], "headers cannot be list"),
        (URL, {"X-Key": KEY.encode()}, r"headers\['X-Key'\] cannot be bytes"),
        (URL, {"X-Key": None}, "cannot be NoneType"),
        (URL, {b"X-Key": KEY}, "name in headers cannot be bytes"),
        (URL, {f"X-Key: {KEY}": ""}, "a colon"),
        (URL, {"X-Key\n": KEY}, "HTTP forbids"),
        (URL, {"": KEY}, "is empty"),
        (URL, {"X-Key": f"{KEY}\r\nHost: b.test"}, "line break"),
        (URL, {"X-Key": f"{KEY}\0"}, "control character"),
        (URL, {"X-Key": f"\ufeff{KEY}"}, "not ASCII"),
        (URL, {"X-Key": KEY, "x-key": KEY}, "twice"),
        (URL, {"Content-Length": "0"}, "belongs to the connection"),
    ],
)
def test_a_bad_argument_is_refused_and_not_quoted(url, headers, complaint):
    with pytest.raises(ar.ConfigError, match=complaint) as caught:
        url_request(url, headers)
    assert KEY not in "".join(traceback.format_exception(caught.value))
    assert caught.value.__context__ is None


@pytest.mark.parametrize(
    ("url", "origin", "inside"),
    [
        ("https://a.test", "https://a.test:443", "http://h:1"),
        (" HTTP://A.test/\n", "http://a.test:80", "http://h:1"),
        (f"https://me:{KEY}@a.test:8/v1?key={KEY}", "https://a.test:8", "http://h:1/v1"),
        ("http://[::1]:8/café/a%2Fb/", "http://[::1]:8", "http://h:1/caf%C3%A9/a%2Fb/"),
        ("wss://a.test/live", "https://a.test:443", "ws://h:1/live"),
    ],
)
def test_the_sandbox_gets_the_path_and_nothing_else(url, origin, inside):
    request = url_request(url, {"X-Key": KEY})
    assert (request.origin, request.url_at("h", 1)) == (origin, inside)
    assert KEY not in repr(request)


def test_space_around_a_value_is_dropped():
    assert url_request(URL, {"X-Key": " a b\r\n"}).headers == ((b"X-Key", b"a b"),)


def test_a_login_is_basic_authorization_unless_a_header_is():
    url = "https://me:p%40ss@a.test"
    assert url_request(url, None).headers == ((b"Authorization", b"Basic bWU6cEBzcw=="),)
    assert url_request(url, {"authorization": "mine"}).headers == ((b"authorization", b"mine"),)


async def test_the_check_is_skipped_where_there_is_no_guest(monkeypatch, caplog):
    class WithHostAccess(backends.PlainRuntime):
        capabilities = frozenset({ar.Capability.HOST_ACCESS})
        _forward_to_url = ar.Runtime._forward_to_url

    backends.register(monkeypatch, WithHostAccess)
    await next(check for check in CHECKS if check.name.startswith("a_url_is")).run("plain")
    assert "skipped: it has no guest, and refuses reach_url() by name" in caplog.text
