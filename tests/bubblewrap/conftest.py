import pytest

import anyruntime as ar
from anyruntime._linux.id_mapping import IdMapping
from anyruntime._store.store import Store

from ..support.specs import BUBBLEWRAP


@pytest.fixture
def store():
    return Store(IdMapping.current())


@pytest.fixture
async def rt():
    async with ar.create(BUBBLEWRAP, network="none") as rt:
        yield rt


@pytest.fixture
def needs():
    """Skips the test unless this machine gives the backend these capabilities."""

    def needs(*capabilities):
        if missing := {*capabilities} - ar.create(BUBBLEWRAP).capabilities:
            pytest.skip(f"this user has no {' or '.join(missing)}")

    return needs
