"""Shared code finds a backend's options by their roles."""

import ast
from pathlib import Path
from typing import ClassVar, get_args

import pytest

import anyruntime as ar
from anyruntime._core.config import Role
from anyruntime.backends.options import ContainerOptions, Roles
from anyruntime.testing._check import Subject
from anyruntime.testing._checks.network import services_are_apart_and_reach_one_another

from ..support.backends import PlainConfig, PlainRuntime, register

CONFIGS = [ar.backend_class(name).config_class for name in ar.backend_names()]
SHARED = ("_core", "_channel", "_kit", "_cli", "_install", "testing", "pool", "sync", "mcp")


def test_shared_code_names_no_option_of_one_backend():
    own = {name for config in CONFIGS for name in config.model_fields}
    own -= ContainerOptions.model_fields.keys()
    own -= {"command", "context", "namespace", "orphan_timeout"}  # These have other meanings too.
    assert {"dockerfile", "cap_add", "pod_overlay", "inherit_env", "team_id"} <= own
    named = set()
    for path in (p for part in SHARED for p in Path(ar.__file__).parent.glob(f"{part}/**/*.py")):
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            match node:
                case ast.Constant(value=str(word)) | ast.keyword(arg=word):
                    named.add(word)
                case ast.Attribute(value=ast.Name(id="config") | ast.Attribute(attr="config")):
                    named.add(node.attr)
    assert "guest_image" in named
    assert named & own == set()


@pytest.mark.parametrize("config", CONFIGS)
def test_roles_name_options_that_exist(config):
    known = config.model_fields.keys() | ContainerOptions.model_fields.keys()
    known |= config.__class_vars__  # A subclass drops an option by making it one of these.
    assert set(config._options_for(*get_args(Role))) <= known


def test_a_check_leaves_out_a_third_partys_options_by_role(monkeypatch):
    class Built(PlainConfig):
        _roles: ClassVar[Roles] = {"build": ("recipe",)}
        recipe: str | None = None

    class Limited(Built):
        _roles: ClassVar[Roles] = {"limit": ("threads",)}
        threads: int = 8

    class Theirs(PlainRuntime):
        config_class = Limited

    register(monkeypatch, Theirs)
    subject = Subject(ar.create("plain", recipe="cake", threads=1), "/")
    others = subject.fresh(), subject.fresh_plain(), subject.fresh("limit")
    kept = [(rt.config.recipe, rt.config.threads) for rt in others]
    assert kept == [("cake", 1), (None, 1), ("cake", 8)]
    assert subject.rt.config._without_task() == {"type": "plain", "threads": 1}


def test_a_check_empties_an_option_that_has_a_built_in_name(monkeypatch):
    class Named(PlainConfig):
        inherit_env: tuple[str, ...] = ("*",)
        dockerfile: str | None = "Dockerfile"

    class Theirs(PlainRuntime):
        config_class = Named

    register(monkeypatch, Theirs)
    config = Subject(ar.create("plain"), "/").fresh_plain("inherit").config
    assert (config.inherit_env, config.dockerfile) == ((), None)


def test_the_installer_leaves_out_a_third_partys_options_that_have_built_in_names():
    class Named(PlainConfig):
        command: str | None = None
        dockerfile: str | None = None
        volumes: str | None = None
        cap_add: str | None = None
        address: str | None = None

    given = Named(command="serve", dockerfile="D", volumes="data", cap_add="ALL", address="there")
    assert given._without_task() == {"address": "there"}


def test_an_option_that_is_not_portable_stays_unknown_on_another_backend():
    with pytest.raises(ar.ConfigError, match="no option 'namespace'"):
        ar.create("docker", namespace=None)


def test_a_third_partys_own_role_comes_first_and_a_required_option_stays(monkeypatch):
    class Named(PlainConfig):
        _roles: ClassVar[Roles] = {"limit": ("pids_limit",)}
        pids_limit: int = 4096
        dockerfile: str

    class Theirs(PlainRuntime):
        config_class = Named

    register(monkeypatch, Theirs)
    config = (
        Subject(ar.create("plain", pids_limit=5, dockerfile="D"), "/").fresh_plain("limit").config
    )
    assert (config.pids_limit, config.dockerfile) == (4096, "D")


def test_one_built_in_backends_roles_do_not_apply_to_another():
    assert Subject(ar.create("docker", shm_gb=2), "/").fresh("compose_file").config.shm_gb == 2


def test_a_subclass_of_a_built_in_config_borrows_the_roles_of_the_others(monkeypatch):
    class Limited(ar.SubprocessConfig):
        type: str = "plain"
        pids_limit: int | None = None

    class Theirs(PlainRuntime):
        config_class = Limited

    register(monkeypatch, Theirs)
    assert Subject(ar.create("plain", pids_limit=5), "/").fresh("limit").config.pids_limit is None


def test_a_subclass_s_own_default_does_not_count_as_empty(monkeypatch):
    class Limited(ar.DockerConfig):
        type: str = "plain"
        pids_limit: int | None = 64
        cap_drop: tuple[str, ...] = ("NET_BIND_SERVICE",)

    class Theirs(PlainRuntime):
        config_class = Limited

    register(monkeypatch, Theirs)
    assert Subject(ar.create("plain"), "/").fresh("limit").config.pids_limit is None
    assert Limited(compose="compose.yaml").cap_drop  # Only a value that is given is refused.


async def test_the_check_of_compose_asks_for_no_gpu_and_no_small_disk(monkeypatch):
    async def note(rt):
        asked.append((rt.config.gpu, rt.config.disk_gb))
        raise ar.StartFailed("It is not started.")

    asked, rt = [], ar.create("prime", gpu="H100", disk_gb=2)
    monkeypatch.setattr(type(rt), "_start", note)
    with pytest.raises(ar.StartFailed, match="not started"):
        await services_are_apart_and_reach_one_another._body(Subject(rt, "/"))
    assert asked == [(None, None)]


def test_a_refusal_names_the_option_that_took_the_capability_away():
    with pytest.raises(ar.Unsupported, match="`restricted`"):
        ar.create("kubernetes", restricted=True, require={"user_switching"})


def test_a_role_may_name_an_option_that_a_subclass_has_taken_away():
    class Config(ar.DockerConfig):
        oci_runtime: ClassVar[None] = None

    assert Config(compose="compose.yaml").compose.files[0].name == "compose.yaml"
