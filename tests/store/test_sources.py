"""Names, and images that come from files or from an engine."""

import gzip
import json
from contextlib import suppress

import pytest
from hypothesis import given
from hypothesis import strategies as st

import anyruntime as ar
from anyruntime._store.references import parse_reference

from ..support.specs import BUSYBOX
from .making import ARCHITECTURE, Image, Index, digest, entry, saved, tar, write_layout
from .using import kept, layers_in, names_on, obtain, run_on

DIGEST = digest(b"")


@pytest.mark.parametrize(
    ("text", "name", "repository"),
    [
        (" python\r\n", "python:latest", "library/python"),
        ("index.docker.io/library/python:3", "python:3", "library/python"),
        ("docker.io/team/task", "team/task:latest", "team/task"),
        ("docker.io/a.b/task", "docker.io/a.b/task:latest", "a.b/task"),
        (f"localhost:5000/a/b:1@{DIGEST}", f"localhost:5000/a/b@{DIGEST}", "a/b"),
        ("[::1]:5000/a", "[::1]:5000/a:latest", "a"),
        ("Docker-Daemon: docker.io/library/a:latest", "docker-daemon:a", ""),
        ("OCI:/no/./where/:1", "oci:/no/where:1", ""),
    ],
)
def test_each_spelling_comes_to_one_name(text, name, repository):
    assert (parse_reference(text).name, parse_reference(text).repository) == (name, repository)


@pytest.mark.parametrize(
    "text", ["", "Python", "a b", "a:", "a@b", "a@sha256:1", "a.b/../c", "oci:", "oci:a\0", "a?b"]
)
def test_a_malformed_name_is_refused(text):
    with pytest.raises(ar.ConfigError, match="is not an image name"):
        parse_reference(text)


_WORDS = ["a", "B", "/", ":", ".", "@", DIGEST, "oci", "docker.io", "library", "docker-daemon:"]


@given(st.lists(st.sampled_from(_WORDS), max_size=7).map("".join))
def test_a_name_that_is_accepted_means_the_same_when_it_is_read_again(text):
    try:
        reference = parse_reference(text)
    except ar.ConfigError:
        return
    again = parse_reference(reference.name)
    assert (again.kind, again.repository) == (reference.kind, reference.repository)
    assert again.name == reference.name or reference.kind == "oci"


