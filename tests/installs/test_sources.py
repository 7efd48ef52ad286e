"""What can be installed, what pins it, and what counts as a change."""

import asyncio
import os
import subprocess
import sys
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler

import pytest
from uv import find_uv_bin

import anyruntime as ar
from anyruntime import _cache as cache
from anyruntime._install.wheels import list_files

from ..support.packages import make_project, make_wheel

SHOW_VERSION = "import dep; print(dep.VERSION)"
EXTRA = '[project.optional-dependencies]\nmore = ["dep"]'


def uv(*args, cwd):
    subprocess.run([find_uv_bin(), "-q", *args], cwd=cwd, check=True)


async def output(rt, source, argv=("tool",), **options):
    installed = await ar.mcp.install(rt, source, **options)
    return (await rt.run(installed.command(argv), check=True)).stdout.strip()


@pytest.mark.lengthy
async def test_a_folder_a_wheel_an_sdist_and_a_requirement_with_extras(rt, index, tmp_path):
    make_wheel(index, "dep")
    project = make_project(tmp_path / "tool", SHOW_VERSION, more=EXTRA)
    uv("build", "--out-dir", index, cwd=project)
    wheel, sdist = index / "tool-1.0-py3-none-any.whl", index / "tool-1.0.tar.gz"
    for source in (f" {project} [ More ] ", f"{wheel}[more]", f"{sdist}[more]", "Tool[more]>=1"):
        assert await output(rt, source) == "1"
    assert await output(rt, project, extras=["more"]) == "1"
    with pytest.raises(ar.CommandFailed):
        await output(rt, project)
    for source in (project, "tool"):
        with pytest.raises(ar.ConfigError, match="no extra 'mroe'"):
            await ar.mcp.install(rt, source, extras=["mroe"])


@pytest.mark.parametrize(
    ("source", "reason"),
    [
        ("./absent", "does not exist"),
        ("/", "no pyproject"),
        ("-e x", "must be a project"),
        ("", "path"),
    ],
)
async def test_a_bad_source_is_a_config_error(rt, source, reason):
    with pytest.raises(ar.ConfigError, match=reason):
        await ar.mcp.install(rt, source)


@pytest.mark.lengthy
async def test_an_edit_is_a_miss_and_the_same_content_is_a_hit(rt, tmp_path):
    project = make_project(tmp_path / "tool")
    before = sorted(project.rglob("*"))
    first, again = [await ar.mcp.install(rt, project) for _ in range(2)]
    assert [(i.cached, i.uploaded) for i in (first, again)] == [(False, True), (True, False)]
    assert sorted(project.rglob("*")) == before
    make_project(project, "print('two')")
    assert await output(rt, project) == "two"
    async with ar.create("subprocess") as other:
        moved = await ar.mcp.install(other, make_project(tmp_path / "elsewhere" / "tool"))
    assert (moved.cached, moved.uploaded) == (True, True)
    assert (await rt.run(first.command(["tool"]))).stdout == "one\n"


@pytest.mark.lengthy
async def test_a_resolution_is_reused_until_a_refresh(rt, index, tmp_path):
    make_wheel(index, "dep", "1")
    project = make_project(tmp_path / "tool", SHOW_VERSION, ["dep"])
    assert await output(rt, project) == "1"
    make_wheel(index, "dep", "2")
    make_project(project, f"{SHOW_VERSION}  # edited", ["dep"])
    assert await output(rt, project) == "1"
    assert await output(rt, project, refresh=True) == "2"
    assert await output(rt, project) == "2"


@pytest.mark.parametrize("lock", ["uv.lock", "pylock.toml", "poetry.lock"])
@pytest.mark.lengthy
async def test_a_lock_file_pins_even_under_a_refresh(rt, index, tmp_path, lock):
    make_wheel(index, "dep", "1")
    project = make_project(tmp_path / "tool", SHOW_VERSION, ["dep"])
    if lock == "poetry.lock":
        (project / lock).write_text('\ufeff[[package]]\r\nname = "dep"\r\nversion = "1"\r\n')
    else:
        uv("export", "--output-file", "pylock.toml", cwd=project)
        (project / ({"uv.lock", "pylock.toml"} - {lock}).pop()).unlink()
    make_wheel(index, "dep", "2")
    assert await output(rt, project, refresh=True) == "1"


