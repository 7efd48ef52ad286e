import pytest

import anyruntime as ar

from ..support.specs import DOCKER


@pytest.fixture
async def rt():
    async with ar.create(DOCKER) as rt:
        yield rt
