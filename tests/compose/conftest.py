import pytest
import yaml

import anyruntime as ar

from ..support.specs import DEBIAN, DOCKER


@pytest.fixture
def folder(tmp_path):
    (folder := tmp_path / "project").mkdir()
    return folder


@pytest.fixture
def write(folder):
    """Writes a Compose file. A service is Debian asleep, unless it says otherwise."""

    def write(text, name="compose.yaml"):
        table = yaml.safe_load(text)
        for key, service in table.get("services", {}).items():
            service = table["services"][key] = service or {}
            if "build" not in service:
                service.setdefault("image", DEBIAN)
            service.setdefault("command", "sleep 600")
        (folder / name).write_text(yaml.safe_dump(table))
        return folder / name

    return write


@pytest.fixture
def project(write):
    """An unstarted runtime. Those options that are Compose's go to it."""

    def project(text, **options):
        own = {key: options.pop(key) for key in ar.Compose.model_fields if key in options}
        return ar.create(DOCKER, image=None, compose=ar.Compose(write(text), **own), **options)

    return project