async def test_a_stale_lock_file_is_refused(rt, index, tmp_path):
    make_wheel(index, "dep")
    uv("lock", cwd=(project := make_project(tmp_path / "tool", SHOW_VERSION)))
    make_project(project, SHOW_VERSION, ["dep"])
    with pytest.raises(ar.InstallFailed, match="uv lock"):
        await ar.mcp.install(rt, project)


@pytest.mark.parametrize("is_locked", [False, True])
@pytest.mark.parametrize("source", ['path = "../lib"', "workspace = true"])
@pytest.mark.lengthy
async def test_local_dependencies_are_built_and_their_edits_seen(
    rt, index, tmp_path, source, is_locked
):
    make_wheel(index, "lib", "9")  # A stranger's.
    make_wheel(index, "dep")
    if "workspace" in source:
        (tmp_path / "pyproject.toml").write_text('[tool.uv.workspace]\nmembers = ["*"]')
    more = f"[tool.uv.sources]\nlib = {{{source}}}"
    project = make_project(tmp_path / "tool", "import lib; lib.main()", ["lib"], more=more)
    make_project(tmp_path / "lib", SHOW_VERSION, ["dep"])
    if is_locked:
        uv("lock", cwd=project)
    assert await output(rt, project) == "1"
    make_project(tmp_path / "lib", "print('edited')", ["dep"])
    assert await output(rt, project) == "edited"


@pytest.mark.parametrize(
    ("more", "is_locked"),
    [
        ('[tool.uv.sources]\ndep = {git = "https://git.invalid/dep"}', False),
        ('[tool.uv.sources]\ndep = {git = "https://git.invalid/dep"}', True),
        ('[tool.poetry.dependencies]\ndep = {source = "ours"}', False),
        ('[[tool.pdm.source]]\nname = "ours"', False),
        (
            '[tool.uv.sources]\ndep = [{path = "a", marker = "os_name == \'nt\'"}, {path = "b"}]',
            False,
        ),
    ],
)
@pytest.mark.lengthy
async def test_another_source_is_never_taken_from_the_index_instead(
    rt, index, tmp_path, more, is_locked
):
    make_wheel(index, "dep")
    project = make_project(tmp_path / "tool", dependencies=["dep"])
    if is_locked:
        uv("lock", cwd=project)
    with pytest.raises(ar.InstallFailed, match=r"uv lock|one source"):
        await ar.mcp.install(rt, make_project(project, dependencies=["dep"], more=more))


@pytest.mark.lengthy
async def test_local_dependencies_by_url_or_for_poetry_keep_their_extras(rt, index, tmp_path):
    make_wheel(index, "lib", "9")
    make_wheel(index, "dep")
    lib = make_project(tmp_path / "lib", SHOW_VERSION, more=EXTRA)
    assert await output(rt, f"lib[more] @ {lib.as_uri()}", ["lib"]) == "1"
    for dependency, more in (
        (f"lib[more] @ {lib.as_uri()}", ""),
        ("lib[more]>=2", '[tool.poetry.dependencies]\nlib = {path = "../lib"}'),
    ):
        project = make_project(tmp_path / "tool", "import lib; lib.main()", [dependency], more=more)
        assert await output(rt, project) == "1"


@pytest.mark.lengthy
async def test_a_lock_with_overrides_is_honoured(rt, index, tmp_path):
    make_wheel(index, "dep", "2")
    more = '[tool.uv]\noverride-dependencies = ["dep==2"]'
    uv("lock", cwd=(project := make_project(tmp_path / "tool", SHOW_VERSION, ["dep<2"], more=more)))
    assert await output(rt, project) == "2"


async def test_the_harnesss_own_uv_settings_choose_the_index(rt, tmp_path, monkeypatch):
    monkeypatch.delenv("UV_CONFIG_FILE")
    monkeypatch.chdir(tmp_path)
    (tmp_path / "uv.toml").write_text('no-index = true\nfind-links = ["."]')
    make_wheel(tmp_path, "dep", "7")
    assert await output(rt, "dep", ["python", "-c", SHOW_VERSION]) == "7"


@pytest.mark.lengthy
async def test_a_refusal_is_not_final_and_a_failed_refresh_loses_no_pins(rt, index):
    argv = ["python", "-c", SHOW_VERSION]
    make_wheel(index, "dep", "1", metadata="Requires-Python: >=3.99\n")
    with pytest.raises(ar.InstallFailed, match="no Python"):
        await ar.mcp.install(rt, "dep")
    wheel = make_wheel(index, "dep", "2")
    assert await output(rt, "dep", argv) == "2"
    wheel.unlink()
    with pytest.raises(ar.InstallFailed, match="no Python"):
        await ar.mcp.install(rt, "dep", refresh=True)
    assert await output(rt, "dep", argv) == "2"


