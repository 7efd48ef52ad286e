"""The Prime helper's wire format, and archives from a sandbox that may be hostile."""

import io
import random
import shutil
import subprocess
import tarfile
from contextlib import closing

import pytest

from anyruntime._core.owner import OWNER_LABEL, Owner
from anyruntime._guest.framing import ProtocolError
from anyruntime._guest.tree import Unpacker
from anyruntime.backends.prime import _archives
from anyruntime.backends.prime._lanes import Lane, assignments
from anyruntime.backends.prime._resources import from_labels, to_labels

from ..support.pieces import pieces

TOKEN = "abcdef0123"
MARK = b"\xf5" + TOKEN.encode()


def near_misses(rng):
    parts = [
        MARK[: rng.randrange(len(MARK))] + rng.choice([b"!", b"\n", b"\xf5!"]) for _ in range(9)
    ]
    return b"".join(rng.sample(parts, rng.randrange(9)))


@pytest.mark.parametrize("seed", range(5))
def test_a_lane_gives_the_payload_however_it_is_cut(seed):
    rng = random.Random(seed)
    for _ in range(300):
        payload = near_misses(rng) + MARK[: rng.randrange(len(MARK))]
        stream = near_misses(rng) + MARK + b"a b\n" + payload + MARK + b"ok 3\n" + MARK + b"more\n"
        lane = Lane(TOKEN)
        assert b"".join(map(lane.feed, pieces(rng, stream))) == payload
        assert (lane.header, lane.trailer) == (["a", "b"], ["ok", "3"])


def test_what_was_held_back_is_given_once():
    lane = Lane(TOKEN)
    assert lane.feed(MARK + b"\ndata\xf5ab") == b"data"
    assert (lane.is_holding, lane.release(), lane.is_holding) == (True, b"\xf5ab", False)
    assert lane.feed(b"c") + lane.feed(b"!\xf5") + lane.release() == b"c!\xf5"
    assert (lane.feed(MARK[1:] + b"ok\n"), lane.trailer) == (b"", ["ok"])


def test_endless_noise_and_lines_take_no_memory():
    lane = Lane(TOKEN)
    for chunk in (bytes(10**6), MARK + b"x" * 10**6):
        lane.feed(chunk)
        assert len(lane._pending) < 5000


@pytest.mark.skipif(not shutil.which("bash"), reason="needs bash")
def test_assignments_stay_text():
    rng = random.Random(0)
    words = ["", "~", "-n", "$(id)", *(rng.randbytes(9).replace(b"\0", b"") for _ in range(200))]
    words = [w if isinstance(w, str) else w.decode(errors="surrogateescape") for w in words]
    for arguments in ({"v": words}, *({"v": word} for word in words[:10])):
        script = assignments(arguments) + '; printf "%s\\0" "${v[@]}"'
        printed = subprocess.run(["bash", "-c", script], capture_output=True, check=True).stdout
        expected = words if arguments["v"] is words else [arguments["v"]]
        assert printed.decode(errors="surrogateescape").split("\0")[:-1] == expected


def test_labels_give_back_the_owner():
    labels = from_labels(to_labels("name", {"run": "a=b"}))
    assert Owner.from_label(labels.pop(OWNER_LABEL)) == Owner.current()
    assert labels == {"anyruntime.name": "name", "run": "a=b"}
    assert from_labels(["anyruntime.owner.pid=²", "bare"]) == {"bare": ""}


def archive_of(*members):
    spool = io.BytesIO()
    with tarfile.open(fileobj=spool, mode="w", format=tarfile.GNU_FORMAT) as archive:
        for name, kind, link in members:
            member = tarfile.TarInfo(name)
            member.type, member.linkname, member.mode = kind, link, 0o755
            member.size = 4 if kind == tarfile.REGTYPE else 0
            archive.addfile(member, io.BytesIO(b"text"))
    return spool


def unpack(spool, target):
    with closing(Unpacker(str(target), trusted=False)) as unpacker:
        for record in _archives.records(spool, "root"):
            unpacker.feed(record)
        unpacker.finish()


TOP = (".", tarfile.DIRTYPE, "")


def test_a_hard_link_becomes_a_copy(tmp_path):
    unpack(archive_of(TOP, ("./a", tarfile.REGTYPE, ""), ("./b", tarfile.LNKTYPE, "./a")), tmp_path)
    assert (tmp_path / "b").read_text() == "text"


@pytest.mark.parametrize(
    "members",
    [
        [("f", tarfile.REGTYPE, "")],
        [TOP, ("../f", tarfile.REGTYPE, "")],
        [TOP, ("..", tarfile.DIRTYPE, "")],
        [TOP, ("/f", tarfile.REGTYPE, "")],
        [TOP, ("l", tarfile.SYMTYPE, ".."), ("l/f", tarfile.REGTYPE, "")],
        [TOP, ("h", tarfile.LNKTYPE, "/etc/passwd")],
        [TOP, ("x" * 2_000_000, tarfile.REGTYPE, "")],
    ],
)
def test_a_hostile_archive_writes_nothing_outside(tmp_path, members):
    with pytest.raises(ProtocolError):
        unpack(archive_of(*members), tmp_path / "target")
    assert {path.name for path in tmp_path.iterdir()} <= {"target"}


@pytest.mark.parametrize("size", [0, 600, 1100, 1536])
def test_an_archive_that_is_cut_short_is_refused(tmp_path, size):
    whole = archive_of(TOP, ("a", tarfile.REGTYPE, ""), ("b", tarfile.REGTYPE, "")).getvalue()
    with pytest.raises(ProtocolError):
        unpack(io.BytesIO(whole[:size]), tmp_path)
