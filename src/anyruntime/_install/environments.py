"""Getting an environment into a sandbox, once."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field

from packaging.specifiers import SpecifierSet

from .._core.arguments import StrPath, check_argv
from .._core.errors import CommandFailed, InstallFailed, printable
from .._core.runtime import Runtime
from .._core.tasks import in_turn
from . import cache
from .bundles import ARCHIVE, bundle, bundle_key
from .guest_python import copy_guest_python
from .pins import WrongPython, pins_for
from .progress import step
from .sources import InstallSpec
from .target import Python, Target, program


@dataclass(frozen=True, kw_only=True)
class Installed:
    """An environment in a sandbox. Its paths are the sandbox's."""

    python: str
    bin_dir: str
    cached: bool
    """False if this call had to build it on the harness."""
    uploaded: bool
    """False if the sandbox had it already."""
    _programs: frozenset[str] = field(repr=False, compare=False)

    def command(self, argv: Sequence[StrPath]) -> list[str]:
        """Return `argv`, with its program taken from this environment if it is there."""
        name, *arguments = check_argv(argv)
        if name in ("python", "python3"):  # With -I, no file in the workdir stands in for a module.
            return [self.python, "-I", *arguments]
        return [f"{self.bin_dir}/{name}" if name in self._programs else name, *arguments]


async def ensure(rt: Runtime, spec: InstallSpec, refresh: bool) -> Installed:
    """Return the environment, after building it and copying it in if that is needed."""
    same = cache.digest(spec.requirement, spec.script_metadata, [w.key for w in spec.wheels])
    async with in_turn((rt.id, same)):
        target = await Target.inspect(rt)
        python, pins = await _choose_python(target, spec, refresh)
        name = cache.digest(bundle_key(spec, pins, python), python.path)
        programs, was_built = target.programs.get(name, set()), False
        if is_missing := "python" not in programs:
            entry = await bundle(spec, pins, python)
            programs, was_built = await _copy_in(target, python, entry, name), entry.is_new
    bin_dir = f"{target.folder}/{name}/bin"
    return Installed(
        python=f"{bin_dir}/python",
        bin_dir=bin_dir,
        cached=not was_built,
        uploaded=is_missing,
        _programs=frozenset(programs),
    )


async def _choose_python(target: Target, spec: InstallSpec, refresh: bool) -> tuple[Python, str]:
    reasons: dict[str, None] = {}

    async def try_with(python: Python, ask_again: bool = False) -> tuple[Python, str] | None:
        if not python.is_usable:
            reasons[f"{python} is not a 64-bit CPython of 3.8 or newer, with its GIL"] = None
        elif python.release not in SpecifierSet(spec.requires_python):
            reasons[f"Python {python.release} is not {spec.requires_python}"] = None
        else:
            try:
                return python, await pins_for(spec, python, refresh, ask_again)
            except WrongPython as error:
                reasons[f"with Python {python.release}, uv said: {error}"] = None
        return None

    for python in target.pythons:
        if chosen := await try_with(python):
            return chosen
    advice = "Put a suitable python3 on the sandbox's PATH."
    if image := getattr(target.installer.config, "guest_image", None):
        advice = "Use an image with a suitable python3, or set `guest_image` to one."
        try:
            if chosen := await try_with(await copy_guest_python(target, image)):
                return chosen
        except (InstallFailed, CommandFailed) as error:
            reasons[f"none could be supplied from {image}: {str(error).rstrip('.')}"] = None
    for python in [] if refresh else target.pythons:  # The index may have more by now.
        if chosen := await try_with(python, ask_again=True):
            return chosen
    listed = "".join(f"\n  {reason}" for reason in reasons or ["the sandbox has none"])
    raise InstallFailed(f"There is no Python for {spec.label}:{listed}\n{advice}")


async def _copy_in(target: Target, python: Python, entry: cache.Entry, name: str) -> set[str]:
    step(f"copying {entry.label} into the sandbox")
    rt = target.installer
    async with target.draft() as draft:
        await rt.upload(entry.path / ARCHIVE, f"{draft}.zip")
        paths = [f"{draft}.zip", draft, f"{target.folder}/{name}", python.path]
        result = await rt.run([python.path, "-I", "-S", "-c", program("unpack"), *paths])
        if not result.ok:
            reason = result.stderr.strip().rpartition("\n")[2] or f"exit code {result.exit_code}"
            raise InstallFailed(
                f"{entry.label} could not be unpacked in {printable(target.folder)}: "
                f"{printable(reason, 500)}. Check the sandbox's free space and memory, and that "
                "its Python has the whole standard library."
            )
    return set(result.stdout.split("\n"))
