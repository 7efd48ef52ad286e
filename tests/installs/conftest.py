import pytest

import anyruntime as ar

from ..support import packages


@pytest.fixture
def index(tmp_path_factory, monkeypatch):
    """An empty cache, and a folder for wheels that stands in for the package index."""
    folder = tmp_path_factory.mktemp("installs")
    (folder / "index").mkdir()
    for name, value in packages.offline_uv(folder, folder / "index").items():
        monkeypatch.setenv(name, value)
    return folder / "index"


@pytest.fixture
def toolbox(warm_folder, tmp_path, monkeypatch):
    for name, value in packages.offline_uv(tmp_path).items():
        monkeypatch.setenv(name, value)
    monkeypatch.setenv("ANYRUNTIME_CACHE_DIR", str(warm_folder))
    return packages.make_server(tmp_path)


@pytest.fixture
async def rt(index):
    async with ar.create("subprocess") as rt:
        yield rt
