"""PEP 723 scripts."""

import pytest

import anyruntime as ar
from anyruntime import _cache as cache
from anyruntime.scripts import _spec, prepare_script, run_script

from ..support.packages import make_wheel
from ..support.specs import on_containers, on_every_backend
from ..support.waiting import timed_out_after_output

HEADER = '# /// script\n# requires-python = ">=3.8"\n# dependencies = [\n#   "dep",\n# ]\n# ///\n'
CHILD = """
import os, subprocess
print(subprocess.run(["python3", "-c", "import dep"], capture_output=True).returncode == 0)
print("VIRTUAL_ENV" in os.environ)
"""


@on_every_backend()
async def test_a_script_has_its_dependencies_arguments_input_and_exit_code(spec, index):
    make_wheel(index, "dep")
    text = f"{HEADER}import dep, sys; print(dep.VERSION, sys.argv[1:], input()); sys.exit(3)"
    async with ar.create(spec) as rt:
        result = await run_script(rt, text, ["-c", "$(a b)"], input="in")
        assert (result.stdout, result.exit_code) == ("1 ['-c', '$(a b)'] in\n", 3)
        assert (await rt.run(["ls", "-A"])).stdout == ""


@on_containers(bare=True)
async def test_a_script_runs_with_no_network_in_an_image_with_no_python(spec, index):
    make_wheel(index, "dep")
    async with ar.create(spec) as rt:
        assert (rt.network_policy, (await rt.run(["python3"])).exit_code) == ("none", 127)
        result = await run_script(rt, f"{HEADER}import dep, ssl; print(dep.VERSION)", user="nobody")
        assert result.stdout == "1\n", result.stderr


async def test_activate_decides_what_children_see_and_scripts_share_an_environment(rt, index):
    make_wheel(index, "dep")
    assert (await run_script(rt, HEADER + CHILD)).stdout == "True\nTrue\n"
    argv = await prepare_script(rt, f"{HEADER}{CHILD}import dep", activate=False)
    assert (await rt.run(argv, check=True)).stdout == "False\nFalse\n"
    assert sorted(entry.kind for entry in cache.entries()) == ["environment", "pins"]


async def test_a_scripts_own_uv_settings_are_used(rt, tmp_path, monkeypatch):
    monkeypatch.delenv("UV_CONFIG_FILE")
    make_wheel(tmp_path, "dep", "7")
    settings = f'# [tool.uv]\n# no-index = true\n# find-links = ["{tmp_path}"]\n# ///\n'
    result = await run_script(rt, f"{HEADER[:-6]}{settings}import dep; print(dep.VERSION)")
    assert result.stdout == "7\n"


async def test_a_script_needs_no_metadata_and_a_timeout_is_its_own(rt):
    script = "print('begun', flush=True); import time; time.sleep(600)"
    error = await timed_out_after_output(lambda seconds: run_script(rt, script, timeout=seconds))
    assert error.result.stdout == "begun\n"


@on_containers()
async def test_only_its_user_can_read_a_script(spec, index):
    async with ar.create(spec) as rt:
        argv = await prepare_script(rt, "print('the answer')")
        with pytest.raises(PermissionError):
            await rt.read_text(argv[-1], user="nobody")
        result = await run_script(rt, "import os; print(os.getuid())", user="nobody")
        assert result.stdout == "65534\n"


@pytest.mark.parametrize(
    "text",
    [
        HEADER.replace("\n", "\r\n"),
        "\ufeff" + HEADER,
        HEADER.replace("\n", " \t\n"),
        HEADER.replace("# /// script", "#///  Script").rstrip(),
        f"#!/usr/bin/env python\n{HEADER}# A comment.\nx = 1\n# ///\n",
    ],
)
def test_metadata_as_people_save_it_reads_the_same(text):
    assert _spec(text) == _spec(HEADER)
    assert '"dep"' in _spec(text).script_metadata


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        (HEADER.removesuffix("# ///\n"), "the last must be"),
        (HEADER + "\n" + HEADER, "may have one"),
        (HEADER.replace("# ", "    # "), "not indented"),
        (HEADER.replace("dependencies", "Dependencies"), "unknown key 'Dependencies'"),
        (HEADER.replace('"dep"', "dep"), "not valid"),
        (HEADER.replace('"dep"', '"-e ."'), "not valid"),
        (HEADER.replace('"dep"', "1"), "not valid"),
        (HEADER.replace('"dep"', '"dep @ file:///dep"'), "only in a project"),
        (HEADER[:-6] + '# [tool.uv.sources]\n# dep = {path = "."}\n# ///', "only in a project"),
        (HEADER.replace(">=3.8", "3.8"), "not valid"),
    ],
)
def test_bad_metadata_is_named(text, reason):
    with pytest.raises(ar.ConfigError, match=reason):
        _spec(text)
