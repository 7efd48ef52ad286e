"""The store's layers, and who holds them.

A layer appears by one rename and leaves by one. Whoever needs it has a hard link to its file `ref`
in a folder of their own, so the link count says whether it is in use.
"""

from __future__ import annotations

import fcntl
import os
from collections.abc import AsyncIterator, Iterable, Iterator, Sequence
from contextlib import asynccontextmanager, contextmanager, suppress
from pathlib import Path

from .._core.errors import BackendUnavailable, StartFailed
from .._core.locks import locked, locked_now
from .._core.tasks import uninterrupted
from .._core.threads import in_thread
from .._linux.id_mapping import IdMapping
from .trees import remove_tree

DERIVED = "derived-"
"""A layer whose key begins with this stays without a holder, until it is pruned."""
_REF = ".ref"
_FOLDERS = ("layers", "images", "snapshots", "sandboxes", "drafts", "trash", "locks")


class LayerGone(StartFailed):
    """A layer was removed before it could be held. Obtaining its image again brings it back."""


def names_in(folder: Path) -> list[str]:
    try:
        return os.listdir(folder)
    except (FileNotFoundError, NotADirectoryError):
        return []


class Layers:
    def __init__(self, ids: IdMapping, root: Path) -> None:
        self.ids, self.root = ids, root
        self._folder = f"{root}/layers"  # Text is quicker than a Path, and each start comes here.

    def prepare(self) -> None:
        """Make the store's folders. Nobody else may enter, as layers hold setuid programs."""
        if is_new := not (self.root / _FOLDERS[-1]).is_dir():
            self.root.mkdir(mode=0o700, parents=True, exist_ok=True)
        self.check_owner()  # Another user may have made it just before us.
        if is_new:
            self.root.chmod(0o700)
            for name in _FOLDERS:
                (self.root / name).mkdir(exist_ok=True)

    def check_owner(self) -> None:
        """Another user could choose the files of our sandboxes, and the processes that we kill."""
        with suppress(OSError):  # Whoever needs the folder reports that.
            if (owner := self.root.stat().st_uid) != os.geteuid():
                raise BackendUnavailable(
                    f"The image store {self.root} belongs to user {owner}, so it is not trusted. "
                    "Remove it, or set `store` to a folder of your own."
                )

    def files_of(self, layer: str) -> str:
        return f"{self._folder}/{layer}/root"

    def _ref(self, layer: str) -> str:
        return f"{self._folder}/{layer}/ref"

    def has(self, layer: str) -> bool:
        return os.path.exists(self._ref(layer))

    def size_of(self, layer: str) -> int:
        try:
            return int(Path(self._ref(layer)).read_bytes())
        except (FileNotFoundError, ValueError):
            return 0

    @contextmanager
    def _counting(self, mode: int) -> Iterator[None]:
        """Keep new holds and removals apart. Each takes a few system calls, so this may block."""
        fd = os.open(self._folder, os.O_RDONLY)
        try:
            fcntl.flock(fd, mode)
            yield
        finally:
            fcntl.flock(fd, fcntl.LOCK_UN)  # A fork may have a copy of the descriptor.
            os.close(fd)

    def hold(self, layers: Sequence[str], holder: Path) -> None:
        """Hold all of these, or raise LayerGone and hold no more than before."""
        self.prepare()
        holder.mkdir(parents=True, exist_ok=True)
        with self._counting(fcntl.LOCK_SH):
            if not all(map(self.has, layers)):
                raise LayerGone("A layer of the image was removed just now. Try again.")
            for layer in layers:
                with suppress(FileExistsError):
                    os.link(self._ref(layer), f"{holder}/{layer}{_REF}")

    async def release(self, holder: Path, keep: Sequence[str] = ()) -> dict[str, int]:
        """Drop a folder's holds, remove what nothing else holds, and return their sizes."""

        def drop_each() -> Iterator[str]:
            held = {name.removesuffix(_REF) for name in names_in(holder) if name.endswith(_REF)}
            for layer in held.difference(keep):
                with suppress(FileNotFoundError):
                    os.unlink(f"{holder}/{layer}{_REF}")
                if not layer.startswith(DERIVED):
                    yield layer

        return await self.remove_unused(drop_each())

    def _is_unused(self, layer: str) -> bool:
        try:
            return os.stat(self._ref(layer)).st_nlink == 1
        except FileNotFoundError:
            return False

    async def remove_unused(self, layers: Iterable[str]) -> dict[str, int]:
        """Remove those that nothing holds, and return their sizes. A thread reads `layers`."""
        sizes, discarded = {}, []

        def discard() -> None:
            for layer in filter(self._is_unused, layers):
                with self._counting(fcntl.LOCK_EX):
                    if self._is_unused(layer):
                        sizes[layer] = self.size_of(layer)
                        discarded.append(self.root / "trash" / os.urandom(8).hex())
                        os.rename(f"{self._folder}/{layer}", discarded[-1])

        try:
            await in_thread(discard)
        finally:
            await self._remove(discarded)
        return sizes

    async def _remove(self, paths: list[Path]) -> None:
        async def remove_all() -> None:
            for path in paths:
                await remove_tree(self.ids, path)

        if paths:
            await uninterrupted(remove_all())

    @asynccontextmanager
    async def working_on(self, key: str) -> AsyncIterator[None]:
        """Keep others from the layer or record of this key. All its drafts go at the end."""
        self.prepare()
        async with locked(self.root / "locks" / key, remove=True):
            try:
                yield
            finally:
                await self._remove_drafts(key)

    @asynccontextmanager
    async def if_idle(self, key: str) -> AsyncIterator[None]:
        """This is `working_on`, but it raises BlockingIOError and does not wait."""
        with locked_now(self.root / "locks" / key, remove=True):
            yield
            await self._remove_drafts(key)

    async def _remove_drafts(self, key: str) -> None:
        await self._remove([*(self.root / "drafts").glob(f"{key}.*")])

    def new_draft(self, key: str) -> Path:
        """Return a new folder with an empty `root`. A killed helper may still use an old one."""
        draft = self.root / "drafts" / f"{key}.{os.urandom(4).hex()}"
        (draft / "root").mkdir(parents=True)
        (draft / "root").chmod(0o755)
        return draft

    def publish(self, draft: Path, layer: str, size: int, holder: Path | None = None) -> None:
        (draft / "ref").write_text(str(size))
        with self._counting(fcntl.LOCK_SH):
            draft.rename(f"{self._folder}/{layer}")
            if holder:
                (holder / f"{layer}{_REF}").unlink(missing_ok=True)
                os.link(self._ref(layer), holder / f"{layer}{_REF}")

    async def prune(self) -> dict[str, int]:
        """Remove what killed work has left, and every layer that nothing holds."""
        drafts = {name.partition(".")[0] for name in names_in(self.root / "drafts")}
        for key in drafts.union(names_in(self.root / "locks")):
            with suppress(BlockingIOError):
                async with self.if_idle(key):
                    pass
        await self._remove([self.root / "trash" / name for name in names_in(self.root / "trash")])
        return await self.remove_unused(names_in(Path(self._folder)))
