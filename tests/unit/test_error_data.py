"""Errors say what happened in attributes, whatever their messages hold."""

import pickle

import pytest

import anyruntime as ar

WITH_A_NUL_BYTE = [
    {"env": {"A": "\0"}},
    {"workdir": "/\0", "cpus": -1},
    {"mounts": [{"source": "/", "target": "/\0"}]},
]


def refusal(spec, **options):
    """Return the error of `create`, as another process would receive it."""
    with pytest.raises(ar.ConfigError) as caught:
        ar.create(spec, **options)
    return pickle.loads(pickle.dumps(caught.value))


@pytest.mark.parametrize("options", WITH_A_NUL_BYTE, ids=repr)
def test_a_nul_byte_is_marked_through_validation(options):
    assert refusal("docker", **options).has_nul_byte


def test_a_nul_byte_is_marked_through_a_profile(tmp_path):
    (profile := tmp_path / "profile.toml").write_text('type = "docker"\nenv = {A = "\\u0000"}')
    error = refusal(profile)
    assert error.has_nul_byte
    assert str(error).startswith(f"In the profile {profile}: Invalid DockerConfig")


def test_text_that_only_speaks_of_a_nul_byte_is_not_marked():
    error = refusal("docker", workdir="NUL byte")
    assert ("NUL byte" in str(error), error.has_nul_byte) == (True, False)
