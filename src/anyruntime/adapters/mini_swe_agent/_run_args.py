"""The flags of `docker run` that mini-swe-agent's stock configs use, as options."""

from __future__ import annotations

import argparse
from collections.abc import Sequence
from typing import Any

import anyruntime as ar

from .._limits import parse_gigabytes


def options_of(run_args: Sequence[str]) -> dict[str, Any]:
    """Raise ConfigError for any other flag, so that no sandbox is less confined than was asked."""
    parser = argparse.ArgumentParser(
        add_help=False, allow_abbrev=False, exit_on_error=False, argument_default=argparse.SUPPRESS
    )
    parser.add_argument("--rm", action="store_true")
    parser.add_argument("--network", "--net", choices=("none", "bridge"))
    parser.add_argument("--cpus")
    parser.add_argument("--memory", "-m", dest="memory_gb", type=_size)
    parser.add_argument("--memory-swap", type=_size)
    parser.add_argument("--user", "-u")
    parser.add_argument("--platform")
    parser.add_argument("--cap-add", action="append")
    parser.add_argument("--cap-drop", action="append")
    try:
        known, unknown = parser.parse_known_args(run_args)
    except argparse.ArgumentError as error:
        raise _refusal(str(error)) from None
    if unknown:  # Only the flag is quoted, as its value may be a secret.
        flag = unknown[0].partition("=")[0]
        raise _refusal(f"{flag if flag.startswith('--') else flag[:2]!r} is not supported")
    options = vars(known)
    options.pop("rm", None)  # A sandbox is always removed.
    if options.pop("memory_swap", options.get("memory_gb")) != options.get("memory_gb"):
        raise _refusal("--memory-swap must equal --memory, as a sandbox gets no swap")
    if options.get("network") == "bridge":
        options["network"] = "open"
    return options


def _size(text: str) -> float:
    if (size := parse_gigabytes(text)) is None:
        raise argparse.ArgumentTypeError(f"{text!r} is not a size such as 512m")
    return size


def _refusal(problem: str) -> ar.ConfigError:
    return ar.ConfigError(
        f"In `run_args`, {problem}. Set an option of the backend under `environment` instead, "
        "such as `mounts`, `network` or `container_overlay`."
    )
