import pytest

from ..support.frameworks import Framework


@pytest.fixture
def framework(tmp_path):
    """Gives a `Framework` by the name of its environment, and ends its processes afterwards."""
    made = []

    def named(name):
        made.append(Framework(name, tmp_path))
        return made[-1]

    yield named
    for each in made:
        each.close()
