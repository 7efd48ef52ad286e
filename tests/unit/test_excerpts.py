"""The end of stderr in the message of CommandFailed."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

import anyruntime as ar
from anyruntime._core.excerpts import last_lines
from anyruntime._core.process import Capture
from anyruntime.backends import CommandRequest


def excerpt(stderr, *values, max_output=None):
    env = {f"V{number}": value for number, value in enumerate(values)}
    request = CommandRequest(argv=("a",), cwd="/", env=env, user=None, max_output=max_output)
    capture = Capture(request)
    capture.stderr.append(stderr.encode())
    return last_lines(capture.result(1), request)


@pytest.mark.parametrize(
    ("stderr", "values", "shown"),
    [
        ("", [], ""),
        ("\x1b[2Jred\rover\n\n", [], "\\x1b[2Jred\\rover"),
        ("".join(f"{n}\n" for n in range(99)), [], "\n".join(map(str, range(89, 99)))),
        ("x" * 5000, [], "..." + "x" * 1000),
        ("key=abcdef, abcd", ["abcd", "cdef", ""], "key=<env>, <env>"),
        ("ababab x", ["abab"], "<env> x"),
        ("line 12: exit 1", ["1"], "line 12: exit 1"),
        ("{'a': [1]} at line 10", ['{\n "ids": [\n  1\n ]\n}'], "{'a': [1]} at line 10"),
        ("BEGIN\r\nc2VjcmV0\r\nbad key", ["BEGIN\nc2VjcmV0\n"], "<env>\n<env>\nbad key"),
    ],
)
def test_it_is_short_escaped_and_masked(stderr, values, shown):
    assert excerpt(stderr, *values) == shown


def test_one_long_line_shows_though_it_was_cut():
    assert excerpt("y" * 3000 + " real error", "hunter2", max_output=1000).endswith("y real error")


@given(
    secret=st.text("XYZ", min_size=4, max_size=40),
    repeats=st.sampled_from([1, 100]),
    gaps=st.lists(st.sampled_from(["", "-", "é", "\n", "-" * 990]), min_size=1, max_size=30),
    max_output=st.none() | st.integers(0, 3000),
)
def test_no_part_of_a_value_shows_wherever_the_text_is_cut(secret, repeats, gaps, max_output):
    secret *= repeats
    shown = excerpt("".join(secret + gap for gap in gaps), secret, max_output=max_output)
    assert not set(shown) & set("XYZ")


async def test_a_session_masks_its_variables():
    async with ar.create(env={"KEY": "hunter2"}) as rt, await rt.session() as session:
        with pytest.raises(ar.CommandFailed, match=r"Its stderr ends:\nbad <env>$") as caught:
            await session.run("echo bad $KEY >&2; false", check=True)
    assert caught.value.result.stderr == "bad hunter2\n"
