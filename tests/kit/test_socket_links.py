"""A link on a socket behaves alike with asyncio's streams and without them."""

import asyncio
import contextlib
import random
import socket

import pytest

from anyruntime._channel.socket_link import SocketLink
from anyruntime.backends import StreamLink


async def turns(count):
    for _ in range(count):
        await asyncio.sleep(0)


@pytest.fixture(params=[StreamLink, SocketLink])
async def links(request):
    """Two links that are each other's peer."""
    ends = socket.socketpair()
    if request.param is StreamLink:
        links = [StreamLink(*await asyncio.open_unix_connection(sock=end)) for end in ends]
    else:
        links = [SocketLink(end) for end in ends]
    yield links
    for link in links:
        link.close()
    await turns(1)
    assert [end.fileno() for end in ends] == [-1, -1]


@pytest.mark.parametrize("seed", range(5))
async def test_it_holds_its_writers_back_and_loses_nothing(links, seed):
    chance, (link, peer) = random.Random(seed), links
    data, received = chance.randbytes(4_000_000), b""
    for start in range(0, len(data), 1_000_000):
        peer.write(data[start : start + 1_000_000])
    draining = asyncio.gather(peer.drain(), peer.drain())
    await turns(200)
    assert not draining.done()
    while len(received) < len(data):
        received += await link.read()
        await turns(chance.randrange(8))
    await draining
    assert received == data


async def test_it_sees_an_end_that_came_before_its_first_read(links):
    link, peer = links
    peer.write(b"last words")
    peer.close()
    await turns(10)
    assert [await link.read(), await link.read()] == [b"last words", b""]


async def test_closing_it_wakes_its_reader_and_its_writer(links):
    link, _ = links
    link.write(bytes(4_000_000))
    waiting = asyncio.gather(link.read(), link.drain())
    await turns(50)
    assert not waiting.done()
    link.close()
    assert await waiting == [b"", None]
    link.write(b"too late")
    link.close()
    assert (await link.drain(), await link.read()) == (None, b"")


async def test_a_peer_that_goes_away_wakes_the_writer(links):
    link, peer = links
    link.write(bytes(4_000_000))
    draining = asyncio.create_task(link.drain())
    await turns(50)
    assert not draining.done()
    peer.close()
    await draining
    assert await link.read() == b""


@pytest.mark.parametrize("delay", range(4))
async def test_a_cancelled_read_loses_nothing(links, delay):
    link, peer = links
    reading = asyncio.create_task(link.read())
    await turns(1)
    peer.write(b"kept")
    await turns(delay)
    reading.cancel()
    await asyncio.wait([reading])
    assert (await link.read() if reading.cancelled() else reading.result()) == b"kept"


async def test_a_second_reader_is_refused(links):
    link, peer = links
    reading = asyncio.create_task(link.read())
    await turns(1)
    with pytest.raises(RuntimeError, match="already"):
        await link.read()
    peer.write(b"for the first")
    assert await reading == b"for the first"


@pytest.mark.parametrize("seed", range(10))
async def test_a_channel_is_fed_every_byte_in_order_whatever_was_read_before(links, seed):
    chance, (link, peer) = random.Random(seed), links
    pieces, received = [chance.randbytes(50_000) for _ in range(40)], []

    async def send():
        for piece in pieces:
            peer.write(piece)
            await turns(1)

    def take(data):
        received.append(data)
        if sum(map(len, received)) == sum(map(len, pieces)):
            peer.close()
        return True

    sending = asyncio.create_task(send())
    for _ in range(chance.randrange(3)):
        received.append(await link.read())
    await turns(chance.randrange(20))
    await link._feed_channel(take)
    await sending
    assert b"".join(received) == b"".join(pieces)


@pytest.mark.parametrize("raises", [False, True])
async def test_a_channel_that_refuses_a_piece_gets_no_other(links, raises):
    (link, peer), received = links, []

    def take(data):
        received.append(data)
        peer.write(b"%d" % len(received))
        if len(received) == 3 and raises:
            raise LookupError
        return len(received) < 3

    peer.write(b"0")
    with pytest.raises(LookupError) if raises else contextlib.nullcontext():
        await link._feed_channel(take)
    assert (await link.read(), received) == (b"3", [b"0", b"1", b"2"])


async def test_a_channel_gets_what_a_subclass_makes_of_the_data():
    class Shouting(SocketLink):
        async def read(self):
            return (await super().read()).upper()

    (ours, theirs), received = socket.socketpair(), []
    with theirs, contextlib.closing(Shouting(ours)) as link:
        theirs.send(b"quiet")
        await link._feed_channel(received.append)
    assert received == [b"QUIET"]


async def test_a_peer_that_stops_reading_ends_the_link_after_its_last_words():
    ours, theirs = socket.socketpair()
    with theirs, contextlib.closing(SocketLink(ours)) as link:
        theirs.send(b"goodbye")
        theirs.shutdown(socket.SHUT_RD)
        link.write(b"lost")
        assert [await link.read(), await link.read()] == [b"goodbye", b""]


@pytest.mark.parametrize("loop", ["asyncio", "uvloop"])
async def test_a_channel_hears_of_a_reset_that_comes_with_data(harness, loop):
    """It runs in a process of its own, as uvloop keeps descriptors for good."""
    program = harness(f"""
        import socket, {loop}
        from anyruntime._channel.socket_link import SocketLink

        async def main():
            ours, theirs = socket.socketpair()
            (link := SocketLink(ours)).write(b"unread, so that closing resets the connection")
            with theirs:
                theirs.send(b"last words")
            await asyncio.wait_for(link._feed_channel(lambda data: not print(data)), 30)
            link.close()
        {loop}.run(main())
    """)
    assert (await program.line(), await program.wait()) == ("b'last words'", 0)
