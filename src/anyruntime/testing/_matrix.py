"""pytest parameters: one per backend, or one per check and backend."""

from __future__ import annotations

import asyncio
import os
from collections.abc import Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeAlias

from .._core.capabilities import Capability, parse_capabilities
from .._core.errors import BackendUnavailable
from .._core.factory import Spec, backend_class, create
from .._core.registry import backend_names
from .._core.runtime import Runtime
from .._pytest_plugin import declare_backend_mark
from ._check import undeclared
from ._checks import CHECKS

IMAGE_VARIABLE = "ANYRUNTIME_TEST_IMAGE"

Specs: TypeAlias = "Iterable[Spec] | Mapping[str, Spec]"


def matrix(needs: Iterable[str] = (), *, specs: Specs | None = None) -> list[Any]:
    """Parameters for `parametrize("spec", ...)`. Each is a config to pass to `create`.

    `specs` is a list, or a mapping from test ids. It defaults to every backend that is not billed,
    with the image in ANYRUNTIME_TEST_IMAGE. A backend is skipped if it does not declare `needs`,
    or if it is unavailable and CI is not "true". Podman, unless it is named, is skipped in CI too.
    """
    needed = parse_capabilities(needs)
    return [
        _param(
            [rt.config],
            name,
            rt,
            needed,
            undeclared(needed, rt.capabilities) or absent or _why_unavailable(rt, needed),
        )
        for name, rt, absent in _subjects(specs)
    ]


def cells(specs: Specs | None = None) -> list[Any]:
    """Parameters for `parametrize("check, spec", ...)`, to run as `await check.run(spec)`."""
    return [
        _param(
            [check, rt.config],
            f"{name}-{check.name}",
            rt,
            check.needs | {check.refuses} if check.refuses else check.needs,
            check._skip_reason_for(rt) or absent or _why_unavailable(rt, check.needs),
        )
        for name, rt, absent in _subjects(specs)
        for check in CHECKS
    ]


def _param(
    values: list[object], name: str, rt: Runtime, flags: Iterable[Capability], skip: str | None
) -> Any:
    import pytest

    axes = [declare_backend_mark(rt.config.type), *sorted(flag.value for flag in flags)]
    marks = [getattr(pytest.mark, axis) for axis in axes]
    if skip:
        marks.append(pytest.mark.skip(reason=f"{rt.config.type}: {skip}"))
    return pytest.param(*values, id=name, marks=marks)


def _subjects(specs: Specs | None) -> list[tuple[str, Runtime, str | None]]:
    if isinstance(specs, Mapping):
        named = [(name, create(spec)) for name, spec in specs.items()]
    else:
        runtimes = _every_backend() if specs is None else [create(spec) for spec in specs]
        named = [(rt.config.type, rt) for rt in runtimes]
    return [
        (name, rt, _why_unavailable(rt, even_in_ci=specs is None and rt._optional))
        for name, rt in named
    ]


def _every_backend() -> list[Runtime]:
    image = os.environ.get(IMAGE_VARIABLE)
    runtimes = []
    for name in backend_names():
        backend = backend_class(name)
        takes_image = image and Capability.TASK_IMAGES in backend.capabilities
        if not backend.billed:
            runtimes.append(create(name, image=image) if takes_image else create(name))
    return runtimes


def _why_unavailable(
    rt: Runtime, needs: frozenset[Capability] | None = None, even_in_ci: bool = False
) -> str | None:
    """Of the backend, or with `needs`, of the programs that those capabilities take."""

    async def check() -> None:
        if needs is None:
            await rt._check_available()
        for capability in needs or ():
            await rt._check_tools(capability)

    if os.environ.get("CI", "").lower() == "true" and not even_in_ci:
        return None
    try:
        with ThreadPoolExecutor(1) as thread:  # The caller may be inside an event loop.
            thread.submit(asyncio.run, check()).result()
    except BackendUnavailable as error:
        return str(error)
    return None
