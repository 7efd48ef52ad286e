"""What a layer's tar becomes, as a real overlay shows it."""

import gzip
import os
import sys
import tarfile
from pathlib import PurePosixPath
from random import Random

import pytest

import anyruntime as ar
from anyruntime._store import limits

from .making import Image, digest, entry, hard_link, symlink, tar
from .using import kept, load, names_on, obtain, run_on, state_of


async def test_owners_modes_times_and_kinds_are_kept(store):
    image = await load(
        store,
        tar(
            entry("home/", mode=0o1750, uid=1000, gid=1001, mtime=5),
            entry("home/su", b"text", mode=0o4711, uid=7, gid=8, mtime=6),
            hard_link("home/again", "./home/su"),
            entry("link", type=tarfile.SYMTYPE, linkname="/nowhere", uid=9, mtime=7),
            entry("pipe", type=tarfile.FIFOTYPE, mode=0o640, uid=100_000),
            entry("closed/", mode=0),
            entry("closed/caf\udce9", b"odd"),
        ),
    )
    far = 100_000 if store.ids.is_root else 65534
    owners = ["1000:1001", "7:8", "9:0", f"{far}:0"] if store.ids.has_other_users else ["0:0"] * 4
    paths = "home home/su link pipe"
    script = f"stat -c %u:%g {paths}; stat -c '%A %Y' {paths}; stat -c %h home/again; cat closed/*"
    modes = ["drwxr-x--T 5", "-rws--x--x 6", "lrwxrwxrwx 7", "prw-r----- 0"]
    assert await run_on(store, image, script) == [*owners, *modes, "2", "odd"]


async def test_whiteouts_hide_only_what_is_below(store):
    image = await load(
        store,
        tar("gone", "dir/a", "opaque/old", "anew/old", "both", "stays"),
        tar(
            *(".wh.gone", ".wh.dir", "opaque/new", "opaque/.wh..wh..opq", "opaque/.wh.old"),
            *("anew/new", ".wh.anew", "both", ".wh.both", "fresh/.wh.never", ".wh..wh.plnk/1"),
        ),
    )
    expected = ["anew", "anew/new", "both", "fresh", "opaque", "opaque/new", "stays"]
    assert await names_on(store, image) == expected


async def test_an_opaque_root_hides_all_below(store):
    image = await load(store, tar("a", "dir/old"), tar("dir/new", ".wh..wh..opq"))
    assert await names_on(store, image) == ["dir", "dir/new"]


async def test_a_folder_that_a_tar_leaves_out_is_like_the_one_below(store):
    top = tar("tmp/deep/file")
    for mode in (0o1777, 0o700):  # So one tar makes different layers in different images.
        base = tar(entry("tmp/", mode=mode, uid=1000, mtime=9))
        image = await load(store, base, tar("other"), top)
        uid = 1000 if store.ids.has_other_users else 0
        found = await run_on(store, image, "stat -c '%a %u %Y' tmp; stat -c '%a %u' tmp/deep")
        assert found == [f"{mode:o} {uid} 9", "755 0"]


async def test_a_repeated_layer_and_an_empty_one_are_mounted(store):
    image = await load(store, tar("a"), tar(".wh.a"), b"", tar(), tar("a"))
    assert len(set(image.layers)) == 5
    assert await names_on(store, image) == ["a"]


async def test_devices_and_the_marks_of_overlayfs_are_dropped(store):
    names = ("user.overlay.opaque", "user.overlay.redirect", "trusted.overlay.opaque", "user.note")
    image = await load(
        store,
        tar("dir/old", "zero"),
        tar(
            entry("dir/", pax_headers={f"SCHILY.xattr.{name}": "y" for name in names}),
            entry("null", type=tarfile.CHRTYPE, devmajor=1, devminor=3),
            entry("zero", type=tarfile.CHRTYPE),
            hard_link("again", "null"),
        ),
    )
    assert await names_on(store, image) == ["dir", "dir/old", "zero"]
    assert os.listxattr(store.root / "layers" / image.layers[1] / "root/dir") == ["user.note"]


async def test_links_and_absolute_names_stay_inside_the_layer(store, outside):
    before = state_of(outside)
    image = await load(
        store,
        tar(symlink("below", outside)),
        tar(
            *(symlink("absolute", outside), "absolute/a", "absolute/.wh.secret"),
            *(symlink("up", "../" * 30 + str(outside)), "up/b", "up/.wh..wh..opq"),
            *(symlink("file", outside / "secret"), entry("file", b"x", mode=0o777)),
            *(symlink("dir", outside), entry("dir/", mode=0o777)),
            *(f"{outside}/c", "below/d", "below/.wh.secret"),
        ),
    )
    assert state_of(outside) == before
    assert await run_on(store, image, f"ls .{outside}; ls below") == ["a", "b", "c", "d"]


