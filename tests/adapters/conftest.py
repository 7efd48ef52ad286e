import os

import pytest

from ..support.frameworks import ENVIRONMENTS, Framework


@pytest.fixture
def framework(tmp_path):
    """Gives a `Framework` by the name of its environment, and ends its processes afterwards."""
    made = []

    def named(name):
        if not (ENVIRONMENTS / name / "installed").exists() and os.environ.get("CI") != "true":
            pytest.skip(f"{name} is not installed: see what `make frameworks` says")
        made.append(Framework(name, tmp_path))
        return made[-1]

    yield named
    for each in made:
        each.close()
