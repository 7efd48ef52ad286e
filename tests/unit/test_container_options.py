"""The forms in which the options of a container may be given, and those that are refused."""

import base64
import json

import pytest

import anyruntime as ar
from anyruntime._compose.program import docker_plugins
from anyruntime._images.names import split_tag
from anyruntime._images.settings import Login, find_login, registry_of

from ..support.registry import Settings


@pytest.mark.parametrize(
    ("option", "forms", "kept"),
    [
        ("platform", [" Linux/ARM64/v8 ", "aarch64"], "linux/arm64"),
        ("platform", ["linux/arm/v7", "arm/v7"], "linux/arm/v7"),
        ("tmpfs", ["/a/", ["//a"], {"/a": None}, {" /a": ""}], {"/a": ""}),
        ("tmpfs", ["/a:Size=1MB, ro", {"/a": "size=1m,ro"}], {"/a": "size=1m,ro"}),
        ("ulimits", ["NOFILE = 1:2", {"nofile": [1, 2]}], {"nofile": (1, 2)}),
        ("ulimits", [{"core": {"Soft": -1, "Hard": -1}}, ["core=unlimited"]], {"core": (-1, -1)}),
        ("extra_hosts", ["DB:::1", ["db=[::1]"], {"db": " 0::1"}], {"db": "::1"}),
        ("extra_hosts", ["host:Host-Gateway"], {"host": "host-gateway"}),
    ],
)
def test_forms(option, forms, kept):
    for form in [*forms, kept]:
        assert getattr(ar.DockerConfig(**{option: form}), option) == kept


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"platform": "windows/amd64"}, "not a Linux platform"),
        ({"tmpfs": "tmp"}, "absolute path"),
        ({"tmpfs": {"/a": 1}}, "size=64m"),
        ({"tmpfs": "/a:bind"}, "not a mount option"),
        ({"tmpfs": ["/a", "/a/"]}, "twice"),
        ({"tmpfs": "/a", "mounts": "/b:/a"}, "a target of its own"),
        ({"tmpfs": "/dev/shm", "shm_gb": 1}, "leave out /dev/shm"),
        ({"ulimits": {"nofiles": 1}}, "Did you mean 'nofile'"),
        ({"ulimits": {"nofile": True}}, "whole number"),
        ({"ulimits": "nofile=-1:5"}, "above the hard one"),
        ({"ulimits": "locks=5"}, "does not enforce"),
        ({"extra_hosts": {"a\nb": "::1"}}, "not a host name"),
        ({"extra_hosts": {"a": "::1%\nb"}}, "no zone"),
        ({"extra_hosts": "db"}, "IPv4 or IPv6 address"),
        ({"build_target": "test"}, "need a dockerfile"),
        ({"container_overlay": {"Privileged": True}}, "go in HostConfig"),
        ({"container_overlay": {"tty": True}}, "guest's stream"),
        ({"container_overlay": {"hostConfig": {"networkMODE": "host"}}}, "the option network"),
        ({"container_overlay": {"HostConfig": {"AutoRemove": False}}}, "must go"),
        ({"container_overlay": {"HostConfig": {"CapDrop": None}}}, "of type list"),
        ({"container_overlay": {"HostConfig": {"Memory": 1, "memory": 2}}}, "set twice"),
        ({"container_overlay": {"MacAddress": "02:42:ac:11:00:99"}}, "would be lost"),
        ({"container_overlay": {"HostConfig": None}}, "of type dict"),
        ({"container_overlay": {"Labels": {"anyruntime.name": "x"}}}, "reserved"),
        ({"container_overlay": {"Hostname": "a"}, "compose": "."}, "belongs in the Compose file"),
    ],
    ids=str,
)
def test_refusals(options, words):
    with pytest.raises(ar.ConfigError, match=words):
        ar.DockerConfig(**options)


@pytest.mark.parametrize(
    ("option", "value"),
    [
        *{"platform": "amd64", "shm_gb": 1, "tmpfs": "/a", "read_only": True}.items(),
        *{"extra_hosts": "a:::1", "container_overlay": {"Hostname": "a"}}.items(),
    ],
)
def test_a_backend_refuses_by_name_what_it_cannot_honour(option, value):
    with pytest.raises(ar.Unsupported, match=f"subprocess backend cannot honour '{option}'"):
        ar.create("subprocess", **{option: value})
    assert ar.create("subprocess", **{option: None}).config == ar.SubprocessConfig(
        type="subprocess"
    )


def test_a_third_partys_option_of_the_same_name_stays_its_own():
    class Theirs(ar.RuntimeConfig):
        type: str = "theirs"
        platform: int = 0

    assert Theirs(platform=5).platform == 5


def test_an_overlay_that_drops_capabilities_narrows_the_runtimes():
    rt = ar.create("docker", container_overlay={"HostConfig": {"capdrop": ["ALL"]}})
    assert ar.Capability.USER_SWITCHING not in rt.capabilities


@pytest.mark.parametrize(
    ("name", "registry", "parts"),
    [
        ("debian", "docker.io", ("debian", "latest")),
        ("me/task:1.0", "docker.io", ("me/task", "1.0")),
        ("localhost/task", "localhost", ("localhost/task", "latest")),
        ("host:5000/task", "host:5000", ("host:5000/task", "latest")),
        ("a.invalid/task:1@sha256:00", "a.invalid", ("a.invalid/task", "sha256:00")),
    ],
)
def test_the_parts_of_an_images_name(name, registry, parts):
    assert (registry_of(name), split_tag(name)) == (registry, parts)


async def test_logins_as_docker_stores_them(tmp_path, monkeypatch):
    hub = "https://index.docker.io/v1/"
    auths = {
        hub: {"auth": base64.b64encode(b"me:a:b").decode()},
        "https://old.invalid/v2/": {"identitytoken": "token"},
        "damaged.invalid": {"auth": "bm8gY29sb24="},
    }
    folder = Settings(tmp_path / "settings", monkeypatch).folder
    text = json.dumps({"auths": auths}, indent=1).replace("\n", "\r\n")
    (folder / "config.json").write_text(text, encoding="utf-8-sig")
    for name in ("docker.io", "registry-1.docker.io"):
        assert await find_login(name, 1) == Login(hub, "me", "a:b")
    assert await find_login("old.invalid", 1) == Login("old.invalid", "", "token")
    assert await find_login("other.invalid", 1) is None
    with pytest.raises(ar.AuthError, match="damaged"):
        await find_login("damaged.invalid", 1)


def test_plugins_in_extra_folders_come_first(tmp_path, monkeypatch):
    settings = Settings(tmp_path / "settings", monkeypatch)
    settings.update(cliPluginsExtraDirs=[str(tmp_path / "extra")])
    plugins = [tmp_path / "extra/docker-x", settings.folder / "cli-plugins/docker-x"]
    for plugin in plugins:
        plugin.parent.mkdir()
        plugin.touch(0o755)
    assert list(docker_plugins("x")) == plugins