async def test_an_archive_is_read_again_only_once_it_has_changed(store, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    settings = {"Env": ["A=1"], "User": "me", "Cmd": None, "Labels": {"a": "b"}}
    Image(tar("old"), config=settings).save(path := tmp_path / "at 10:30.tar")
    assert await store.find("docker-archive:at 10:30.tar") is None
    old = await obtain(store, "Docker-Archive:./at 10:30.tar", pull="never")
    assert (old.name, old.config) == (f"docker-archive:{path}", {"Env": ["A=1"], "User": "me"})
    assert await store.find(old.name) == old
    Image(tar(entry("new", bytes(20_000)))).save(path)
    assert await store.find(old.name) is None
    new = await obtain(store, old.name)
    assert await names_on(store, new) == ["new"]
    assert layers_in(store) == set(new.layers)
    path.unlink()
    with pytest.raises(ar.StartFailed, match="there is no file"):
        await obtain(store, old.name)


async def test_one_of_several_images_is_chosen_by_name(store, tmp_path):
    images = {"a:1": Image(tar("a")), "b:latest": Image(tar("b"))}
    (tmp_path / "both.tgz").write_bytes(gzip.compress(saved(images)))
    for name in (f"docker-archive:{tmp_path}/both.tgz", write_layout(tmp_path / "oci", images)):
        assert (await obtain(store, f"{name}:a:1")).id == images["a:1"].id
        assert (await obtain(store, f"{name}:b")).id == images["b:latest"].id
        with pytest.raises(ar.StartFailed, match=r"several images.*'a:1', 'b:latest'"):
            await obtain(store, name)
        with pytest.raises(ar.StartFailed, match="holds no image c"):
            await obtain(store, f"{name}:c")
    assert not [name for name in kept(store) if name.startswith(("drafts", "locks"))]


async def test_a_layout_gives_the_wanted_platform(store, tmp_path, monkeypatch):
    ours, other = Image(tar("ours")), Image(tar("other"), architecture="s390x")
    attestation = Image(tar(), os="unknown", architecture="unknown")
    name = write_layout(tmp_path / "oci", {"1": Index(attestation, other, ours)})
    assert (await obtain(store, name)).id == ours.id
    monkeypatch.setenv("DOCKER_DEFAULT_PLATFORM", "linux/s390x")
    assert (await obtain(store, name)).id == other.id
    with pytest.raises(ar.StartFailed, match=r"linux/s390x, not linux/mips\. Set `platform`"):
        await obtain(store, name, platform="linux/mips")
    with pytest.raises(ar.StartFailed, match="not linux/s390x"):
        await obtain(store, ours.save(tmp_path / "ours.tar"))


@pytest.mark.parametrize("part", ["manifest", "config", "layer"])
async def test_a_changed_blob_of_a_layout_is_refused(store, tmp_path, part):
    image = Image(tar("a"))
    data = image.layers[0] if part == "layer" else getattr(image, part)
    # The layer still holds the same tar.
    image.blobs[digest(data)] = data + (b"\0" if part == "layer" else b" ")
    with pytest.raises(ar.StartFailed, match=digest(data)):
        await obtain(store, write_layout(tmp_path / "oci", {"1": image}))
    assert kept(store) == []


@pytest.mark.parametrize(
    ("config", "reason"),
    [
        ({"config": {"Env": "A=1"}}, "config.Env"),
        ({"config": {"User": "a\0"}}, "config.User"),
        ({"rootfs": {"diff_ids": ["sha256:../x"]}}, "rootfs.diff_ids.0"),
        ({"rootfs": {"diff_ids": []}}, "number of layers"),
        ({"os": "windows"}, "is for windows"),
    ],
)
async def test_a_bad_config_is_refused(store, tmp_path, config, reason):
    with pytest.raises(ar.StartFailed, match=reason):
        await obtain(store, Image(tar("a"), **config).save(tmp_path / "bad.tar"))


async def test_an_archive_names_no_file_outside_itself(store, tmp_path, outside):
    (outside / "config").write_bytes(Image(tar()).config)
    (folder := tmp_path / "unpacked").mkdir()
    (folder / "link").symlink_to(outside / "config")
    for name in ("../outside/config", str(outside / "config"), "link", "a\0"):
        (folder / "manifest.json").write_text(json.dumps([{"Config": name}]))
        with pytest.raises(ar.StartFailed, match=r"holds no file|not valid"):
            await obtain(store, f"docker-archive:{folder}")


async def test_a_damaged_archive_gives_the_right_image_or_a_clear_error(store, tmp_path):
    image = Image(tar("a"))
    whole, failures = saved({"a": image}), 0
    damaged = [whole[:cut] for cut in range(0, 13_000, 1700)]
    damaged += [whole[:at] + b"\xff" + whole[at + 1 :] for at in range(124, 13_000, 512)]
    for number, data in enumerate([*damaged, gzip.compress(whole)[:-20], tar("etc/")]):
        (tmp_path / f"{number}.tar").write_bytes(data)
        failures += 1
        with suppress(ar.StartFailed):
            assert (await obtain(store, f"docker-archive:{tmp_path}/{number}.tar")).id == image.id
            failures -= 1
    assert failures > 10


@pytest.mark.docker
async def test_an_engines_image_is_kept_until_it_is_pulled_again(store, engine, tmp_path):
    made = engine.images.get(BUSYBOX)
    image = await obtain(store, f"docker-daemon:{BUSYBOX}", pull="never")
    assert await run_on(store, image, "chroot . /bin/sh -c 'echo inside'") == ["inside"]
    assert await obtain(store, image.name, pull="always") == image
    (tmp_path / "saved.tar").write_bytes(b"".join(made.save()))
    assert (await obtain(store, f"docker-archive:{tmp_path}/saved.tar")).layers == image.layers
    with pytest.raises(ar.StartFailed, match="does not have it"):
        await obtain(store, "docker-daemon:anyruntime-test:absent")
    with pytest.raises(ar.StartFailed, match="not linux/s390x"):
        await obtain(store, image.name, platform="linux/s390x")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("DOCKER_HOST", f"unix://{tmp_path}/none.sock")
        assert await obtain(store, image.name) == image
        with pytest.raises(ar.BackendUnavailable):
            await obtain(store, image.name, pull="always")


@pytest.mark.slow
async def test_an_engine_on_containerd_gives_its_image_too(store, start_engine, monkeypatch):
    monkeypatch.setenv("DOCKER_HOST", start_engine(store="containerd", images=[BUSYBOX]).host)
    for platform in (None, f"linux/{ARCHITECTURE}"):
        image = await obtain(store, f"docker-daemon:{BUSYBOX}", platform=platform)
        assert await run_on(store, image, "chroot . /bin/sh -c 'echo inside'") == ["inside"]
        await store.remove_image(image.name)
