"""A sandbox of another image that runs where the user's does, and has nothing of the task."""

from __future__ import annotations

import inspect
from contextlib import suppress
from typing import Any

from .._core.capabilities import Capability
from .._core.config import RuntimeConfig
from .._core.factory import backend_class
from .._core.runtime import Runtime

WRITABLE_FOLDER = "/var/tmp"

# A quota may demand these, so they stay: enough to copy a Python, and not much more.
_AMOUNTS = {"cpus": (0.25, 1), "memory_gb": (0.5, 1), "disk_gb": (1, 10)}


def helper_sandbox(rt: Runtime, image: str) -> Runtime:
    """Return an unstarted one, with no network if its backend can take that away."""
    runtime_class = _class_of(rt)
    options = _kept_options(rt.config)
    if Capability.NETWORK_POLICY in runtime_class.capabilities:
        options["network"] = "none"
    return runtime_class(type(rt.config)(**{**options, "image": image}))


def _class_of(rt: Runtime) -> type[Runtime]:
    """A subclass may know the way to its engine, but ours may be one part of a Compose project."""
    if not type(rt).__module__.startswith("anyruntime."):
        with suppress(TypeError):  # Its constructor takes something else.
            inspect.signature(type(rt).__init__).bind(rt, config=rt.config)
            return type(rt)
    return backend_class(rt.config.type)


def _kept_options(config: RuntimeConfig) -> dict[str, Any]:
    options = config._without_task()
    for name, (least, most) in _AMOUNTS.items():
        if options.get(name):
            options[name] = min(max(options[name], least), most)
    if "tmpfs" in type(config).model_fields and config._may_be_read_only():
        options.update(tmpfs={WRITABLE_FOLDER: ""}, workdir=WRITABLE_FOLDER)
        if getattr(config, "read_only", False):  # An admission rule may demand it.
            options["read_only"] = True
    return options
