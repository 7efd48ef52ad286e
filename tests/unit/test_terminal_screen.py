"""What output does to a terminal's screen, and what keys send."""

import random
import tracemalloc

import pytest

import anyruntime as ar
from anyruntime._core import terminal_screen
from anyruntime._core.terminal_keys import key_sequence
from anyruntime._core.terminal_parser import Parser
from anyruntime._core.terminal_screen import Screen


def drawn(chunks, rows=4, columns=10):
    screen, parser = Screen(rows, columns), Parser()
    for chunk in chunks:
        for part in parser.parse(chunk):
            screen.apply(part)
    return screen


def encoded(text):
    return text.replace("^", "\x1b").replace("|", "\r\n").encode()


# ^ is ESC, and | ends a row.
CASES = {
    "wrapping": ("0123456789ab", "0123456789|ab"),
    "a full row": ("0123456789|a", "0123456789|a"),
    "no wrapping": ("^[?7l0123456789ab", "012345678b"),
    "scrolling": ("a|b|c|d|e", "b|c|d|e"),
    "colours": ("^[1;38;5;9ma^[38:2::1:2:3mb^[4:3mc^[m", "abc"),
    "vim's probes": ("a^[>4;2m^[?4m^[=1;1u^[<u^[?12$p^[0%m^[2 q^Pzz^\\^[22;2tb", "ab"),
    "strings": ("a^]0;title\x07b^]8;;http://x^\\c^_apc^\\d^]R\x07e", "abcde"),
    "a sequence that is cut short": ("a^[1;^[Cb^[5\x18c", "a bc"),
    "too many numbers": ("ab^[1;2;3;4Dc", "ac"),
    "too long a sequence": ("a^[" + "1" * 5000 + "Cb", "ab"),
    "unknown kinds of erasing": ("ab^[3J^[9J^[9K", "ab"),
    "erasing": ("aaa|bbb|ccc^[2;2H^[1J^[3;3H^[J", "|  b|cc"),
    "the alternate screen": ("ab^[?1049h^[Hvim^7^[?1049h^[?1049lc", "abc"),
    "it begins empty": ("ab^[?1049hold^[?1049l^[?1049h^[Hn", "n"),
    "scroll up": ("a|b|c^[2S", "c"),
    "scroll down in a region": ("a|b|c|d^[2;3r^[T", "a||b|d"),
    "deleting a row above an empty one": ("a^[3Hc^[H^[M", "|c"),
    "inserting rows": ("a|b|c^[2H^[2L", "a|||b"),
    "inserting pushes off the edge": ("0123456789\r^[@^[P", "012345678"),
    "insert mode": ("ac\b^[4hb^[4ld", "abd"),
    "a saved cursor lasts": ("a^7bb^8c^8d^[s^[3Hx^[ue", "ade||x"),
    "a status row below the region": ("^[1;3r^[4Hbar^[Ha|b|c|d^7^[4;4H!\n^8e", "b|c|de|bar!"),
    "repeating": ("a^[3b-^[999999999999b", "aaaa------|-----"),
    "tabs": ("\ta^[Z^[Zb\t\tc", "b       ac"),
    "line drawing": ("^(0lqk^(Bq", "┌─┐q"),
    "wide characters": ("漢字a|123456789漢", "漢字a|123456789|漢"),
    "half of a wide character": ("漢字^[1Ga^[4Gb", "a  b"),
    "accents and joiners": ("e\u0301漢\u0301 ❤\ufe0f ok", "e\u0301漢\u0301 ❤\ufe0f ok"),
    "endless accents": ("e" + "\u0301" * 99, "e" + "\u0301" * 7),
    "nothing that acts on a terminal": ("a\x00\x01\x7f\x9b\u202e\u2028b", "ab"),
    "the program cannot resize": ("^[?3h^[8;99;99t0123456789a", "0123456789|a"),
    "origin mode with no region": ("^[?6h^[2da", "|a"),
    "a reset": ("a^[?1049h^(0^cq^[?1049l", "q"),
}


@pytest.mark.parametrize("case", CASES)
def test_output_is_drawn_however_it_is_split(case):
    output, expected = encoded(CASES[case][0]), CASES[case][1].replace("|", "\n")
    assert drawn([output]).text() == expected
    assert drawn(bytes([byte]) for byte in output).text() == expected


def test_a_smaller_screen_keeps_the_cursors_row():
    screen = drawn([encoded("aaa|bbb|ccc^[?1049h^[Hvim")])
    screen.set_size(2, 2)
    assert screen.text() == "vi"
    for part in Parser().parse(encoded("^[?1049l|d")):
        screen.apply(part)
    assert screen.text() == "cc\nd"


