"""Variations on the test images, which last for one test."""

import hashlib
import io
import json
import os
import tarfile

from . import leaks
from .specs import DEBIAN


def _tar(files):
    archive = io.BytesIO()
    with tarfile.open(fileobj=archive, mode="w") as tar:
        for path, data in files.items():
            member = tarfile.TarInfo(path.lstrip("/"))
            member.size, member.mode = len(data), 0o755
            tar.addfile(member, io.BytesIO(data))
    return archive.getvalue()


class DerivedImages:
    def __init__(self, engine):
        self._api = engine.api
        self._tags = []

    def derive(self, *changes, base=DEBIAN, files=None):
        """`changes` are Dockerfile lines. `files` maps a path to text, and is executable.

        A path's folders may lose their modes, and must not be links, as Debian's /bin is.
        """
        layer = _tar({path: text.encode() for path, text in (files or {}).items()})
        name = ("anyruntime-derived", os.urandom(6).hex())
        if base is None:
            self._api.import_image_from_data(layer, *name, changes=list(changes))
        elif base == DEBIAN and self._api.info()["Driver"] == "fuse-overlayfs":
            self._stack(base, layer, name, changes)  # A commit there compares 10,000 files.
        else:
            self._commit(base, layer, name, changes)
        self._tags.append(":".join(name))
        return self._tags[-1]

    def _commit(self, base, layer, name, changes):
        container = self._api.create_container(base, ["true"])["Id"]
        try:
            self._api.put_archive(container, "/", layer)
            self._api.commit(container, *name, changes=list(changes))
        finally:
            self._api.remove_container(container)

    def _stack(self, base, layer, name, changes):
        """Loads an archive that only names the base's layers. The engine reads none that it has."""
        tag, below = ":".join(name), self._api.inspect_image(base)
        inherited = [f"ENV {variable}" for variable in below["Config"]["Env"]]
        # An import has the engine turn the lines into a config.
        self._api.import_image_from_data(_tar({}), *name, changes=[*inherited, *changes])
        parsed = self._api.inspect_image(tag)
        self._api.remove_image(tag)
        digests = [*below["RootFS"]["Layers"], f"sha256:{hashlib.sha256(layer).hexdigest()}"]
        config = {
            "architecture": below["Architecture"],
            "os": below["Os"],
            "created": parsed["Created"],
            "config": parsed["Config"],
            "rootfs": {"type": "layers", "diff_ids": digests},
        }
        manifest = [{"Config": "config.json", "RepoTags": [tag], "Layers": digests}]
        documents = {"manifest.json": manifest, "config.json": config}
        files = {path: json.dumps(document).encode() for path, document in documents.items()}
        for message in self._api.load_image(_tar(files | {digests[-1]: layer})):
            assert "error" not in message, message

    def __enter__(self):
        return self

    def __exit__(self, *exc_info):
        leaks.wait_for_removals()
        for tag in reversed(self._tags):
            self._api.remove_image(tag)
