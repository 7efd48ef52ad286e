"""Makes the test images, `anyruntime-test:NAME`, unless they are up to date.

For root on a system with apt, NAME.sh makes one with no registry. Elsewhere NAME.Dockerfile does.
Those that store.py needs are also saved as archives.
"""

import asyncio
import hashlib
import json
import os
import shutil
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import anyruntime as ar
from anyruntime._engine.build import ensure_built
from anyruntime._engine.client import Engine, messages
from anyruntime._engine.endpoint import find_endpoint
from anyruntime._engine.images import find_image

HERE = Path(__file__).resolve().parent
REPOSITORY = "anyruntime-test"
PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
# Each image, and the one that its script adds to.
BASES = {"debian": None, "busybox": None, "bash": "busybox", "engine": "debian"}
ARCHIVES, ARCHIVED = HERE.parents[1] / ".tools/images", ("debian", "busybox")


async def unpack(engine, image, root):
    config = {"Image": image, "Cmd": ["true"]}
    created = await engine.post("/containers/create", config, timeout=60)
    container = f"/containers/{created['Id']}"
    try:
        with tempfile.TemporaryFile() as archive:
            async with engine.exchange("GET", f"{container}/export", {}) as response:
                async for chunk in response.aiter_bytes():
                    archive.write(chunk)
            archive.seek(0)
            os.mkdir(root)
            subprocess.run(["tar", "--numeric-owner", "-C", root, "-x"], stdin=archive, check=True)
    finally:
        await engine.delete(container, timeout=60)


def run_script(name, folder):
    """Fill the folder's `root` from Debian's packages, and return the path of its tar."""
    root, archive = f"{folder}/root", f"{folder}/root.tar"
    for command in (
        ["sh", HERE / f"{name}.sh", root, f"{folder}/scratch"],
        ["tar", "--numeric-owner", "-C", root, "-cf", archive, "."],
    ):
        done = subprocess.run(
            command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, umask=0o022
        )
        if done.returncode:
            sys.exit(f"{done.stdout[-3000:]}\nThe {name} image could not be made.")
    return archive


async def import_from_packages(engine, name, tag):
    with tempfile.TemporaryDirectory() as folder:
        if BASES[name]:
            await unpack(engine, f"{REPOSITORY}:{BASES[name]}", f"{folder}/root")
        archive = run_script(name, folder)
        query = {"fromSrc": "-", "repo": REPOSITORY, "tag": tag, "changes": f"ENV PATH={PATH}"}
        with open(archive, "rb") as file:
            async with engine.exchange("POST", "/images/create", query, file=file) as response:
                async for _ in messages(response):  # It raises at a message of failure.
                    pass


async def build_from_public_base(engine, name, tag):
    image = await ensure_built(engine, ar.DockerConfig(dockerfile=HERE / f"{name}.Dockerfile"))
    await add_tag(engine, image.id, tag)


async def add_tag(engine, image, tag):
    await engine.post(f"/images/{image}/tag", timeout=60, repo=REPOSITORY, tag=tag)


async def save_from_engine(engine, name, file):
    async with engine.exchange("GET", f"/images/{REPOSITORY}:{name}/get", {}) as response:
        async for chunk in response.aiter_bytes():
            file.write(chunk)


async def save_from_packages(name, file):
    """Write what `docker save` would, on a machine with no engine."""
    with tempfile.TemporaryDirectory() as folder:
        with open(run_script(name, folder), "rb") as layer:
            digest = f"sha256:{hashlib.file_digest(layer, 'sha256').hexdigest()}"
        architecture = subprocess.check_output(["dpkg", "--print-architecture"], text=True).strip()
        config = {"os": "linux", "architecture": architecture, "config": {"Env": [f"PATH={PATH}"]}}
        config["rootfs"] = {"type": "layers", "diff_ids": [digest]}
        manifest = [{"Config": "config.json", "RepoTags": [], "Layers": ["root.tar"]}]
        for path, table in (("config.json", config), ("manifest.json", manifest)):
            Path(folder, path).write_text(json.dumps(table))
        parts = ("manifest.json", "config.json", "root.tar")
        subprocess.run(["tar", "-C", folder, "-c", *parts], stdout=file, check=True)


async def archive(name, save):
    """NAME.version says what NAME.tar holds."""
    record = ARCHIVES / f"{name}.version"
    if not record.exists() or record.read_text() != version_of(name):
        print(f"Saving {REPOSITORY}:{name} as an archive. This happens once.", flush=True)
        ARCHIVES.mkdir(parents=True, exist_ok=True)
        with (draft := ARCHIVES / f"{name}.draft").open("wb") as file:
            await save(name, file)
        draft.replace(ARCHIVES / f"{name}.tar")
        record.write_text(version_of(name))


def version_of(name):
    base = BASES[name]
    paths = sorted([*HERE.glob(f"{name}.*"), *(HERE.glob(f"{base}.*") if base else ())])
    recipes = b"".join(path.read_bytes() for path in paths)
    return f"{name}-{hashlib.sha256(recipes).hexdigest()[:12]}"


async def main():
    has_debian_tools = os.geteuid() == 0 and all(map(shutil.which, ("apt-get", "dpkg-deb")))
    try:
        engine = await Engine.connect(find_endpoint(), timeout=20)
    except ar.BackendUnavailable as error:
        if os.environ.get("CI", "").lower() == "true":
            sys.exit(f"CI is true, so Docker is required. {error}")
        print(f"Skipped the test images, and with them all that needs Docker. {error}")
        for name in ARCHIVED if has_debian_tools and shutil.which("bwrap") else ():
            await archive(name, save_from_packages)
        return
    make = import_from_packages if has_debian_tools else build_from_public_base
    for name in BASES:
        if not await find_image(engine, f"{REPOSITORY}:{version_of(name)}"):
            print(f"Making {REPOSITORY}:{name}. This happens once.", flush=True)
            await make(engine, name, version_of(name))
        await add_tag(engine, f"{REPOSITORY}:{version_of(name)}", name)
    for name in ARCHIVED if shutil.which("bwrap") else ():
        await archive(name, partial(save_from_engine, engine))


if __name__ == "__main__":
    try:
        asyncio.run(main())
    except ar.SandboxError as error:
        sys.exit(f"The test images could not be made. {error}")
