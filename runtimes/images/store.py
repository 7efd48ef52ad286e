"""Puts the test images in the bubblewrap backend's store, from the archives that make.py saves."""

import asyncio
import sys
from pathlib import Path

import anyruntime as ar
from anyruntime._linux.id_mapping import IdMapping
from anyruntime._store.store import Store

ARCHIVES = Path(__file__).resolve().parents[2] / ".tools/images"


async def main():
    store = Store(IdMapping.current())
    for archive in sorted(ARCHIVES.glob("*.tar")):
        image = await store.obtain(
            f"docker-archive:{archive}",
            platform=None,
            pull="never",
            pull_timeout=600,
            response_timeout=60,
        )
        await store.tag(image, f"anyruntime-test:{archive.stem}")


if __name__ == "__main__" and sys.platform == "linux":
    try:
        asyncio.run(main())
    except ar.SandboxError as error:  # The tests of that backend then say what is missing.
        print(f"Skipped the test images of the bubblewrap backend. {error}")
