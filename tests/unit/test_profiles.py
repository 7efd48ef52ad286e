"""Profiles, as people save and type them."""

from pathlib import Path

import pytest

import anyruntime as ar

PROFILE = """\
type = "docker"
image = "debian:12"
memory_gb = 2
lifetime = "10m"
network = "none"
mounts = [{ source = "data", target = "/data" }]

[env]
Mixed_Case = " é "
"""


@pytest.fixture
def load(tmp_path):
    def load(content, **options):
        path = tmp_path / "profile.toml"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return ar.create(str(path), **options).config

    return load


def test_a_profile_is_read_and_paths_start_at_its_folder(load, tmp_path):
    assert load(PROFILE, cpus=1) == ar.DockerConfig(
        image="debian:12",
        memory_gb=2,
        cpus=1,
        lifetime=600,
        network="none",
        mounts=f"{tmp_path}/data:/data",
        env={"Mixed_Case": " é "},
    )
    assert load(PROFILE, mounts="data:/data").mounts[0].source == Path.cwd() / "data"


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("\n", "\r\n"),
        ("type =", "\ufefftype ="),
        ("\n", "  \n\t"),
        ('type = "docker"', 'Type = " Docker "'),
        ("memory_gb = 2", 'Memory-GB = "2"'),
        ('"debian:12"', '" debian:12 "'),
        ('"10m"', '"10 Minutes"'),
        ('"none"', '"None"'),
        ("source", "Source"),
        ("[env]", "[ENV]"),
    ],
)
def test_a_variant_gives_the_same_config(load, old, new):
    assert old in PROFILE
    assert load(PROFILE.replace(old, new)) == load(PROFILE)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "names no backend"),
        ("type = docker", "not valid TOML.*line 1"),
        (PROFILE.encode("utf-16"), "not UTF-8"),
        ('type = "docker"\ncpus = 1\nCPUS = 2', "sets 'cpus' twice"),
        ('type = "docker"\ncpu = 1', "Did you mean 'cpus'"),
        ("a = " + "[" * 100_000, "not valid TOML"),
        ("#" * 2_000_000, "over 1 MiB"),
    ],
    ids=lambda value: ascii(value)[:30],
)
def test_a_bad_profile_is_named_with_the_cause(load, content, message):
    with pytest.raises(ar.ConfigError, match=rf"profile\.toml.*{message}"):
        load(content)


def test_a_missing_profile_is_named(tmp_path):
    for spec in ("missing.toml", tmp_path / "missing", tmp_path):
        with pytest.raises(ar.ConfigError, match=f"{spec} cannot be read"):
            ar.create(spec)


def test_the_ready_made_profiles_load():
    profiles = sorted(Path(__file__).parents[2].glob("runtimes/*.toml"))
    assert {ar.create(path).config.type for path in profiles} == {*ar.backend_names()}
