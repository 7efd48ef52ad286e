"""Fuzz targets for the readers of frames, file trees and profiles."""

import os
import stat
import tempfile
from contextlib import closing, suppress
from pathlib import Path

import anyruntime as ar
from anyruntime._guest import framing as f
from anyruntime._guest import tree

_LARGEST_FRAME = 4096
_MAX_BYTES = 1000


def _decode(pieces):
    """Return the frames, with their pieces joined, and the refusal if there was one."""
    decoder, frames = f.Decoder(_LARGEST_FRAME), []
    try:
        for piece in pieces:
            for *header, payload in decoder.feed(piece):
                assert len(payload) <= _LARGEST_FRAME
                if header[1] == f.DATA and frames and frames[-1][0] == header:
                    frames[-1][1] += payload
                else:
                    frames.append([header, bytes(payload)])
    except f.ProtocolError as refusal:
        return frames, str(refusal)
    return frames, None


def frames(data):
    """The outcome is frames or a ProtocolError, wherever the stream is split."""
    whole = _decode([data])
    for size in (1, 13):
        assert _decode(data[at : at + size] for at in range(0, len(data), size)) == whole
    for (_, kind, _), payload in whole[0]:
        with suppress(f.ProtocolError):
            f.parse_credit(payload) if kind == f.CREDIT else f.parse_message(payload)


def _unpack(records):
    """Unpack into a scratch folder, and check that all that was written is in the target."""
    with tempfile.TemporaryDirectory() as scratch:
        outside, target = Path(scratch, "outside"), Path(scratch, "copy")
        outside.mkdir()
        with (
            suppress(f.ProtocolError, tree.TooLarge, OSError),
            closing(tree.Unpacker(str(target), False, _MAX_BYTES)) as unpacker,
        ):
            for record in records:
                unpacker.feed(record)
            unpacker.finish()
        assert {*os.listdir(scratch)} <= {"outside", "copy"} and not os.listdir(outside)
        assert _content_size(target) <= _MAX_BYTES


def _content_size(path):
    """Also checks that there is no draft, set-id bit or special file."""
    if not os.path.lexists(path) or path.is_symlink():
        return 0
    status = path.stat()
    assert not status.st_mode & 0o7000 and not path.name.startswith(".anyruntime-")
    if stat.S_ISREG(status.st_mode):
        return status.st_size
    path.chmod(0o700)
    return sum(map(_content_size, path.iterdir()))


def trees(data):
    """A download gives a tree, a ProtocolError, TooLarge or an OSError."""
    _unpack([data])


def profiles(data):
    """A profile gives a runtime, which is never started, or is refused by name."""
    with tempfile.NamedTemporaryFile(suffix=".toml") as file:
        file.write(data)
        file.flush()
        with suppress(ar.ConfigError, ar.Unsupported):
            ar.create(file.name)


def record(kind, name, **fields):
    """The frame that begins an entry of a tree."""
    entry = {"kind": kind, "name": name, "mode": 0o4755, "mtime": 1, "target": "../outside"}
    return f.message_frame(0, f.OPEN, entry | fields)


END = f.frame(0, f.END)


def _file(name):
    return record("file", name) + f.frame(0, f.DATA, 0, b"text") + END


_PROFILES = [
    """type = "docker"
image = "debian:12"
user = "1000:1000"
lifetime = "1h30m"
gpu = "A100:2"
mounts = ["data:/data:rw", { source = "~/a", target = "/b" }]
network = { allow = ["*.example.test", "10.0.0.0/8", "[::1]:80"] }
tmpfs = { "/tmp" = "size=64m" }
ulimits = { nofile = { soft = 64, hard = 1024 }, core = "0:-1" }
extra_hosts = ["db:10.0.0.1"]
platform = "linux/arm64"
container_overlay.HostConfig.Sysctls = { "net.a" = "1" }
[env]
A = "\\u00e9"
""",
    """type = "docker"
pids_limit = 0x40
[compose]
files = ["a.yaml"]
variables = { A = '''b''' }
""",
    """type = "kubernetes"
cpus = 0.5
tolerations = [{ key = "a", effect = "NoExecute", tolerationSeconds = 5 }]
[pod_overlay.spec]
containers = [{ name = "sandbox", env = [{ name = "A", value = "b" }] }]
""",
    """type = "prime"
volumes = ["data:/data:ro"]
idle_timeout = 600
labels = { team = "a" } # A comment.
""",
]

SEEDS = {
    frames: [
        f.message_frame(0, f.HELLO, {"a": [1, 2.5, None, "é"]})
        + f.frame(1, f.DATA, f.STDOUT, b"text")
        + f.credit_frame(1, f.STDIN, 7)
        + f.frame(1, f.END)
    ],
    trees: [
        _file("a"),
        b"".join([record("folder", "."), record("link", "a"), record("folder", "a"), _file("b")])
        + b"".join([END, record("link", "c"), _file("c"), END]),
    ],
    profiles: [
        *(text.encode() for text in _PROFILES),
        *(path.read_bytes() for path in sorted(Path(__file__).parents[2].glob("runtimes/*.toml"))),
    ],
}
