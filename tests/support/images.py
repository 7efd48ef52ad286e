"""Variations on the test images, which last for one test."""

import io
import os
import tarfile

from .specs import DEBIAN


class DerivedImages:
    def __init__(self, engine):
        self._api = engine.api
        self._tags = []

    def derive(self, *changes, base=DEBIAN, files=None):
        """`changes` are Dockerfile lines. `files` maps a path to text, and is executable."""
        archive = io.BytesIO()
        with tarfile.open(fileobj=archive, mode="w") as tar:
            for path, text in (files or {}).items():
                member = tarfile.TarInfo(path.lstrip("/"))
                member.size, member.mode = len(text.encode()), 0o755
                tar.addfile(member, io.BytesIO(text.encode()))
        name = ("anyruntime-derived", os.urandom(6).hex())
        if base is None:
            self._api.import_image_from_data(archive.getvalue(), *name, changes=list(changes))
        else:
            container = self._api.create_container(base, ["true"])["Id"]
            try:
                self._api.put_archive(container, "/", archive.getvalue())
                self._api.commit(container, *name, changes=list(changes))
            finally:
                self._api.remove_container(container)
        self._tags.append(":".join(name))
        return self._tags[-1]

    def __enter__(self):
        return self

    def __exit__(self, *exc_info):
        for tag in reversed(self._tags):
            self._api.remove_image(tag)
