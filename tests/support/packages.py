"""Python packages for the install tests. uv sees only the wheels that `make wheels` fetched."""

import shutil
import textwrap
import zipfile
from pathlib import Path

ROOT = Path(__file__).parents[2]
WHEELS = ROOT / ".tools" / "wheels"

# uv builds this backend's projects by itself, which is quick and needs no download.
PYPROJECT = """
[project]
name = "{name}"
version = "1.0"
requires-python = "{python}"
dependencies = {dependencies!r}
[project.scripts]
{name} = "{name}:main"
[build-system]
requires = ["uv_build"]
build-backend = "uv_build"
{more}
"""


def offline_uv(folder, *more_links):
    """The variables that keep uv and our cache to this folder."""
    links = [str(path) for path in (WHEELS, *more_links) if path.exists()]
    (folder / "uv.toml").write_text(f"no-index = true\nfind-links = {links!r}\n")
    return {
        "UV_CONFIG_FILE": str(folder / "uv.toml"),
        "UV_CACHE_DIR": str(folder / "uv"),
        "ANYRUNTIME_CACHE_DIR": str(folder / "cache"),
    }


def make_project(folder, code="print('one')", dependencies=(), python=">=3.8", more=""):
    """Its name is the folder's, and its program of that name runs `code`."""
    name = folder.name
    package = folder / "src" / name
    package.mkdir(parents=True, exist_ok=True)
    body = textwrap.indent(textwrap.dedent(code), "    ")
    (package / "__init__.py").write_text(f"def main():\n{body}\n")
    fields = {"name": name, "python": python, "dependencies": list(dependencies), "more": more}
    (folder / "pyproject.toml").write_text(PYPROJECT.format(**fields))
    return folder


def make_wheel(folder, name, version="1", tag="py3-none-any", metadata=""):
    info = f"{name}-{version}.dist-info"
    files = {
        f"{name}.py": f"VERSION = {version!r}\n",
        f"{info}/METADATA": f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n{metadata}",
        f"{info}/WHEEL": f"Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: {tag}\n",
    }
    files[f"{info}/RECORD"] = "".join(f"{file},,\n" for file in (*files, f"{info}/RECORD"))
    with zipfile.ZipFile(path := folder / f"{name}-{version}-{tag}.whl", "w") as wheel:
        for file, text in files.items():
            wheel.writestr(file, text)
    return path


def make_server(folder):
    project = make_project(folder / "toolbox", dependencies=["mcp"], python=">=3.10")
    shutil.copy(Path(__file__).with_name("toolbox.py"), project / "src/toolbox/__init__.py")
    return project