def test_an_echo_of_an_answer_asks_for_nothing():
    answers = drawn([encoded("0123456789^[6n^[?6n^[c^[>c^[5n^[18t^]0;x\x07^[21t")]).answers
    assert answers == encoded("^[1;10R^[?1;10R^[?6c^[>0;0;0c^[0n^[8;4;10t")
    assert not drawn([bytes(answers)]).answers


def garbage(rng):
    names = [*terminal_screen._PLAIN, *terminal_screen._COUNTED, "[H", "[r", "[n", "[?n", "[m"]
    numbers = ["", "0", "1", "2", "3", "4", "5", "6", "7", "20", "47", "1049", "9" * 30]
    for _ in range(400):
        name = rng.choice([*names, *["[h", "[l", "[?h", "[?l"] * 3])
        given = ";".join(rng.choices(numbers, k=rng.randrange(4))) if name[0] == "[" else ""
        yield ("\x1b" * (name >= " ") + name[:-1] + given + name[-1]).encode()
        yield rng.choice(
            [
                rng.randbytes(rng.randrange(8)),
                "".join(rng.choices("ab 漢😀\u0301\u200d\u202e\x9b²\x1b[(0;:", k=9)).encode(),
                chr(rng.randrange(0x20000)).encode(errors="replace"),
                b"text" * rng.randrange(9),
            ]
        )


@pytest.mark.parametrize("seed", range(8))
def test_garbage_neither_raises_nor_leaves_the_screen(seed):
    rng = random.Random(seed)
    for _ in range(10):
        screen, parser = Screen(rng.choice([1, 2, 9]), rng.choice([1, 2, 3, 20])), Parser()
        for chunk in garbage(rng):
            for part in parser.parse(chunk):
                screen.apply(part)
            assert 0 <= screen.cursor.x <= screen.columns
            assert 0 <= screen.cursor.y < screen.lines
            for y, line in screen.buffer.items():
                assert 0 <= y < screen.lines
                assert all(0 <= x < screen.columns for x in line)
            if rng.random() < 0.1:
                shown = screen.padded_to_cursor(screen.text())
                assert not {"\x1b", "\x9b", "\r", "\u202e"} & set(shown)
            if rng.random() < 0.01:
                screen.set_size(rng.randrange(1, 12), rng.randrange(1, 30))
        for part in parser.parse(b"\x18\x1bcz"):
            screen.apply(part)
        assert screen.text() == "z"


FLOODS = {
    "a title": (b"\x1b]0;", lambda n: b"t" * 100),
    "a number": (b"\x1b[", lambda n: b"1" * 100),
    "numbers": (b"\x1b[", lambda n: b"1;" * 50),
    "intermediates": (b"\x1b", lambda n: b" " * 100),
    "accents": (b"e", lambda n: "\u0301".encode() * 10),
    "saved cursors": (b"", lambda n: b"\x1b7"),
    "modes": (b"", lambda n: b"\x1b[?%dh" % (n + 2000)),
    "queries": (b"", lambda n: b"\x1b[18t" * 2),
}


@pytest.mark.parametrize("flood", FLOODS)
def test_a_flood_takes_no_memory(flood):
    start, repeated = FLOODS[flood]
    chunks = [start, *map(repeated, range(4000))]
    drawn(chunks[:2])  # Tables are loaded on first use.
    tracemalloc.start()
    try:
        drawn(chunks)
        assert tracemalloc.get_traced_memory()[1] < 40_000
    finally:
        tracemalloc.stop()


KEYS = {
    "ENTER": "\r",
    "Return": "\r",
    "tab": "\t",
    "shift-tab": "^[Z",
    "esc": "^",
    "backspace": "\x7f",
    "G": "G",
    "-": "-",
    "Ctrl+D": "\x04",
    "ctrl-\\": "\x1c",
    "ctrl-space": "\0",
    "Alt-B": "^b",
    "alt-shift-b": "^B",
    "alt--": "^-",
    "alt-enter": "^\r",
    "ctrl-alt-h": "^\b",
    "left": "^[D",
    "ctrl-left": "^[1;5D",
    "home": "^[H",
    "PageDown": "^[6~",
    "shift-delete": "^[3;2~",
    "f1": "^OP",
    "alt-f4": "^[1;3S",
    "F12": "^[24~",
}


def test_keys_send_what_an_xterm_sends():
    sent = {key: key_sequence(key, application_cursor=False).replace("\x1b", "^") for key in KEYS}
    assert sent == KEYS


@pytest.mark.parametrize("key", ["", "f13", "ctrl-", "ctrl-1", "shift-enter", "super-a", "ls -l"])
def test_an_unknown_key_is_refused(key):
    with pytest.raises(ar.ConfigError, match=r"send\(\)"):
        key_sequence(key, application_cursor=False)