async def test_a_urls_password_is_not_stored(rt, tmp_path):
    wheel = make_wheel(tmp_path, "dep")
    handler = partial(SimpleHTTPRequestHandler, directory=tmp_path)
    with HTTPServer(("127.0.0.1", 0), handler) as server:
        serving = asyncio.create_task(asyncio.to_thread(server.serve_forever, 0.02))
        try:
            source = f"dep @ http://me:s3cret@127.0.0.1:{server.server_port}/{wheel.name}"
            assert await output(rt, source, ["python", "-c", SHOW_VERSION]) == "1"
        finally:
            server.shutdown()
            await serving
    stored = [path.read_text() for path in cache.root().glob("*/*/entry.json")]
    assert stored and "s3cret" not in str(stored)


async def test_a_dependency_with_no_wheel_for_the_platform_is_named(rt, index, tmp_path):
    make_wheel(index, "dep", tag="py3-none-win_amd64")
    uv("build", "--sdist", "--out-dir", index, cwd=make_project(tmp_path / "sourceonly"))
    for name in ("dep", "sourceonly"):
        with pytest.raises(ar.InstallFailed, match=f"(?s)not built from source.*{name}"):
            await ar.mcp.install(rt, make_project(tmp_path / "tool", dependencies=[name]))


async def test_a_python_that_is_too_old_names_the_remedy(rt, index, tmp_path):
    make_wheel(index, "dep", metadata="Requires-Python: >=3.99\n")
    for source in (make_project(tmp_path / "tool", python=">=3.99"), "dep"):
        with pytest.raises(ar.InstallFailed, match=r"(?s)no Python for.*3\.99.*suitable python3"):
            await ar.mcp.install(rt, source)


async def test_a_harness_with_no_network_is_told_so(rt, monkeypatch, tmp_path):
    (tmp_path / "uv.toml").write_text("offline = true")
    monkeypatch.setenv("UV_CONFIG_FILE", str(tmp_path / "uv.toml"))
    with pytest.raises(ar.InstallFailed, match="harness needs its package index"):
        await ar.mcp.install(rt, "dep")


async def test_packaging_leaves_out_git_virtualenvs_and_ignored_files(tmp_path):
    kept = ["a.py", "data/keep.log", "data/.gitignore", ".gitignore", "linked/shared.py"]
    left_out = [".git/config", "env/pyvenv.cfg", "env/x.py", "a.log", "build/x", "secret.key"]
    project = tmp_path / "repo" / "project"
    for name in (*kept[:-1], *left_out[1:], "../.git/config", "../../shared/shared.py"):
        (project / name).parent.mkdir(parents=True, exist_ok=True)
        (project / name).touch()
    (project / "../.gitignore").write_text("*.key")
    (project / ".gitignore").write_bytes(b"\xef\xbb\xbf*.log\r\n/build/ \r\n")
    (project / "data/.gitignore").write_text("!keep.log")
    (project / "linked").symlink_to(tmp_path / "shared")
    (project / "loop").symlink_to("..")
    assert sorted(await list_files(project)) == sorted(kept)
    (project / ".git").mkdir()
    (project / left_out[0]).touch()
    assert sorted(await list_files(project)) == sorted([*kept, "secret.key"])


async def test_packaging_keeps_tracked_files_and_drops_what_old_builds_left(tmp_path):
    for name in ("pkg/lib/a.py", "pkg/lib/b.py", "build/lib/pkg/old.py", "x.egg-info/f", "build/s"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    (tmp_path / ".gitignore").write_text("pkg/lib/")
    subprocess.run("git init -q && git add -f pkg/lib/a.py", shell=True, cwd=tmp_path, check=True)
    assert await list_files(tmp_path) == [".gitignore", "build/s", "pkg/lib/a.py"]


@pytest.mark.skipif(sys.platform != "linux", reason="macOS allows only UTF-8 in a file's name")
async def test_a_tracked_file_s_name_need_not_be_utf_8(tmp_path):
    (tmp_path / (name := os.fsdecode(b"\xff.log"))).touch()
    (tmp_path / ".gitignore").write_text("*.log")
    subprocess.run("git init -q && git add -f .", shell=True, cwd=tmp_path, check=True)
    assert await list_files(tmp_path) == [".gitignore", name]
