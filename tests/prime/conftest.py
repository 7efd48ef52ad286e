import pytest

import anyruntime as ar
from anyruntime._kit import resources

from ..support.reconnecting import lingering, plain  # noqa: F401
from ..support.specs import PRIME


@pytest.fixture
async def rt(prime):
    async with ar.create(PRIME) as rt:
        yield rt


@pytest.fixture
def cloud(simulated_prime, monkeypatch):
    """Its sandboxes run nothing, so it needs no engine. A quiet stream is closed sooner."""
    monkeypatch.setattr("anyruntime._kit.hosted._QUIET", 0.2)
    yield simulated_prime
    resources._backlog.clear()
