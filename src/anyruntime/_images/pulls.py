"""What every pull has in common: its progress, its retries and the words for its failures."""

from __future__ import annotations

import time
from collections.abc import Callable

import tenacity

from .._core.errors import StartFailed, printable
from .._core.events import progress
from .._core.retries import retrying

ATTEMPTS = 4
_FIRST_PAUSE = 0.5
_PROGRESS_INTERVAL = 1.0


def retrying_pull(
    name: str, is_transient: Callable[[BaseException], bool]
) -> tenacity.AsyncRetrying:
    return retrying(
        is_transient,
        attempts=ATTEMPTS,
        pause=_FIRST_PAUSE,
        jitter=_FIRST_PAUSE / 2,
        before_sleep=lambda _: progress.info("Pulling %s again, after a network fault", name),
    )


def wrong_platform(name: str, actual: str | None, wanted: str | None) -> StartFailed:
    return StartFailed(
        f"The image {name} is for {actual}, not {wanted}. "
        "Change `platform` or DOCKER_DEFAULT_PLATFORM."
    )


def too_slow(name: str, seconds: float, command: str) -> StartFailed:
    return StartFailed(
        f"Pulling {name} took more than {seconds:g} s. "
        f"Raise `pull_timeout`, or run {command} first."
    )


class Tally:
    """This adds up the downloads of an image's layers, and logs the sum once a second."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._layers: dict[str, tuple[int, int]] = {}
        self._next_report = 0.0

    def add(self, layer: str, received: int, size: int) -> None:
        self._layers[layer] = (received, size)
        if time.monotonic() >= self._next_report:
            self._next_report = time.monotonic() + _PROGRESS_INTERVAL
            done, total = (sum(sizes) / 1e6 for sizes in zip(*self._layers.values(), strict=True))
            progress.info("Pulling %s: %.0f of %.0f MB", printable(self._name), done, total)
