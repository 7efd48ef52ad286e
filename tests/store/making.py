"""Layers and images that are written byte by byte, so that they can be wrong in any way."""

import gzip
import hashlib
import io
import json
import tarfile

from anyruntime._store.store import _host_platform

ARCHITECTURE = _host_platform().split("/")[1]


def entry(name, data=b"", **fields):
    """A name that ends in a slash is a folder. `fields` are those of TarInfo."""
    info = tarfile.TarInfo(name)
    info.size = len(data)
    if name.endswith("/"):
        info.type, info.mode = tarfile.DIRTYPE, 0o755
    for key, value in fields.items():
        setattr(info, key, value)
    return info, data


def symlink(name, target):
    return entry(name, type=tarfile.SYMTYPE, linkname=str(target))


def hard_link(name, target):
    return entry(name, type=tarfile.LNKTYPE, linkname=str(target))


def tar(*entries):
    """A plain name stands for an empty file or a folder."""
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w") as archive:
        for info, data in (entry(item) if isinstance(item, str) else item for item in entries):
            archive.addfile(info, io.BytesIO(data))
    return buffer.getvalue()


def digest(data):
    return f"sha256:{hashlib.sha256(data).hexdigest()}"


def describe(data, **more):
    return {"digest": digest(data), "size": len(data), **more}


def gzipped(data):
    return gzip.compress(data, mtime=0)


class Image:
    """`blobs` has all of it by digest. `config` overrides what its config would hold."""

    def __init__(self, *layers, compress=gzipped, **config):
        self.tars, self.layers = layers, [*map(compress, layers)]
        rootfs = {"type": "layers", "diff_ids": [*map(digest, layers)]}
        table = {"os": "linux", "architecture": ARCHITECTURE, "rootfs": rootfs, **config}
        self.platform = {key: table[key] for key in ("os", "architecture")}
        self.config = json.dumps(table).encode()
        self.id = digest(self.config)
        described = {"config": describe(self.config), "layers": [*map(describe, self.layers)]}
        self.manifest = json.dumps({"schemaVersion": 2, **described}).encode()
        self.blobs = {digest(data): data for data in (self.manifest, self.config, *self.layers)}

    def save(self, path):
        """Write it as `docker save` does, and return its name."""
        path.write_bytes(saved({"task:1": self}))
        return f"docker-archive:{path}"


class Index:
    def __init__(self, *images):
        entries = [describe(image.manifest, platform=image.platform) for image in images]
        self.manifest = json.dumps({"schemaVersion": 2, "manifests": entries}).encode()
        self.blobs = {key: data for image in images for key, data in image.blobs.items()}
        self.blobs[digest(self.manifest)] = self.manifest


def saved(images):
    listed, entries = [], []
    for name, image in images.items():
        config = f"{image.id.removeprefix('sha256:')}.json"
        paths = [f"{len(listed)}-{number}/layer.tar" for number in range(len(image.tars))]
        listed.append({"Config": config, "RepoTags": [name], "Layers": paths})
        entries.append(entry(config, image.config))
        for path, layer in zip(paths, image.tars, strict=True):
            first = paths[image.tars.index(layer)]
            entries.append(entry(path, layer) if path == first else symlink(path, f"../{first}"))
    return tar(*entries, entry("manifest.json", json.dumps(listed).encode()))


def write_layout(folder, images):
    (folder / "blobs/sha256").mkdir(parents=True, exist_ok=True)
    entries = []
    for tag, image in images.items():
        annotations = {"org.opencontainers.image.ref.name": tag}
        entries.append(describe(image.manifest, annotations=annotations))
        for key, data in image.blobs.items():
            (folder / "blobs" / key.replace(":", "/")).write_bytes(data)
    (folder / "index.json").write_text(json.dumps({"schemaVersion": 2, "manifests": entries}))
    return f"oci:{folder}"
