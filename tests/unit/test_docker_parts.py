"""The Docker backend's pure functions."""

import pytest

import anyruntime as ar
from anyruntime.backends.docker._build_context import BuildContext, IgnoreRules, read_dockerfile
from anyruntime.backends.docker._spec import check_engine_can_honour, gpus_match, host_settings


@pytest.mark.parametrize(
    ("rules", "ignored", "kept"),
    [
        ("*.md", ["a.md", ".md"], ["d/a.md", "a.MD", "amd"]),
        ("**/*.go", ["a.go", "d/e/a.go"], ["a.got"]),
        ("*/tmp?", ["d/tmpa", "d/tmpa/f"], ["tmpa", "d/e/tmpa", "d/tmp"]),
        ("/build/\n./out", ["build", "build/f", "out"], ["d/build", "builder"]),
        ("*.md\n!README*.md\nREADME-secret.md", ["a.md", "README-secret.md"], ["README.md"]),
        ("# a\n[a-c]\n[^x]y", ["b", "zy"], ["# a", "d", "xy"]),
        (r"a\*b", ["a*b"], ["axb"]),
        ("a+(b)", ["a+(b)"], ["aab"]),
    ],
)
def test_dockerignore(rules, ignored, kept):
    assert [path for path in ignored + kept if IgnoreRules(rules).ignores(path)] == ignored


def test_an_exception_reaches_into_an_ignored_folder(tmp_path):
    (tmp_path / "d" / "e").mkdir(parents=True)
    for name in ("Dockerfile", "d/drop", "d/e/keep"):
        (tmp_path / name).write_text("")
    (tmp_path / ".dockerignore").write_text("*\n!Dockerfile\n!d/e/keep")
    context = BuildContext.scan(tmp_path, read_dockerfile(tmp_path), None)
    assert list(context.files) == ["Dockerfile", "d/e/keep"]


def test_limits_become_the_engines_units():
    settings = host_settings(ar.DockerConfig(cpus=1.5, memory_gb=0.5, disk_gb=2, gpu=2))
    assert settings["NanoCpus"] == 1_500_000_000
    assert settings["Memory"] == settings["MemorySwap"] == 536_870_912
    assert settings["StorageOpt"] == {"size": "2147483648"}
    assert settings["DeviceRequests"][0]["Count"] == 2


@pytest.mark.parametrize(
    ("option", "lack"),
    [
        ("memory_gb", {"MemoryLimit": False}),
        ("cpus", {"CpuCfsQuota": False}),
        ("pids_limit", {"PidsLimit": False}),
        ("disk_gb", {"Driver": "overlay2", "DriverStatus": [["Backing Filesystem", "extfs"]]}),
    ],
)
def test_a_limit_that_the_engine_would_drop_is_refused(option, lack):
    config, able = ar.DockerConfig(**{option: 1}), {"NCPU": 2, "Driver": "zfs"}
    check_engine_can_honour(config, able)
    with pytest.raises(ar.Unsupported, match=option):
        check_engine_can_honour(config, able | lack)


def test_gpu_models_match_by_whole_words():
    assert gpus_match("a100", ["NVIDIA A100-SXM4-80GB"])
    assert not gpus_match("A10", ["NVIDIA A100-SXM4-80GB"])
    assert not gpus_match("A100", ["NVIDIA A100", "Tesla T4"])
    assert not gpus_match("A100", [])
