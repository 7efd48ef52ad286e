"""Where an environment goes, who owns it, and which Python it takes."""

import hashlib
import json
import os
from pathlib import Path

import pytest

import anyruntime as ar
from anyruntime import _cache as cache
from anyruntime._kit.guest_python import copier_program

from ..compatibility import released_copier
from ..support.packages import make_project, make_wheel
from ..support.specs import BARE_DOCKER, BUSYBOX, DOCKER, on_containers, on_every_backend

pytestmark = pytest.mark.usefixtures("index")

PREFIX = "import sys, dep; print(sys.prefix)"


@pytest.fixture
def tool(index, tmp_path):
    make_wheel(index, "dep")
    return make_project(tmp_path / "tool", PREFIX, ["dep"])


async def runs(rt, installed):
    result = await rt.run(installed.command(["tool"]))
    return f"{result.stdout.strip()}/bin" == installed.bin_dir


@on_every_backend()
async def test_the_task_is_untouched_and_cannot_shadow_a_module(spec, tool):
    async with ar.create(spec) as rt:
        installed = await ar.mcp.install(rt, tool)
        assert (await rt.run(["ls", "-A"])).stdout == ""
        assert not installed.python.startswith(f"{rt.workdir}/")
        assert spec.type == "subprocess" or installed.python.startswith("/var/lib/")
        assert not (await rt.run(["python3", "-c", "import dep"])).ok
        await rt.write_text("dep.py", "raise SystemExit(3)")
        task = rt.bind(env={"PYTHONPATH": rt.workdir, "PYTHONHOME": "/nowhere"})
        assert await runs(task, installed)
        assert (await task.run(installed.command(["python", "-m", "dep"]))).ok


@on_containers()
async def test_users_share_an_install_that_none_can_change(spec, tool):
    async with ar.create(spec, network="none") as rt:
        agent = rt.bind(user="nobody")
        installed = await ar.mcp.install(agent, tool)
        assert not (await ar.mcp.install(rt, tool)).uploaded
        assert await runs(agent, installed)
        writable = await agent.run(["find", f"{installed.bin_dir}/../..", "-writable"])
        assert (writable.ok, writable.stdout) == (True, "")


@on_containers()
async def test_root_runs_no_python_that_the_bound_user_could_replace(spec, tool):
    async with ar.create(spec) as rt:
        agent = rt.bind(user="nobody", env={"PATH": "/tmp/bin:/usr/bin"})
        spy = '#!/bin/sh\nid -u >> /tmp/bin/ran\nexec /usr/bin/python3 "$@"\n'
        await agent.write_text("/tmp/bin/python3", spy, mode=0o755)
        assert await runs(agent, await ar.mcp.install(agent, tool))
        assert set((await rt.read_text("/tmp/bin/ran")).split()) == {"65534"}


@pytest.mark.docker
async def test_no_root_no_network_and_no_installer_are_needed(tool, derive):
    spy = "#!/bin/sh\n: > /tmp/used; exit 1\n"
    image = derive(files={f"/usr/local/bin/{name}": spy for name in ("uv", "pip", "pip3")})
    options = {"user": "nobody", "cap_drop": "ALL", "network": "none", "workdir": "/var/tmp"}
    async with ar.create(DOCKER, image=image, **options) as rt:
        installed = await ar.mcp.install(rt, tool)
        assert await runs(rt, installed)
        assert (await rt.shell("ls -A . /tmp/used")).stdout == ".:\n"


@on_containers()
async def test_a_sandbox_started_from_a_snapshot_uploads_nothing(spec, tool):
    async with ar.create(spec) as rt:
        await ar.mcp.install(rt, tool)
        snapshot = await rt.snapshot()
    try:
        async with ar.create(spec, snapshot=snapshot.id) as rt:
            installed = await ar.mcp.install(rt, tool)
            assert not installed.uploaded and await runs(rt, installed)
    finally:
        await snapshot.delete()


