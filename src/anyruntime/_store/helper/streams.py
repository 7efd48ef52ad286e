"""Read a layer's tar once from start to end, while it is decompressed, measured and hashed."""

import gzip
import hashlib
import importlib
import sys
from typing import IO, Any

CHUNK = 1024 * 1024
_MAGIC = {b"\x1f\x8b": "gzip", b"\x28\xb5\x2f\xfd": "zstd"}


def compression_of(start: bytes) -> str | None:
    """The first bytes tell, as media types are often wrong and `docker save` gives none."""
    if start[1:4] == b"\x2a\x4d\x18" and start[0] >> 4 == 5:  # This is a frame that zstd skips.
        return "zstd"
    return next((name for magic, name in _MAGIC.items() if start.startswith(magic)), None)


def decompressed(file: Any, compression: str | None) -> Any:
    if compression == "zstd":
        package = "compression" if sys.version_info >= (3, 14) else "backports"
        return importlib.import_module(f"{package}.zstd").ZstdFile(file)
    return gzip.GzipFile(fileobj=file) if compression else file


class Part:
    """These are the next `size` bytes of a file."""

    def __init__(self, file: IO[bytes], size: int) -> None:
        self._file, self._left = file, size

    def read(self, size: int) -> bytes:
        data = self._file.read(min(size, self._left))
        self._left -= len(data)
        return data


class Verified:
    """This stream only goes forward. `finish` raises unless all of it had the digest."""

    def __init__(self, source: Any, digest: str, limit: int) -> None:
        self._source, self._digest, self._limit = source, digest, limit
        self._hash = hashlib.new(digest.partition(":")[0])
        self._position = 0
        self.last_read = b""

    def read(self, size: int) -> bytes:
        if not 0 <= size <= CHUNK:  # tarfile reads a long name or a PAX header in one piece.
            raise ValueError(f"it has a header of more than {CHUNK} bytes")
        self.last_read = data = bytes(self._source.read(size))
        self._hash.update(data)
        self._position += len(data)
        if self._position > self._limit:
            raise ValueError(f"it unpacks to more than {self._limit} bytes")
        return data

    def tell(self) -> int:
        return self._position

    def seekable(self) -> bool:
        return True

    def seek(self, position: int) -> None:
        if position < self._position:
            raise ValueError("it has an entry of a wrong size")
        while self._position < position and self.read(min(CHUNK, position - self._position)):
            pass

    def finish(self) -> None:
        while self.read(CHUNK):
            pass
        if (actual := f"{self._hash.name}:{self._hash.hexdigest()}") != self._digest:
            raise ValueError(f"its digest is {actual}, and should be {self._digest}")
