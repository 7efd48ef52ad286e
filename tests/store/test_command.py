"""`runtime images`."""

import json

import pytest

from ..cli.conftest import runtime  # noqa: F401
from .making import Image, Index, entry, tar, write_layout
from .using import kept

pytestmark = pytest.mark.lengthy


def test_images_are_pulled_listed_and_removed(store, runtime, tmp_path):  # noqa: F811
    ours, other = Image(tar(entry("a", b"12345"))), Image(tar("b"), architecture="s390x")
    name = write_layout(tmp_path / "oci", {"1": Index(ours, other)})
    assert b"No images" in runtime("images", "ls").stdout
    assert ours.id[7:19].encode() in runtime("images", "pull", name).stdout
    pulled = json.loads(runtime("images", "pull", name, "--platform", "S390X", "--json").stdout)
    assert [(i["id"], i["platform"]) for i in pulled["images"]] == [(other.id, "linux/s390x")]
    listed = json.loads(runtime("images", "ls", "--json").stdout)
    assert (listed["version"], listed["format"], listed["path"]) == (1, 1, str(store.root))
    assert [(i["name"], i["bytes"]) for i in listed["images"]] == [(name, 5), (name, 0)]
    assert json.loads(runtime("images", "prune", "--json").stdout)["layers"] == 0
    done = runtime("images", "rm", "absent", name, code=1)
    assert (done.stdout.count(b"Removed"), b"no image absent" in done.stderr) == (2, True)
    assert kept(store) == []


def test_bad_usage_pulls_nothing(store, runtime):  # noqa: F811
    assert b"not an image name" in runtime("images", "pull", "a b", code=2).stderr
    assert b"--platform" in runtime("images", "pull", "oci:x", "--platform=a/b", code=2).stderr
    assert not store.root.exists()


def test_another_store_can_be_named(store, runtime, tmp_path):  # noqa: F811
    done = runtime("images", "--store", tmp_path, "--no-subordinate-ids", "ls", "--json")
    assert json.loads(done.stdout)["path"] == f"{tmp_path}/store-v1/{store.ids.uid}-{store.ids.gid}"