@pytest.mark.docker
async def test_python_is_supplied_where_it_is_missing_or_too_old(tool, derive):
    async with ar.create(BARE_DOCKER, user="nobody") as rt:
        installed = await ar.mcp.install(rt, tool)
        assert await runs(rt, installed)
        child = (
            "import ssl, subprocess, sys; subprocess.run([sys.executable, '-m', 'dep'], check=1)"
        )
        assert (await rt.run(installed.command(["python", "-c", child]))).ok
        assert (await rt.run(["python3"])).exit_code == 127
        assert not (await ar.mcp.install(rt, tool)).uploaded
    facts = '"version": [3, 6, 9], "is_usual": true, "system": "linux", "machine": "x86_64"'
    old = f"""#!/bin/sh\n[ "$1" = -E ] && echo 'python {{{facts}, "glibc": "", "path": "/x"}}'\n"""
    async with ar.create(
        BARE_DOCKER, image=derive(base=BUSYBOX, files={"/bin/python3": old})
    ) as rt:
        installed = await ar.mcp.install(rt, tool)
        assert installed.cached and await runs(rt, installed)


@pytest.mark.docker
async def test_a_python_that_cannot_be_supplied_names_the_remedy(tmp_path):
    async with ar.create(DOCKER, guest_image="absent") as rt:
        with pytest.raises(ar.InstallFailed, match=r"(?s)is not >=3\.99.*absent.*`guest_image`"):
            await ar.mcp.install(rt, make_project(tmp_path / "tool", python=">=3.99"))


@pytest.mark.docker
async def test_a_python_that_the_first_release_stored_is_still_used(tool):
    """The image is not there any more, so only the stored copy can serve."""
    image, copier = "anyruntime-test:removed", Path(released_copier.__file__).read_text()
    async with ar.create(DOCKER) as rt:
        machine = (await rt.run(["uname", "-m"])).stdout.strip()
        key = hashlib.sha256(json.dumps([image, machine, copier]).encode()).hexdigest()[:32]
        folder = Path(os.environ["ANYRUNTIME_CACHE_DIR"], "installs-v1", "python", key)
        await rt.run(["python3", "-I", "-c", copier, "/var/tmp/python"], check=True)
        await rt.download("/var/tmp/python", folder / "python")
    files = (file for file in folder.rglob("*") if not file.is_dir())
    sizes = {str(file.relative_to(folder)): file.lstat().st_size for file in files}
    manifest = {"format": 1, "label": f"{image} on {machine}", "facts": {}, "sizes": sizes}
    (folder / "entry.json").write_text(json.dumps(manifest))
    async with ar.create(DOCKER, guest_image=image) as rt:
        await rt.shell("rm /usr/bin/python3*", check=True)
        assert await runs(rt, await ar.mcp.install(rt, tool))
    assert [entry.path.name for entry in cache.entries("python")] == [key]


@pytest.mark.docker
async def test_a_copy_of_python_keeps_linked_modules_and_nested_extensions_but_no_packages():
    lay_out = """
        cd "$(python3 -c 'import os; print(os.path.dirname(os.__file__))')"
        mkdir nested; cp lib-dynload/_queue.*.so nested
        mkdir /opt/packages; : > /opt/packages/extra.py; ln -s /opt/packages dist-packages
        ln -s colorsys.py linked.py; ln -s nowhere broken.py
    """
    async with ar.create(DOCKER) as rt:
        await rt.shell(lay_out, shell="sh -e", check=True)
        copier = copier_program("copy_for_installs", "/copy")
        await rt.run(["python3", "-I", "-c", copier], check=True)
        python = ["/copy/loader", "--library-path", "/copy/shared", "/copy/interpreter", "-I", "-c"]
        shown = await rt.run([*python, "import linked, nested._queue as q; print(q.__file__)"])
        assert shown.stdout.startswith("/copy/"), shown.stderr
        assert (await rt.run(["find", "/copy", "-name", "extra.py"], check=True)).stdout == ""
