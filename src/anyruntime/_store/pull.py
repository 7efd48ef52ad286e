"""Bring an image's layers into the store. Downloads run side by side, and unpacking in order."""

from __future__ import annotations

import asyncio
import json
import sys
import time
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from pathlib import Path

from .._core.errors import BackendUnavailable, StartFailed, printable
from .._core.events import progress
from .._core.forks import import_between_forks
from .._core.programs import ProgramFailed
from .._core.tasks import gather_or_cancel
from .._images.names import serves
from .._images.pulls import wrong_platform
from .._kit.clients import import_httpx
from .._linux.id_mapping import SUBORDINATE_IDS
from .._linux.user_namespaces import remedy_for
from . import limits
from .archives import Files, read_layout, read_saved
from .documents import BadImage, Config, digest_of, parse
from .layers import LayerGone, Layers
from .records import Record, StoredImage, read_record, write_record
from .references import ARCHIVE, DAEMON, LAYOUT, Reference
from .sources import Blob, Contents, Fetch
from .trees import run_helper

_DOWNLOADS = 3
_HIGHEST_ID = 2**32 - 2
_FREE_SPACE = "Run `runtime images prune`, or point ANYRUNTIME_STORE_DIR at a larger disk."


def chain_ids(diff_ids: list[str]) -> list[str]:
    """Name each layer with all below it, as OCI does. Its folders may take modes from them."""
    chain: list[str] = []
    for diff_id in diff_ids:
        chain.append(digest_of(f"{chain[-1]} {diff_id}".encode()) if chain else diff_id)
    return [digest.replace(":", "-") for digest in chain]


@dataclass
class Pull:
    """The caller holds the lock of `folder`, the image's own, which holds each finished layer."""

    layers: Layers
    folder: Path
    reference: Reference
    platform: str | None
    """This is what the user asked for. Without one, an image for a single platform will do."""
    preferred_platform: str
    response_timeout: float

    async def run(self) -> StoredImage:
        name = self.reference.name
        progress.info("Pulling %s", name)
        try:
            record = await self._fetch()
            write_record(self.folder, record)
        except (BadImage, OSError) as error:
            advice = error.advice if isinstance(error, BadImage) else "Check that path."
            if "No space left" in str(error) or "quota exceeded" in str(error):
                advice = _FREE_SPACE
            raise StartFailed(
                f"The image {name} could not be pulled: {printable(str(error))}. {advice}"
            ) from None
        await self.layers.release(self.folder, keep=record.image.layers)
        progress.info("Pulled %s", name)
        return record.image

    async def _fetch(self) -> Record:
        reference, stamp = self.reference, self.reference.stamp() or ""
        scratch = self.layers.new_draft(self.folder.name) / "image.tar"
        if reference.kind == DAEMON:
            engine_image = import_between_forks(".daemon", __package__).engine_image
            async with engine_image(reference.place, self.platform, self.response_timeout) as found:
                stored = read_record(self.folder)
                is_current = stored and stored.source == found.id
                if stored and is_current and all(map(self.layers.has, stored.image.layers)):
                    return replace(stored, created=time.time())
                await found.save(scratch)
            files = await Files.open(str(scratch), scratch.with_suffix(".plain"))
            return await self._store(read_saved(files, ""), found.id)
        if reference.kind == ARCHIVE:
            files = await Files.open(reference.place, scratch)
            return await self._store(read_saved(files, reference.version), stamp)
        if reference.kind == LAYOUT:
            files = await Files.open(reference.place, scratch)
            contents = await read_layout(files, reference.version, self.preferred_platform)
            return await self._store(contents, stamp)
        import_httpx()
        module = import_between_forks(".registry", __package__)
        async with module.open_registry(reference, self.response_timeout) as registry:
            return await self._store(await registry.contents(self.preferred_platform), "")

    async def _store(self, contents: Contents, source: str) -> Record:
        config = parse(Config, contents.config, "config")
        diff_ids = config.rootfs.diff_ids or []
        if config.os not in (None, "", "linux"):
            raise BadImage(f"it is for {config.os}", "Use an image for Linux.")
        if self.platform and not serves(config.name, self.platform):
            raise wrong_platform(self.reference.name, config.name, self.platform)
        if len(diff_ids) != len(contents.layers):
            raise BadImage("its manifest and its config differ on the number of layers")
        if not 0 < len(diff_ids) <= limits.IMAGE_LAYERS:
            raise BadImage(
                f"it has {len(diff_ids)} layers, and may have 1 to {limits.IMAGE_LAYERS}"
            )
        keys = chain_ids(diff_ids)
        downloads = asyncio.Semaphore(_DOWNLOADS)
        ready = [asyncio.Event() for _ in keys]

        async def bring(number: int, fetch: Fetch) -> None:
            key = keys[number]
            async with self.layers.working_on(key):
                if not self._hold(key):
                    async with downloads:
                        blob = await fetch(self.layers.new_draft(key) / "blob")
                    for lower in ready[:number]:
                        await lower.wait()
                    name = self.reference.name
                    progress.info("Unpacking %s: layer %d of %d", name, number + 1, len(keys))
                    await self._unpack(blob, diff_ids[number], key, keys[:number])
                ready[number].set()

        await gather_or_cancel(bring(*numbered) for numbered in enumerate(contents.layers))
        image_id, name = digest_of(contents.config), self.reference.name
        image = StoredImage(image_id, name, tuple(keys), config.settings, config.name or None)
        return Record(image, time.time(), source)

    def _hold(self, key: str) -> bool:
        with suppress(LayerGone):
            self.layers.hold([key], self.folder)
            return True
        return False

    async def _unpack(self, blob: Blob, diff_id: str, key: str, lower: list[str]) -> None:
        ids, draft = self.layers.ids, self.layers.new_draft(key)
        request = {
            **asdict(blob),
            "diff_id": diff_id,
            "root": str(draft / "root"),
            "lower": [*map(self.layers.files_of, lower)],
            "highest_id": _HIGHEST_ID if ids.is_root else SUBORDINATE_IDS if ids.subordinate else 0,
            "max_bytes": limits.IMAGE_BYTES - sum(map(self.layers.size_of, lower)),
            "max_entries": limits.LAYER_ENTRIES,
            "python_path": [*map(str, sys.path)],  # zstd is found there.
        }
        try:
            size = await run_helper(
                ids, "unpack", input=json.dumps(request), max_memory=limits.UNPACK_MEMORY
            )
        except ProgramFailed as error:
            problem = f"layer {len(lower) + 1} cannot be unpacked: {error}"
            if str(error).startswith(("unshare:", "newuidmap:", "newgidmap:")):
                raise BackendUnavailable(
                    f"No image can be unpacked here ({error}). {remedy_for(str(error))}"
                ) from None
            if "Operation not" in str(error):
                advice = "Point ANYRUNTIME_STORE_DIR at a local disk, such as ext4 or XFS."
                raise BadImage(problem, advice) from None
            raise BadImage(problem) from None
        self.layers.publish(draft, key, size, self.folder)
