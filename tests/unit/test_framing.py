"""Seeded properties of what frames and buffers bytes."""

import json
from itertools import groupby

import pytest

from anyruntime._core.results import OutputBuffer
from anyruntime._engine.attach import Demultiplexer
from anyruntime._guest import accelerated
from anyruntime._guest import framing as f

from ..support.pieces import pieces


def test_frames_survive_any_split(rng):
    frames = [
        (
            rng.getrandbits(64),
            rng.randint(f.HELLO, f.RECEIVED),
            rng.randrange(4),
            rng.randbytes(rng.randrange(99)),
        )
        for _ in range(30)
    ]
    decoder = f.Decoder(100)
    data = b"".join(f.frame(*frame) for frame in frames)
    found = [frame for piece in pieces(rng, data) for frame in decoder.feed(piece)]
    # Each frame has a stream of its own, and only DATA may come in several pieces.
    grouped = [(head, [*group]) for head, group in groupby(found, lambda frame: frame[:3])]
    assert [(*head, b"".join(part[3] for part in group)) for head, group in grouped] == frames
    for (_, kind, _), group in grouped:
        assert len(group) == 1 or (kind == f.DATA and all(part[3] for part in group))


def test_the_guests_json_is_the_hosts(rng):
    text = "".join(rng.choices('a"\\\n\0é😀\udcff', k=20))
    message = {text: [text, rng.getrandbits(70), rng.random(), None], "nested": {"flag": True}}
    assert accelerated.loads(json.dumps(message)) == message
    assert json.loads(accelerated.dumps(message)) == message


def test_noise_is_refused(rng):
    with pytest.raises(f.ProtocolError):
        list(f.Decoder(f.MAX_GUEST_FRAME).feed(rng.randbytes(100)))


def test_an_oversized_frame_is_refused_at_its_header():
    assert len(list(f.Decoder(100).feed(f.frame(1, f.DATA, 0, bytes(100))))) == 1
    with pytest.raises(f.ProtocolError, match="oversized"):
        list(f.Decoder(100).feed(f.frame(1, f.DATA, 0, bytes(101))[:14]))


def test_a_window_bounds_the_backlog_and_never_starves_the_sender(rng):
    size = rng.choice([f.INITIAL_CREDIT, f.BULK_WINDOW])
    window, credit, backlog = f.Window(size), f.INITIAL_CREDIT, 0
    for _ in range(500):
        sent = rng.choice([credit, rng.randint(0, credit)])
        window.receive(sent)
        consumed = rng.choice([backlog + sent, rng.randint(0, backlog + sent)])
        backlog += sent - consumed
        credit += window.consume(consumed, hurry=rng.random() < 0.2) - sent
        assert 0 < backlog + credit <= size
    with pytest.raises(f.ProtocolError):
        window.receive(credit + 1)


def test_the_engines_frames_survive_any_split(rng):
    frames = [(rng.choice([1, 2]), rng.randbytes(rng.randrange(40))) for _ in range(30)]
    data = b"".join(bytes([n, 0, 0, 0, 0, 0, 0, len(body)]) + body for n, body in frames)
    stderr = bytearray()
    splitter = Demultiplexer()
    stdout = b"".join(splitter.feed(piece, stderr.extend) for piece in pieces(rng, data))
    expected = [b"".join(body for n, body in frames if n == stream) for stream in (1, 2)]
    assert [stdout, stderr] == expected
    assert Demultiplexer().feed(data) == b"".join(body for _, body in frames)


def buffered(rng, data, limit):
    buffer = OutputBuffer(limit)
    for piece in pieces(rng, data):
        buffer.append(piece)
    return buffer


def test_output_keeps_its_head_and_tail(rng):
    data = bytes(rng.randrange(128) for _ in range(rng.randrange(100)))
    for limit in range(110):
        buffer = buffered(rng, data, limit)
        head, cut = limit // 2, max(0, len(data) - limit)
        assert (buffer.value(), buffer.truncated) == (data[:head] + data[head + cut :], cut > 0)


def test_a_cut_falls_between_characters(rng):
    text = "".join(rng.choices("aé✓😀", k=50))
    for limit in range(len(text.encode())):
        kept = buffered(rng, text.encode(), limit).value()
        assert limit - 6 <= len(kept) <= limit
        kept = kept.decode()
        assert any(text.startswith(kept[:n]) and text.endswith(kept[n:]) for n in range(51))


def test_a_replay_holds_exactly_what_is_not_confirmed(rng):
    sent = rng.randbytes(confirmed := rng.randrange(50))
    replay = f.Replay(confirmed)
    for _ in range(200):
        replay.data += (data := rng.randbytes(rng.randrange(20)))
        sent += data
        count = rng.randint(max(0, confirmed - 30), len(sent) + 5)  # Some are late, some false.
        if count > len(sent):
            with pytest.raises(f.ProtocolError):
                replay.confirm(count)
        else:
            replay.confirm(count)
            confirmed = max(confirmed, count)
        assert (replay.start, replay.data) == (confirmed, sent[confirmed:])


def test_a_full_replay_always_has_a_receipt_due():
    """Otherwise each end could wait for the other."""
    replay = f.Replay()
    replay.data += bytes(f.REPLAY_BUFFER + 1)
    assert replay.is_full
    replay.confirm(f.CONFIRM_EVERY)
    assert not replay.is_full
