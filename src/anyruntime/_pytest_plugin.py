"""Registers the marks of `anyruntime.testing.matrix` with pytest."""

from __future__ import annotations

from typing import TYPE_CHECKING

from ._core.capabilities import Capability
from ._core.registry import backend_names

if TYPE_CHECKING:
    import pytest

_configs: list[pytest.Config] = []


def pytest_configure(config: pytest.Config) -> None:
    _configs.append(config)
    for backend in backend_names():
        declare_backend_mark(backend)
    for capability in Capability:
        config.addinivalue_line("markers", f"{capability}: concerns that anyruntime capability")


def pytest_unconfigure(config: pytest.Config) -> None:
    _configs.remove(config)


def declare_backend_mark(backend: str) -> str:
    """A conftest may register a backend after pytest has been configured."""
    mark = backend.replace("-", "_")
    line = f"{mark}: runs on that anyruntime backend"
    for config in _configs:
        if line not in config.getini("markers"):
            config.addinivalue_line("markers", line)
    return mark
