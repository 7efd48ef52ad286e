"""The docs agree with the code, and their examples run."""

import os
import re
import shlex
import subprocess
import sys
from importlib import import_module
from pathlib import Path

import pytest

import anyruntime as ar

from ..compatibility.surface import exported
from ..support.packages import offline_uv
from ..support.specs import DEBIAN

ROOT = Path(__file__).parents[2]
KIT_MODULES = ("errors", "options", "utils")
PAGES = {path.stem: path for path in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]}


@pytest.fixture(autouse=True)
def own_cache_and_no_index(tmp_path, monkeypatch):
    for name, value in offline_uv(tmp_path).items():
        monkeypatch.setenv(name, value)


def text_of(page):
    return PAGES[page].read_text(encoding="utf-8")


def table_rows(page):
    lines = [line for line in text_of(page).splitlines() if line.startswith("| `")]
    return [[cell.strip(" `") for cell in line.strip("|").split("|")] for line in lines]


def test_the_capability_table_is_the_codes():
    names = ar.backend_names()
    assert f"| Capability | {' | '.join(names)} |" in text_of("capabilities")
    assert [row[: 1 + len(names)] for row in table_rows("capabilities")] == [
        [flag, *("yes" if flag in ar.backend_class(name).capabilities else "no" for name in names)]
        for flag in ar.Capability
    ]


def test_every_option_is_in_the_reference():
    classes = [ar.backend_class(name).config_class for name in ar.backend_names()]
    options = {option for config in classes for option in config.model_fields}
    assert {row[0] for row in table_rows("config")} == options


def test_every_error_is_in_the_reference():
    members = {name: getattr(ar, name) for name in ar.__all__}
    errors = {n for n, m in members.items() if isinstance(m, type) and issubclass(m, Exception)}
    assert errors <= {row[0] for row in table_rows("errors")}


@pytest.mark.parametrize("module", ["backends", *(f"backends.{m}" for m in KIT_MODULES)])
def test_every_name_of_the_kit_is_in_its_guide(module):
    names = set(exported(import_module(f"anyruntime.{module}"))) - set(ar.__all__)
    documented = set(re.findall(r"\w+", text_of("writing-a-backend")))
    # The guide calls these `request`.
    assert names - documented <= {"ConnectRequest", "RouteRequest", "SnapshotRequest"}


def test_links_lead_somewhere_and_the_readme_lists_every_page():
    for page, path in PAGES.items():
        for target in re.findall(r"\]\(([^)#]+)", text_of(page)):
            assert (path.parent / target).exists(), (page, target)
        assert page == "README" or f"(docs/{page}.md)" in text_of("README")


def examples(language, split=lambda block: [block]):
    for page in PAGES:
        blocks = re.findall(rf"^```{language}\n(.*?)^```", text_of(page), re.M | re.S)
        for number, example in enumerate(part for block in blocks for part in split(block)):
            marks = [pytest.mark.docker] if "docker" in example.lower() else []
            marks += [pytest.mark.bubblewrap] if "bubblewrap" in example else []
            marks += [pytest.mark.compose] if "compose=" in example else []
            if example.startswith("runtime probe"):  # tests/cli runs such commands too.
                marks += [pytest.mark.slow]
            if '"prime"' in example:
                marks += [pytest.mark.prime_standin, pytest.mark.docker]
            if "def test_" in example:  # It starts a sandbox for each conformance check.
                marks += [pytest.mark.timeout(900)]
            local = example.replace("python:3.12-slim", DEBIAN)  # Tests pull nothing.
            yield pytest.param(local, id=f"{page}-{number}", marks=marks)


@pytest.mark.parametrize("example", list(examples("python")))
@pytest.mark.lengthy
def test_a_python_example_prints_what_its_comments_say(example, tmp_path, warm_folder):
    (tmp_path / "test_example.py").write_text(example)
    runner = ["-m", "pytest", "-m", "not docker"] if "def test_" in example else ["-W", "error"]
    command = [sys.executable, *runner, "test_example.py"]
    env = os.environ | {"ANYRUNTIME_CACHE_DIR": str(warm_folder)}
    printed = subprocess.check_output(command, cwd=tmp_path, env=env, text=True)
    if "def test_" in example:
        assert " passed" in printed
    else:
        assert printed.splitlines() == re.findall(r"print\(.*\)  # (.*)", example)


@pytest.mark.parametrize("example", list(examples("toml")))
def test_a_profile_example_loads(example, tmp_path):
    (tmp_path / "example.toml").write_text(example)
    config = ar.create(tmp_path / "example.toml").config
    assert config.compose.files if "[compose]" in example else config.image == DEBIAN


def commands(block):
    # `gc` would act on sandboxes that are not this test's.
    return re.findall(r"^runtime (?!gc(?! --dry-run)).*", block, re.M)


@pytest.mark.parametrize("example", list(examples("sh", commands)))
@pytest.mark.lengthy
def test_a_command_example_succeeds(example):
    _, *args = shlex.split(example, comments=True)
    program = os.path.join(os.path.dirname(sys.executable), "runtime")
    assert subprocess.check_output([program, *args], stdin=subprocess.DEVNULL, cwd=ROOT)
