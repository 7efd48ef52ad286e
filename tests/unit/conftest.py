import random

import pytest


@pytest.fixture(params=range(10))
def rng(request):
    """Makes a test a seeded property test."""
    return random.Random(request.param)
