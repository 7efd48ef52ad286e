"""The JSON documents that describe an image. They are untrusted, and are checked as they load."""

from __future__ import annotations

import hashlib
from typing import Annotated, Any, TypeVar

from pydantic import BaseModel, Field, RootModel, StringConstraints, ValidationError

from .._core.errors import printable
from .._images.names import join_platform, serves
from . import limits
from .references import DIGEST

Digest = Annotated[str, StringConstraints(pattern=f"^({DIGEST})$")]
Text = Annotated[str, StringConstraints(pattern=r"^[^\x00]*$")]
Document = TypeVar("Document", bound=BaseModel)


class BadImage(Exception):
    """The message is a clause that says what is wrong. `advice` is a sentence."""

    def __init__(self, problem: str, advice: str = "Build, save or push it again.") -> None:
        super().__init__(printable(problem, 600).rstrip("."))
        self.advice = advice


class Platform(BaseModel):
    os: str | None = None
    architecture: str | None = None
    variant: str | None = None

    @property
    def name(self) -> str | None:
        """It is None for any other system than Linux."""
        return self.architecture and join_platform(self.os, self.architecture, self.variant)


class Descriptor(BaseModel):
    digest: Digest
    size: Annotated[int, Field(ge=0)]
    platform: Platform | None = None
    annotations: dict[str, str] | None = None


class Manifest(BaseModel):
    """An index has `manifests`, and the manifest of one image has `config` and `layers`."""

    schemaVersion: int = 2
    manifests: list[Descriptor] | None = None
    config: Descriptor | None = None
    layers: list[Descriptor] | None = None


class _Settings(BaseModel):
    Env: list[Text] | None = None
    User: Text | None = None
    WorkingDir: Text | None = None
    Entrypoint: list[Text] | None = None
    Cmd: list[Text] | None = None


class _RootFS(BaseModel):
    diff_ids: list[Digest] | None = None


class Config(Platform):
    config: _Settings | None = None
    rootfs: _RootFS

    @property
    def settings(self) -> dict[str, Any]:
        return self.config.model_dump(exclude_none=True) if self.config else {}


class SavedImage(BaseModel):
    Config: Text
    RepoTags: list[str] | None = None
    Layers: list[Text] | None = None


class SavedImages(RootModel[list[SavedImage]]):
    """This is the manifest.json of `docker save`."""


def parse(kind: type[Document], data: bytes, what: str) -> Document:
    try:
        return kind.model_validate_json(data.removeprefix(b"\xef\xbb\xbf"))
    except ValidationError as error:
        first = error.errors()[0]
        where = ".".join(map(str, first["loc"]))
        raise BadImage(f"its {what} is not valid ({where}{where and ': '}{first['msg']})") from None


def check_document_size(size: int) -> None:
    if size > limits.DOCUMENT_BYTES:
        raise BadImage(f"it has a manifest or a config of more than {limits.DOCUMENT_BYTES} bytes")


def digest_of(data: bytes, algorithm: str = "sha256") -> str:
    return f"{algorithm}:{hashlib.new(algorithm, data).hexdigest()}"


def verified(data: bytes, digest: str) -> bytes:
    check_digest(digest_of(data, digest.partition(":")[0]), digest)
    return data


def check_digest(actual: str, expected: str) -> None:
    if actual != expected:
        raise BadImage(f"what should have the digest {expected} has {actual}")


def choose_platform(entries: list[Descriptor], wanted: str) -> Descriptor:
    """Take the exact platform, or else the first that serves, or else one that names none."""
    named = [(entry.platform.name, entry) for entry in entries if entry.platform]
    fitting = [
        *(entry for name, entry in named if name == wanted),
        *(entry for name, entry in named if name and serves(name, wanted)),
        *(entry for entry in entries if not entry.platform),
    ]
    if not fitting:
        others = ", ".join(sorted({name for name, _ in named if name})) or "no Linux platform"
        raise BadImage(
            f"it is for {others}, not {wanted}", "Set `platform` to one that the image has."
        )
    return fitting[0]
