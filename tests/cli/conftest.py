import pytest

from ..support import cli
from ..support.reconnecting import lingering, plain  # noqa: F401


@pytest.fixture
def no_engine(monkeypatch, tmp_path):
    monkeypatch.setenv("DOCKER_HOST", f"unix://{tmp_path}/none.sock")


@pytest.fixture
def runtime():
    return cli.runtime


@pytest.fixture
def plugin(monkeypatch, tmp_path):
    """Installs a package whose entry point names a backend."""

    def install(name, source):
        info = tmp_path / f"{name}-1.dist-info"
        info.mkdir()
        (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {name}\nVersion: 1\n")
        (info / "entry_points.txt").write_text(f"[anyruntime.backends]\n{name} = {name}:Backend\n")
        (tmp_path / f"{name}.py").write_text(source)
        monkeypatch.setenv("PYTHONPATH", str(tmp_path))

    return install
