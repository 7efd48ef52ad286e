"""The images and snapshots of one id mapping, as unpacked layers that all processes share.

docs/images.md describes the format. What only a pull needs is imported by the first pull.
"""

from __future__ import annotations

import asyncio
import hashlib
import os
import time
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

from .._core.errors import ConfigError, SandboxError, StartFailed
from .._core.forks import import_between_forks
from .._core.programs import ProgramFailed
from .._core.tasks import on_failure, shared, uninterrupted
from .._core.threads import in_thread
from .._images.names import SNAPSHOT_ID, check_snapshot_id, join_platform, serves
from .._images.pulls import too_slow
from .._images.settings import default_platform
from .._linux.id_mapping import IdMapping
from . import limits
from .layers import DERIVED, LayerGone, Layers, names_in
from .records import Record, StoredImage, read_record, remove_record, write_record
from .references import REGISTRY, Reference, parse_reference
from .trees import remove_tree, run_helper

__all__ = ["FORMAT", "LayerGone", "Store", "StoredImage", "StoredSnapshot"]

FORMAT = 1
VARIABLE = "ANYRUNTIME_STORE_DIR"
_ARM = {"armv7l": "arm/v7", "armv8l": "arm/v7", "armv6l": "arm/v6"}


@dataclass(frozen=True)
class StoredSnapshot:
    id: str
    created: float
    source: str


def _default_base() -> Path:
    if chosen := os.environ.get(VARIABLE, "").strip():
        return Path(chosen).expanduser()
    base: Path = import_between_forks("platformdirs").user_data_path("anyruntime")
    return base


def _host_platform() -> str:
    machine = os.uname().machine
    return join_platform(_ARM.get(machine, machine)) or machine


def _key(text: str) -> str:
    return hashlib.sha256(text.encode(errors="surrogateescape")).hexdigest()[:32]


