"""`runtime images`."""

from __future__ import annotations

import asyncio
import time
from pathlib import Path
from typing import Annotated

import typer

from .._core.arguments import parse_duration
from .._core.container_options import normal_platform
from .._core.errors import ConfigError, SandboxError, printable
from .._linux.id_mapping import IdMapping
from .._store.records import Record
from .._store.store import FORMAT, Store
from . import options
from .output import brief_age, megabytes, print_json, print_table, progress, say

_RESPONSE_TIMEOUT = 60.0

images = typer.Typer(
    help="Manage the images of the bubblewrap backend.", no_args_is_help=True, rich_markup_mode=None
)
NamesArgument = Annotated[list[str], typer.Argument(metavar="NAME...")]


@images.callback()
def choose_store(
    context: typer.Context,
    store: Annotated[Path | None, typer.Option(metavar="FOLDER", help="Another store.")] = None,
    subordinate_ids: Annotated[bool, typer.Option(help="As the backend's option.")] = True,
) -> None:
    context.obj = Store(IdMapping.current(subordinate_ids), store and store.expanduser()).checked()


@images.command()
def ls(context: typer.Context, as_json: options.JsonOption = False) -> None:
    """List the stored images."""
    store: Store = context.obj
    _report(store, asyncio.run(store.list_images()), as_json)


@images.command()
def pull(
    context: typer.Context,
    names: NamesArgument,
    platform: Annotated[str | None, typer.Option(help="Such as linux/arm64.")] = None,
    timeout: Annotated[str, typer.Option(metavar="DURATION", help="For each image.")] = "30m",
    tag: Annotated[str | None, typer.Option(metavar="NAME", help="Also store it so.")] = None,
    as_json: options.JsonOption = False,
) -> None:
    """Store images, or bring stored ones up to date."""
    if not (seconds := parse_duration(timeout, "--timeout")):
        raise ConfigError("--timeout must be a duration such as 30m.")
    if tag is not None and len(names) > 1:
        raise ConfigError("--tag names one image, so pull one at a time.")
    try:
        platform = None if platform is None else normal_platform(platform)
    except ValueError as error:
        raise ConfigError(f"Invalid --platform: {error}.") from None
    store: Store = context.obj

    async def pull_all() -> list[Record]:
        pulled = [
            await store.obtain(
                name,
                platform=platform,
                pull="always",
                pull_timeout=seconds,
                response_timeout=_RESPONSE_TIMEOUT,
            )
            for name in names
        ]
        if tag is not None:
            pulled.append(await store.tag(pulled[0], tag, platform))
        return [record for record in await store.list_images() if record.image in pulled]

    with progress("Pulling"):
        records = asyncio.run(pull_all())
    _report(store, records, as_json)


@images.command()
def rm(context: typer.Context, names: NamesArgument, as_json: options.JsonOption = False) -> None:
    """Remove images, by name or id. Sandboxes and snapshots that use them go on."""
    store: Store = context.obj
    found = {name: asyncio.run(store.remove_image(name)) for name in dict.fromkeys(names)}
    removed = [record.image for records in found.values() for record in records]
    if as_json:
        print_json(removed=[{"name": i.name, "id": i.id, "platform": i.platform} for i in removed])
    else:
        for image in removed:
            say(f"Removed {image.name}")
    if unknown := [printable(name) for name, records in found.items() if not records]:
        raise SandboxError(
            f"The store has no image {', '.join(unknown)}. "
            "Give a name, or an id with all the digits that `runtime images ls` shows."
        )


@images.command()
def prune(context: typer.Context, as_json: options.JsonOption = False) -> None:
    """Remove the layers that nothing uses, and what killed pulls have left."""
    layers, size = asyncio.run(context.obj.prune())
    if as_json:
        return print_json(layers=layers, bytes=size)
    return say(f"Removed {layers} layers, {megabytes(size)}")


def _report(store: Store, records: list[Record], as_json: bool) -> None:
    rows = [
        (record.image, store.size_of(record.image), max(0, round(time.time() - record.created)))
        for record in records
    ]
    if as_json:
        listed = [
            {
                "name": image.name,
                "id": image.id,
                "platform": image.platform,
                "layers": len(image.layers),
                "bytes": size,
                "age_seconds": age,
            }
            for image, size, age in rows
        ]
        return print_json(path=str(store.root), format=FORMAT, images=listed)
    if not rows:
        return say(f"No images in {store.root}")
    table = [
        [i.name, i.id.partition(":")[2][:12], i.platform or "", megabytes(size), brief_age(age)]
        for i, size, age in rows
    ]
    return print_table(["name", "id", "platform", "size", "age"], table)