async def test_a_hard_link_reaches_no_file_of_the_host_or_of_a_lower_layer(store, outside):
    before = state_of(outside)
    for target in (outside / "secret", "door/secret", "lower", "../ref"):
        with pytest.raises(ar.StartFailed, match=r"no file of the same layer|leads out"):
            await load(store, tar("lower"), tar(symlink("door", outside), hard_link("x", target)))
    assert state_of(outside) == before


@pytest.mark.parametrize(
    ("layer", "reason"),
    [
        (tar("a/../../x"), "leads out of it"),
        (tar("a/.wh..."), "names no file"),
        (tar(symlink("a", "b"), symlink("b", "a"), "a/x"), "go in a circle"),
        (tar("a/" * 300), "nested more than 256"),
        (tar(entry("a", pax_headers={"comment": "x" * 2**21})), "header of more than"),
        (tar(entry("a", b"x" * 2000))[:1000], "not a whole tar"),
        (tar("a")[:512] + b"junk" * 512, "header is damaged"),
        (b"<html>", "not a whole tar"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
async def test_a_bad_layer_is_refused_and_leaves_nothing(store, layer, reason):
    with pytest.raises(ar.StartFailed, match=f"layer 1 cannot be unpacked: .*{reason}"):
        await load(store, layer)
    assert kept(store) == []


@pytest.mark.parametrize(
    ("limit", "value", "layers", "reason"),
    [
        ("LAYER_ENTRIES", 3, [tar("a/b/c/d")], "more than 3 entries"),
        ("IMAGE_BYTES", 50_000, [tar(entry(n, bytes(30_000))) for n in "ab"], "2 .* unpacks to"),
        ("IMAGE_BYTES", 50_000, [tar("a") + bytes(60_000)], "unpacks to more"),
        ("IMAGE_LAYERS", 1, [tar("a"), tar("b")], "has 2 layers"),
        ("DOCUMENT_BYTES", 50, [tar("a")], "more than 50 bytes"),
        ("ARCHIVE_ENTRIES", 2, [tar("a")], "more than 2 files"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
async def test_sizes_are_bounded(store, monkeypatch, limit, value, layers, reason):
    monkeypatch.setattr(limits, limit, value)
    with pytest.raises(ar.StartFailed, match=reason):
        await load(store, *layers)


async def test_a_layer_cannot_pose_as_another(store, tmp_path):
    honest = tar("honest")
    forged = Image(tar("forged"), rootfs={"diff_ids": [digest(honest)]})
    with pytest.raises(ar.StartFailed, match=f"should be {digest(honest)}"):
        await obtain(store, forged.save(tmp_path / "forged.tar"))
    assert await names_on(store, await load(store, honest)) == ["honest"]


@pytest.mark.parametrize("package", ["gzip", "zstd"])
async def test_compressed_layers_may_come_in_several_frames(store, registry, package):
    home = "compression" if sys.version_info >= (3, 14) else "backports"
    compress = (gzip if package == "gzip" else pytest.importorskip(f"{home}.zstd")).compress
    made = Image(tar(entry("a", b"text")), compress=lambda x: compress(x[:9]) + compress(x[9:]))
    assert await run_on(store, await obtain(store, registry.push(made)), "cat a") == ["text"]


def _apply(tree, names):
    """What the OCI specification says that a layer does, to a table of paths."""
    paths = [PurePosixPath(name) for name in names]
    for path in paths:
        if path.name == ".wh..wh..opq":
            tree = {p: kind for p, kind in tree.items() if path.parent not in p.parents}
        elif path.name.startswith(".wh."):
            gone = path.with_name(path.name[4:])
            tree = {p: kind for p, kind in tree.items() if gone not in (p, *p.parents)}
    for name, path in zip(names, paths, strict=True):
        tree |= dict.fromkeys(path.parents[:-1], "d")
        if name.endswith("/"):
            tree[path] = "d"
        elif not path.name.startswith(".wh."):
            tree = {p: kind for p, kind in tree.items() if path not in p.parents} | {path: "f"}
    return tree


@pytest.mark.parametrize("seed", range(8))
async def test_random_layers_merge_as_specified(store, seed):
    random, tree, layers = Random(seed), {}, []
    for _ in range(4):
        names = []
        for _ in range(8):
            folders = "".join(random.choices(["a/", "b/"], k=random.randrange(3)))
            name = folders + random.choice(["a", "b", "c", "a/", ".wh.a", ".wh.c", ".wh..wh..opq"])
            # No tool writes one path as both a file and a folder.
            if not any(x.startswith(f"{name}/") or name.startswith(f"{x}/") for x in names):
                names.append(name)
        tree = _apply(tree, names)
        layers.append(tar(*names))
    found = await run_on(store, await load(store, *layers), "find . -mindepth 1 -printf '%P %y\\n'")
    assert sorted(found) == sorted(f"{path} {kind}" for path, kind in tree.items())