class Store:
    """It can be pickled, and touches no file until it is used."""

    def __init__(self, ids: IdMapping, base: Path | None = None) -> None:
        self.ids = ids
        self.base = Path(os.path.abspath(base or _default_base()))
        self.root = self.base / f"store-v{FORMAT}" / ids.key
        self.sandboxes = self.root / "sandboxes"
        """Each folder in it is a backend's to make and remove."""
        self._layers = Layers(ids, self.root)

    def prepare(self) -> None:
        """Make `root` and `sandboxes`, as every method that writes does."""
        self._layers.prepare()

    def checked(self) -> Store:
        """Return it, or raise BackendUnavailable if it is another user's, as `prepare` does."""
        self._layers.check_owner()
        return self

    def _image_folder(self, reference: Reference, platform: str | None) -> Path:
        key = _key(f"{reference.name} {platform or _host_platform()}")
        return self.root / f"images/image-{key}"

    def _find(self, reference: Reference, platform: str | None) -> StoredImage | None:
        record = read_record(self._image_folder(reference, platform))
        if not record or reference.stamp() not in (None, record.source):
            return None
        fits = not platform or serves(record.image.platform, platform)
        return record.image if fits and all(map(self._layers.has, record.image.layers)) else None

    async def find(self, name: str, platform: str | None = None) -> StoredImage | None:
        """Return the image if it is stored, and its file, if it came from one, is unchanged."""
        return self._find(parse_reference(name), platform or default_platform())

    async def obtain(
        self,
        name: str,
        *,
        platform: str | None,
        pull: Literal["missing", "never", "always"],
        pull_timeout: float,
        response_timeout: float,
    ) -> StoredImage:
        """Find an image or pull it. "never" forbids only registries.

        Raises StartFailed, AuthError, ConfigError for a malformed name, and BackendUnavailable
        if an engine, Docker's settings or user namespaces are needed and cannot be used.
        """
        reference, platform = parse_reference(name), platform or default_platform()
        if pull != "always" and (image := self._find(reference, platform)):
            return image
        name, folder = reference.name, self._image_folder(reference, platform)
        command = f"`runtime images pull {f'--platform {platform} ' if platform else ''}{name}`"
        if pull == "never" and reference.kind == REGISTRY:
            what = f"{name} for {platform}" if platform else name
            raise StartFailed(
                f"The image {what} is not in the store, and pulling is off. Run {command}."
            )

        async def fetch() -> StoredImage:
            # A credential helper's deadline comes first, so that the error can name it.
            patience = min(response_timeout, pull_timeout / 2)
            async with self._layers.working_on(folder.name):
                if pull != "always" and (image := self._find(reference, platform)):
                    return image  # Another process has pulled it meanwhile.
                work = import_between_forks(".pull", __package__).Pull(
                    self._layers,
                    folder,
                    reference,
                    platform,
                    platform or _host_platform(),
                    patience,
                )
                async with on_failure(lambda: _remove_if_empty(folder)):
                    pulled: StoredImage = await work.run()
                return pulled

        try:
            async with asyncio.timeout(pull_timeout):
                return await shared((folder, platform, pull == "always"), fetch)
        except TimeoutError:
            raise too_slow(name, pull_timeout, f"{command} with a longer `--timeout`") from None
        except OSError as error:
            raise StartFailed(
                f"The image store cannot be used: {error}. Mend that, or set {VARIABLE}."
            ) from None

    async def tag(self, image: StoredImage, name: str, platform: str | None = None) -> StoredImage:
        """Store an image under a registry's name too, so that no start has to pull that name."""
        if (reference := parse_reference(name)).kind != REGISTRY:
            raise ConfigError(f"A tag is a name such as 'python:3.12-slim', and not {name!r}.")
        folder = self._image_folder(reference, platform or default_platform())
        tagged = replace(image, name=reference.name)
        async with self._layers.working_on(folder.name):
            self._layers.hold(image.layers, folder)
            write_record(folder, Record(tagged, time.time(), ""))
            await self._layers.release(folder, keep=image.layers)
        return tagged

    def files_of(self, layer: str) -> str:
        """Return a layer's root folder. It may be pruned at any time unless it is held."""
        return str(self._layers.files_of(layer))

    def hold(self, layers: Sequence[str], folder: Path) -> None:
        """Keep layers until `release`, or until `folder`, which is inside `root`, is deleted.

        The links "0", "1" and so on in it lead to their files. A later call numbers on from there.
        Raises LayerGone, and then has changed nothing.
        """
        self._layers.hold(layers, folder)
        first = sum(name.isdecimal() for name in os.listdir(folder))
        for number, layer in enumerate(layers, first):
            os.symlink(self._layers.files_of(layer), f"{folder}/{number}")

    async def release(self, folder: Path) -> None:
        """Drop a folder's holds, and remove the layers that only they kept. Safe to repeat."""

        def remove_links() -> None:
            for name in filter(str.isdecimal, names_in(folder)):
                with suppress(FileNotFoundError):
                    os.unlink(f"{folder}/{name}")

        await in_thread(remove_links)
        await self._layers.release(folder)

    async def make_layer(self, key: str, fill: Callable[[Path], Awaitable[None]]) -> str:
        """Return the layer for `key`. If it is missing, `fill` writes it into an empty folder."""
        layer = DERIVED + _key(key)
        if not self._layers.has(layer):
            async with self._layers.working_on(layer):
                if not self._layers.has(layer):
                    draft = self._layers.new_draft(layer)
                    await fill(draft / "root")
                    self._layers.publish(draft, layer, await in_thread(_size_of, draft))
        return layer

    async def remove_tree(self, path: Path) -> None:
        """Remove files of any mapped id, mode and depth, or raise RemovalFailed."""
        await remove_tree(self.ids, path)

    def _snapshot_folder(self, snapshot_id: str) -> Path:
        """Its name is also the key of its lock and of its top layer."""
        return self.root / f"snapshots/snapshot-{_key(snapshot_id)}"

    async def save_snapshot(
        self, snapshot_id: str, image: StoredImage, upper: Path, *, source: str
    ) -> None:
        """Copy a running sandbox's upper folder into a layer on top of its image's."""
        check_snapshot_id(snapshot_id)
        folder = self._snapshot_folder(snapshot_id)
        failure, layer = f"The snapshot of sandbox {source} could not be saved", folder.name
        if len(image.layers) >= limits.SNAPSHOT_LAYERS:
            raise SandboxError(
                f"{failure}: it would have more than {limits.SNAPSHOT_LAYERS} layers. "
                "Each snapshot of a snapshot adds one, so start from an earlier one."
            )
        saved = replace(image, id=snapshot_id, name=snapshot_id, layers=(*image.layers, layer))
        try:
            async with self._layers.working_on(layer):
                if self._layers.has(layer):
                    raise SandboxError(f"{failure}: the id {snapshot_id} is taken.")
                async with on_failure(lambda: uninterrupted(self._discard(folder))):
                    self._layers.hold(image.layers, folder)
                    draft = self._layers.new_draft(layer)
                    size = await run_helper(self.ids, "copy", upper.absolute(), draft / "root")
                    self._layers.publish(draft, layer, size, folder)
                    write_record(folder, Record(saved, time.time(), source))
        except (ProgramFailed, OSError) as error:
            raise SandboxError(
                f"{failure}: {error}. Check its files, and the free space in {self.root}."
            ) from None

    async def find_snapshot(self, snapshot_id: str) -> StoredImage | None:
        is_id = SNAPSHOT_ID.fullmatch(snapshot_id)
        record = read_record(self._snapshot_folder(snapshot_id)) if is_id else None
        return record.image if record else None

    async def list_snapshots(self) -> list[StoredSnapshot]:
        records = await in_thread(self._records, "snapshots")
        return [StoredSnapshot(r.image.id, r.created, r.source) for r in records.values()]

    async def remove_snapshot(self, snapshot_id: str) -> bool:
        """Return whether there was one. Sandboxes that run on it keep its layers."""
        check_snapshot_id(snapshot_id)
        return await self._remove(self._snapshot_folder(snapshot_id))

    async def list_images(self) -> list[Record]:
        return [*(await in_thread(self._records, "images")).values()]

    def size_of(self, image: StoredImage) -> int:
        """Return the bytes of its files, with those of layers that it shares."""
        return sum(map(self._layers.size_of, image.layers))

    async def remove_image(self, name: str) -> list[Record]:
        """Remove the images of a name or an id, for all platforms. Sandboxes on them go on."""
        records = await in_thread(self._records, "images")
        found = {f: r for f, r in records.items() if _is_id_of(r.image, name.strip().lower())}
        if not found:
            name = parse_reference(name).name
            found = {f: r for f, r in records.items() if r.image.name == name}
        return [record for folder, record in found.items() if await self._remove(folder)]

    async def prune(self) -> tuple[int, int]:
        """Remove what no image, snapshot, sandbox or pull uses. Return the layers and bytes."""
        folders = [*self.root.glob("images/*"), *self.root.glob("snapshots/*")]
        sizes: dict[str, int] = {}
        for folder in folders:
            with suppress(BlockingIOError):
                async with self._layers.if_idle(folder.name):
                    if record := read_record(folder):
                        sizes |= await self._layers.release(folder, keep=record.image.layers)
                    else:
                        sizes |= await self._discard(folder)
        sizes |= await self._layers.prune()
        return len(sizes), sum(sizes.values())

    def _records(self, kind: str) -> dict[Path, Record]:
        """Return the records of images or of snapshots by their folders, the oldest first."""
        folders = [self.root / kind / name for name in names_in(self.root / kind)]
        found = [(folder, record) for folder in folders if (record := read_record(folder))]
        return dict(sorted(found, key=lambda pair: pair[1].created))

    async def _remove(self, folder: Path) -> bool:
        if not self.root.exists():
            return False
        async with self._layers.working_on(folder.name):
            existed = remove_record(folder)
            await uninterrupted(self._discard(folder))
        return existed

    async def _discard(self, folder: Path) -> dict[str, int]:
        """Remove the folder of an image or a snapshot, and the layers that only it held."""
        sizes = await self._layers.release(folder)
        sizes |= await self._layers.remove_unused([folder.name])  # A killed save never held it.
        await self.remove_tree(folder)
        return sizes


def _remove_if_empty(folder: Path) -> None:
    """A failed pull keeps the layers that it has finished, for the next try."""
    with suppress(OSError):
        folder.rmdir()


def _is_id_of(image: StoredImage, text: str) -> bool:
    digits = text.removeprefix("sha256:")
    return len(digits) >= 12 and image.id.removeprefix("sha256:").startswith(digits)


def _size_of(folder: Path) -> int:
    size = 0
    for parent, _, names in os.walk(folder):
        with suppress(OSError):
            size += sum(os.lstat(os.path.join(parent, name)).st_size for name in names)
    return size
