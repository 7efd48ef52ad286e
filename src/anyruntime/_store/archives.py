"""Read an image from what `docker save` wrote, or from an OCI layout. Both are read in place."""

from __future__ import annotations

import os
import posixpath
import re
import stat
import tarfile
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TypeVar

from .._core.threads import in_thread
from .._images.names import short_name
from . import limits
from .documents import (
    BadImage,
    Descriptor,
    Manifest,
    SavedImages,
    check_document_size,
    parse,
    verified,
)
from .helper.streams import CHUNK, compression_of, decompressed
from .sources import Blob, Contents, resolve

T = TypeVar("T")

_NAME_ANNOTATIONS = ("org.opencontainers.image.ref.name", "io.containerd.image.name")
_MAX_LINKS = 8
_CHECK_PATH = "Check the path: `docker-archive:` takes what `docker save` writes, `oci:` a layout."


class Files:
    """These are the files of a folder, or of a tar that is not compressed."""

    def __init__(self, path: str, members: dict[str, tarfile.TarInfo] | None) -> None:
        self._path, self._members = path, members

    @classmethod
    async def open(cls, path: str, scratch: Path) -> Files:
        """A compressed tar is first written out to the file `scratch`."""
        if os.path.isdir(path):
            return cls(path, None)
        if not os.path.isfile(path):
            raise BadImage(f"there is no file or folder {path}", _CHECK_PATH)
        with open(path, "rb") as file:
            if compression := compression_of(file.peek(4)):
                await _write_out(file, compression, scratch)
                path = str(scratch)
        return cls(path, await in_thread(_list_members, path))

    def find(self, name: str) -> Blob:
        name = posixpath.normpath(name)
        if self._members is None:
            path = os.path.realpath(os.path.join(self._path, name))
            if Path(path).is_relative_to(os.path.realpath(self._path)) and os.path.exists(path):
                status = os.stat(path)
                if stat.S_ISREG(status.st_mode):
                    return Blob(path, 0, status.st_size)
        else:
            member = self._members.get(name)
            for _ in range(_MAX_LINKS):  # `docker save` links to a layer that it has written.
                if member and (member.issym() or member.islnk()):
                    start = posixpath.dirname(member.name) if member.issym() else ""
                    target = posixpath.normpath(posixpath.join(start, member.linkname))
                    member = self._members.get(target)
            if member and member.isreg():
                return Blob(self._path, member.offset_data, max(member.size, 0))
        raise BadImage(f"it holds no file {name}", _CHECK_PATH)

    def read(self, name: str) -> bytes:
        blob = self.find(name)
        check_document_size(blob.size)
        with open(blob.path, "rb") as file:
            return os.pread(file.fileno(), blob.size, blob.offset)


async def _write_out(file: object, compression: str, target: Path) -> None:
    def read() -> bytes:
        try:
            return bytes(source.read(CHUNK))
        except Exception as error:  # Each format has errors of its own.
            raise BadImage(f"it cannot be decompressed ({error})") from None

    with decompressed(file, compression) as source, target.open("wb") as output:
        while await in_thread(lambda: output.write(read())):
            if output.tell() > limits.IMAGE_BYTES:
                raise BadImage(f"it unpacks to more than {limits.IMAGE_BYTES} bytes")


class _Header(tarfile.TarInfo):
    def _proc_member(self, tar: tarfile.TarFile) -> tarfile.TarInfo:
        """tarfile offers this hook, and would read a long name of any size into memory."""
        if self.size < 0 or (not self.isreg() and self.size > CHUNK):
            raise tarfile.ReadError("a header has a wrong size")
        member: tarfile.TarInfo = super()._proc_member(tar)  # type: ignore[misc]
        return member


def _list_members(path: str) -> dict[str, tarfile.TarInfo]:
    members = {}
    try:
        with tarfile.TarFile(path, tarinfo=_Header) as tar:
            for count, member in enumerate(tar):
                if count >= limits.ARCHIVE_ENTRIES:
                    raise BadImage(f"it has more than {limits.ARCHIVE_ENTRIES} files", _CHECK_PATH)
                members[posixpath.normpath(member.name)] = member
    except (tarfile.TarError, ValueError, OverflowError, RecursionError) as error:
        raise BadImage(f"it is not a whole tar ({error})", _CHECK_PATH) from None
    return members


def _named(images: list[tuple[list[str], T]], wanted: str) -> list[T]:
    """Return the images that have the wanted name. With none wanted, they must share one."""
    names = sorted({name for names, _ in images for name in names})
    advice = f"Add a colon and one of these to the path: {', '.join(map(ascii, names[:20]))}."
    if not wanted and len({tuple(names) for names, _ in images}) > 1:
        raise BadImage("it holds several images", advice)
    found = [
        image
        for names, image in images
        if not wanted or short_name(wanted) in map(short_name, names)
    ]
    if not found:
        raise BadImage(f"it holds no image {wanted}".strip(), advice if names else _CHECK_PATH)
    return found


def read_saved(files: Files, wanted: str) -> Contents:
    """Read the format of `docker save`, in which only the config vouches for the layers."""

    async def fetch(name: str, _: Path) -> Blob:
        return files.find(name)

    listed = parse(SavedImages, files.read("manifest.json"), "manifest.json").root
    image, *others = _named([(image.RepoTags or [], image) for image in listed], wanted)
    if others:
        raise BadImage("it holds several images with no name to tell them apart", "Save only one.")
    config = files.read(image.Config)
    if digest := re.search(r"\b([0-9a-f]{64})(\.json)?$", image.Config):
        verified(config, f"sha256:{digest[1]}")
    return Contents(config, [partial(fetch, name) for name in image.Layers or ()])


class _Layout:
    def __init__(self, files: Files) -> None:
        self._files = files

    async def read_manifest(self, digest: str) -> bytes:
        return self._files.read(f"blobs/{digest.replace(':', '/')}")

    read_config = read_manifest

    async def fetch_layer(self, layer: Descriptor, path: Path) -> Blob:
        blob = self._files.find(f"blobs/{layer.digest.replace(':', '/')}")
        return replace(blob, digest=layer.digest)


async def read_layout(files: Files, wanted: str, platform: str) -> Contents:
    def names_of(entry: Descriptor) -> list[str]:
        return [name for key in _NAME_ANNOTATIONS if (name := (entry.annotations or {}).get(key))]

    index = parse(Manifest, files.read("index.json"), "index.json")
    entries = _named([(names_of(entry), entry) for entry in index.manifests or ()], wanted)
    if len(entries) == 1:  # Its config then decides whether its platform will do.
        entries[0].platform = None
    return await resolve(_Layout(files), Manifest(manifests=entries), platform)
