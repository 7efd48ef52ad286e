"""Files and trees over the channel. The harness's disk is touched only from threads."""

from __future__ import annotations

import io
import math
from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import asynccontextmanager, closing

from .._core.requests import ReadRequest, TransferRequest, WriteRequest
from .._core.tasks import uninterrupted
from .._core.threads import in_thread
from .._guest import tree
from .._guest.framing import BULK_WINDOW, CHUNK, STDIN, STDOUT, ProtocolError
from .call import Call, Receiver, Refused
from .channel import Channel
from .failures import download_too_large, translate

_BATCH = 8 * CHUNK


@asynccontextmanager
async def file_call(
    channel: Channel,
    operation: str,
    path: str,
    user: str | None,
    receiver: Receiver | None = None,
    max_bytes: int | None = None,
    **more: object,
) -> AsyncIterator[Call]:
    request = {"op": operation, "path": path, "user": user, "max_bytes": max_bytes, **more}
    call = channel.open(request, {STDOUT: receiver} if receiver else {})
    try:
        yield call
        await call.result()
    except Refused as refused:
        raise translate(refused, channel, path=path, user=user, max_bytes=max_bytes) from None
    except tree.TooLarge:
        raise download_too_large(path, max_bytes) from None
    except ProtocolError as violation:
        raise channel.reject(violation) from None
    finally:
        if not call.done:
            call.cancel()
            await uninterrupted(call.settle())


async def read(
    channel: Channel, request: ReadRequest, offset: int = 0, length: int | None = None
) -> bytes:
    content, part = io.BytesIO(), {"offset": offset, "length": length}
    most = min((n for n in (request.max_bytes, length) if n is not None), default=math.inf)

    def keep(data: memoryview) -> None:
        content.write(data)
        if content.tell() > most:
            raise ProtocolError("more of a file than was asked for")

    async with file_call(
        channel, "read", request.path, request.user, Receiver(keep), request.max_bytes, **part
    ):
        pass
    return content.getvalue()


async def write(channel: Channel, request: WriteRequest) -> None:
    async with file_call(channel, "write", request.path, request.user, mode=request.mode) as call:
        await call.send(STDIN, request.data, end=True)


async def upload(channel: Channel, request: TransferRequest, exclude: Sequence[str] = ()) -> None:
    with closing(tree.pack(request.local, exclude)) as records:
        batch = await in_thread(_next_batch, records)
        async with file_call(channel, "upload", request.remote, request.user) as call:
            while await call.send(STDIN, batch, end=not batch) and batch:
                batch = await in_thread(_next_batch, records)


async def download(channel: Channel, request: TransferRequest, exclude: Sequence[str] = ()) -> None:
    receiver = Receiver(window=BULK_WINDOW)
    with closing(tree.Unpacker(request.local, False, request.max_bytes)) as unpacker:
        async with file_call(
            channel,
            "download",
            request.remote,
            request.user,
            receiver,
            request.max_bytes,
            exclude=exclude,
        ) as call:
            while data := await call.read(STDOUT):
                await in_thread(unpacker.feed, data)
            unpacker.finish()


def _next_batch(records: Iterator[bytes]) -> bytes:
    batch = bytearray()
    while len(batch) < _BATCH and (record := next(records, None)) is not None:
        batch += record
    return bytes(batch)
