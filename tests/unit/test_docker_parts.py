"""The Docker backend's pure functions."""

import pytest

import anyruntime as ar
from anyruntime._engine.limits import check_engine_can_honour
from anyruntime._engine.runtime import gpus_match
from anyruntime._engine.spec import host_settings
from anyruntime._images.build_context import BuildContext, read_dockerfile


def files_seen(folder, rules):
    (folder / "Dockerfile").touch()
    (folder / ".dockerignore").write_text(rules)
    return list(BuildContext.scan(folder, read_dockerfile(folder), None).files)


@pytest.mark.parametrize(
    ("rules", "ignored", "kept"),
    [
        ("*.md", ["a.md", ".md"], ["d/a.md", "a.MD", "amd"]),
        ("**/*.go", ["a.go", "d/e/a.go"], ["a.got"]),
        ("*/tmp?", ["d/tmpa/f"], ["tmpa", "d/e/tmpa", "d/tmp"]),
        ("/build/\n./out", ["build/f", "out"], ["d/build", "builder"]),
        ("*.md\n!README*.md\nREADME-secret.md", ["a.md", "README-secret.md"], ["README.md"]),
        ("# a\n[a-c]\n[^x]y", ["b", "zy"], ["# a", "d", "xy"]),
        (r"a\*b", ["a*b"], ["axb"]),
        ("a+(b)", ["a+(b)"], ["aab"]),
        ("src/solution\n!src", ["src/solution/x"], ["src/a"]),
        ("**/.env\n!src", [".env", "src/.env"], ["src/a"]),
        ("**.key", ["a.key", "d/a.key"], ["a.keys"]),
        ("[!a]b", ["ab", "!b"], ["cb"]),
        ("*\n!a/b/x\n!a/y\na", ["a/z"], ["a/b/x", "a/y"]),
        pytest.param("*a" * 30 + "*[b]", ["a" * 99 + "b"], ["a" * 99], id="many stars"),
        pytest.param("**/a/" * 30 + "[b]", ["a/" * 99 + "b"], ["a/" * 99 + "c"], id="many depths"),
    ],
)
def test_dockerignore(rules, ignored, kept, tmp_path):
    for name in ignored + kept:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    files = files_seen(tmp_path, rules)
    assert [path for path in ignored + kept if path not in files] == ignored


@pytest.mark.parametrize("rules", ["a[", "[]", "[z-a]", "a\\"])
def test_a_malformed_ignore_rule_is_named(rules, tmp_path):
    with pytest.raises(ar.ConfigError, match=r"\.dockerignore cannot be read"):
        files_seen(tmp_path, rules)


def test_an_exception_reaches_into_an_ignored_folder(tmp_path):
    (tmp_path / "d" / "e").mkdir(parents=True)
    for name in ("Dockerfile", "d/drop", "d/e/keep"):
        (tmp_path / name).write_text("")
    assert files_seen(tmp_path, "*\n!Dockerfile\n!d/e/keep") == ["Dockerfile", "d/e/keep"]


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
