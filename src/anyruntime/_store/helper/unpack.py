"""Unpack a layer's tar, which is untrusted, into a folder that overlayfs can mount.

The process first makes that folder its root, so the kernel keeps every name and link inside it.
"""

import json
import os
import resource
import shutil
import stat
import sys
import tarfile
from dataclasses import dataclass, field
from typing import Any

from .attributes import OPAQUE, OPEN_FOLDER, Attributes, is_kept, make_whiteout
from .lower import Lower
from .streams import CHUNK, Part, Verified, compression_of, decompressed

MAX_DEPTH = 256
_WHITEOUT, _OPAQUE_MARK = ".wh.", ".wh..wh..opq"
_XATTR = "SCHILY.xattr."
_NOBODY = 65534
_MAX_LINKS = 40  # Linux follows as many in one path.


@dataclass(slots=True)
class _Folder:
    """This is a folder that has been made, and what is left to do once all entries are in."""

    path: str
    attributes: Attributes | None = None
    is_opaque: bool = False
    whiteouts: set[str] = field(default_factory=set)
    folders: dict[str, "_Folder"] = field(default_factory=dict)

    def path_of(self, name: str) -> str:
        return f"{self.path}/{name}"


class _Layer:
    def __init__(self, highest_id: int, max_bytes: int, max_entries: int) -> None:
        self._highest_id, self._max_bytes, self._max_entries = highest_id, max_bytes, max_entries
        self._root = _Folder("")
        self._devices: set[tuple[str, ...]] = set()
        self.size = self._entries = 0

    def _count(self, size: int = 0) -> None:
        self._entries += 1
        self.size += size
        if self._entries > self._max_entries:
            raise ValueError(f"it has more than {self._max_entries} entries")
        if self.size > self._max_bytes:
            raise ValueError(f"it unpacks to more than {self._max_bytes} bytes")

    def add(self, tar: tarfile.TarFile, entry: tarfile.TarInfo) -> None:
        self._count(max(entry.size, 0))
        parts = _parts(entry.name)
        # The root takes the attributes of a sandbox's own layer. AUFS kept files under a whiteout.
        if not parts or any(part.startswith(_WHITEOUT) for part in parts[:-1]):
            return
        folder, name = self._folder(parts[:-1]), parts[-1]
        if name == _OPAQUE_MARK:
            folder.is_opaque = True
        elif name.startswith(_WHITEOUT):
            if (hidden := name.removeprefix(_WHITEOUT)) in ("", ".", ".."):
                raise ValueError(f"its whiteout {entry.name!r} names no file")
            folder.whiteouts.add(hidden)
        elif entry.isdir():
            inner = folder.folders.get(name) or self._make_folder(folder, name)
            inner.attributes = self._attributes(entry)
        elif entry.ischr() or entry.isblk() or self._links_to_device(entry):
            self._devices.add(parts)
        else:
            _clear(folder, name)
            self._make_file(tar, entry, folder.path_of(name))

    def _links_to_device(self, entry: tarfile.TarInfo) -> bool:
        return entry.islnk() and _parts(entry.linkname) in self._devices

    def _folder(self, parts: tuple[str, ...]) -> _Folder:
        """Return a folder, and make what is missing of it. This layer's links lead inside it."""
        trail, left, links = [self._root], list(reversed(parts)), 0
        while left:
            folder, name = trail[-1], left.pop()
            if name == "..":
                trail = trail[:-1] or trail
            elif inner := folder.folders.get(name):
                trail.append(inner)
            elif os.path.islink(folder.path_of(name)):
                if (links := links + 1) > _MAX_LINKS:
                    raise ValueError(f"its links at {folder.path_of(name)!r} go in a circle")
                target = os.readlink(folder.path_of(name))
                trail = trail[:1] if target.startswith("/") else trail
                left += [part for part in reversed(target.split("/")) if part not in ("", ".")]
            else:
                self._count()
                trail.append(self._make_folder(folder, name))
        return trail[-1]

    def _make_folder(self, parent: _Folder, name: str) -> _Folder:
        if parent.path.count("/") >= MAX_DEPTH:
            raise ValueError(f"its folders are nested more than {MAX_DEPTH} deep")
        _clear(parent, name)
        os.mkdir(parent.path_of(name), 0o755)
        return parent.folders.setdefault(name, _Folder(parent.path_of(name)))

    def _make_file(self, tar: tarfile.TarFile, entry: tarfile.TarInfo, path: str) -> None:
        if entry.islnk():
            try:
                return os.link("/" + "/".join(_parts(entry.linkname)), path, follow_symlinks=False)
            except (FileNotFoundError, PermissionError):
                raise ValueError(
                    f"its hard link {entry.name!r} leads to no file of the same layer"
                ) from None
        if entry.issym():
            os.symlink(entry.linkname, path)
        elif entry.isfifo():
            os.mkfifo(path, 0o600)
        else:
            with open(path, "xb") as file:
                if entry.size and (content := tar.extractfile(entry)):
                    shutil.copyfileobj(content, file, CHUNK // 2)
        return self._attributes(entry).give_to(path)

    def _attributes(self, entry: tarfile.TarInfo) -> Attributes:
        extended = {
            key.removeprefix(_XATTR): value.encode(errors="surrogateescape")
            for key, value in entry.pax_headers.items()
            if key.startswith(_XATTR) and is_kept(key.removeprefix(_XATTR))
        }
        mode = entry.mode & 0o7777 | (stat.S_IFLNK if entry.issym() else 0)
        time_ns = int(min(max(entry.mtime, 0), 2**33) * 1_000_000) * 1000
        return Attributes(mode, self._id(entry.uid), self._id(entry.gid), time_ns, extended)

    def _id(self, number: int) -> int:
        if 0 <= number <= self._highest_id:
            return number
        return _NOBODY if self._highest_id else 0

    def finish(self, lower: Lower) -> None:
        if self._root.is_opaque:  # overlayfs ignores the mark on a layer's root.
            self._root.whiteouts |= lower.names()
        _finish(self._root, lower)


def _finish(folder: _Folder, lower: Lower) -> None:
    """A whiteout hides only what is below, wherever it stands in the tar."""
    for name in folder.whiteouts:
        if name in folder.folders:
            folder.folders[name].is_opaque = True
        # One that hid nothing could show up in a listing.
        elif lower.has(name) and not os.path.lexists(folder.path_of(name)):
            make_whiteout(folder.path_of(name))
    for name, inner in folder.folders.items():
        below = lower.inside(name)
        is_new = name in folder.whiteouts
        attributes = inner.attributes or (None if is_new else below.attributes())
        _finish(inner, Lower([]) if inner.is_opaque else below)
        below.close()
        if inner.is_opaque:
            os.setxattr(inner.path, OPAQUE, b"y")
        if attributes:
            attributes.give_to(inner.path)


def _parts(name: str) -> tuple[str, ...]:
    parts = tuple(part for part in os.path.normpath(name).split("/") if part not in ("", "."))
    if ".." in parts:
        raise ValueError(f"the name {name!r} leads out of it")
    return parts


def _clear(folder: _Folder, name: str) -> None:
    """A later entry takes the place of an earlier one."""
    if folder.folders.pop(name, None):
        shutil.rmtree(folder.path_of(name))
    elif os.path.lexists(folder.path_of(name)):
        os.unlink(folder.path_of(name))


def _confine(root: str) -> None:
    sys.meta_path.clear()  # An import would now run the layer's code.
    os.chroot(root)
    os.chdir("/")


def _read_entries(stream: Any, layer: _Layer) -> None:
    try:
        with tarfile.TarFile(fileobj=stream, encoding="utf-8") as tar:
            while entry := tar.next():
                tar.members.clear()  # type: ignore[attr-defined]
                layer.add(tar, entry)
    except tarfile.TarError as error:
        if stream.tell():  # An empty file is an empty layer.
            raise ValueError(f"it is not a whole tar ({error})") from None
    if stream.last_read.strip(b"\0"):  # tarfile takes a damaged header for the end.
        raise ValueError("it is not a whole tar (a header is damaged)")


def unpack(request_text: str) -> int:
    """Do what `Pull._unpack` asks, and return the bytes that the files hold."""
    request = json.loads(request_text)
    sys.path += request["python_path"]
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    lower = Lower([os.open(path, OPEN_FOLDER) for path in reversed(request["lower"])])
    layer = _Layer(request["highest_id"], request["max_bytes"], request["max_entries"])
    with open(request["path"], "rb") as file:
        file.seek(request["offset"])
        compression = compression_of(os.pread(file.fileno(), 4, request["offset"]))
        blob: Any = Part(file, request["size"])
        if request["digest"]:
            blob = Verified(blob, request["digest"], request["size"])
        tar = Verified(decompressed(blob, compression), request["diff_id"], request["max_bytes"])
        _confine(request["root"])
        _read_entries(tar, layer)
        tar.finish()
        if request["digest"]:
            blob.finish()
    layer.finish(lower)
    return layer.size
