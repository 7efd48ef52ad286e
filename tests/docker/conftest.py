import pytest

import anyruntime as ar

from ..support.registry import PrivateImages, Settings
from ..support.specs import DOCKER


@pytest.fixture
async def rt():
    async with ar.create(DOCKER) as rt:
        yield rt


@pytest.fixture
def local(proxy):
    """A config that leads through the proxy, which lets the socket be mounted."""
    proxy.is_local = True
    return ar.create(DOCKER, docker_host=proxy.host, network="none").config


@pytest.fixture
def settings(tmp_path_factory, monkeypatch):
    return Settings(tmp_path_factory.mktemp("docker") / "settings", monkeypatch)


@pytest.fixture
def private(main_engine, settings, tmp_path_factory):
    images = PrivateImages(main_engine, tmp_path_factory.mktemp("docker") / "pusher")
    yield images
    images.remove()
