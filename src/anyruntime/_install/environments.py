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
from .drafts import draft_in
from .pins import WrongPython, pins_for
from .site import Python, Site, program
from .sources import Needs
from .steps import step
from .supply import lender_of, supply_python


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
        """`argv`, with its program taken from this environment if it is there."""
        name, *arguments = check_argv(argv)
        if name in ("python", "python3"):  # With -I, no file in the workdir stands in for a module.
            return [self.python, "-I", *arguments]
        return [f"{self.bin_dir}/{name}" if name in self._programs else name, *arguments]


async def ensure(rt: Runtime, needs: Needs, refresh: bool) -> Installed:
    same = cache.digest(needs.requirement, needs.script_metadata, [w.key for w in needs.wheels])
    async with in_turn((rt.id, same)):
        site = await Site.survey(rt)
        python, pins = await _choose_python(site, needs, refresh)
        name = cache.digest(bundle_key(needs, pins, python), python.path)
        programs, was_built = site.programs.get(name, set()), False
        if is_missing := "python" not in programs:
            entry = await bundle(needs, pins, python)
            programs, was_built = await _copy_in(site, python, entry, name), entry.is_new
    bin_dir = f"{site.folder}/{name}/bin"
    return Installed(
        python=f"{bin_dir}/python",
        bin_dir=bin_dir,
        cached=not was_built,
        uploaded=is_missing,
        _programs=frozenset(programs),
    )


async def _choose_python(site: Site, needs: Needs, refresh: bool) -> tuple[Python, str]:
    reasons: dict[str, None] = {}

    async def try_with(python: Python, ask_again: bool = False) -> tuple[Python, str] | None:
        if not python.is_usable:
            reasons[f"{python} is not a 64-bit CPython of 3.8 or newer, with its GIL"] = None
        elif python.release not in SpecifierSet(needs.requires_python):
            reasons[f"Python {python.release} is not {needs.requires_python}"] = None
        else:
            try:
                return python, await pins_for(needs, python, refresh, ask_again)
            except WrongPython as error:
                reasons[f"with Python {python.release}, uv said: {error}"] = None
        return None

    for python in site.pythons:
        if chosen := await try_with(python):
            return chosen
    advice = "Put a suitable python3 on the sandbox's PATH."
    if image := lender_of(site.installer):
        advice = "Use an image with a suitable python3, or set `guest_image` to one."
        try:
            if chosen := await try_with(await supply_python(site, image)):
                return chosen
        except (InstallFailed, CommandFailed) as error:
            reasons[f"none could be supplied from {image}: {str(error).rstrip('.')}"] = None
    for python in [] if refresh else site.pythons:  # The index may have more by now.
        if chosen := await try_with(python, ask_again=True):
            return chosen
    listed = "".join(f"\n  {reason}" for reason in reasons or ["the sandbox has none"])
    raise InstallFailed(f"There is no Python for {needs.label}:{listed}\n{advice}")


async def _copy_in(site: Site, python: Python, entry: cache.Entry, name: str) -> set[str]:
    step(f"copying {entry.label} into the sandbox")
    rt = site.installer
    async with draft_in(site) as draft:
        await rt.upload(entry.path / ARCHIVE, f"{draft}.zip")
        paths = [f"{draft}.zip", draft, f"{site.folder}/{name}", python.path]
        result = await rt.run([python.path, "-I", "-S", "-c", program("unpack"), *paths])
        if not result.ok:
            said = result.stderr.strip().rpartition("\n")[2] or f"exit code {result.exit_code}"
            raise InstallFailed(
                f"{entry.label} could not be unpacked in {printable(site.folder)}: "
                f"{printable(said, 500)}. Check the sandbox's free space and memory, and that its "
                "Python has the whole standard library."
            )
    return set(result.stdout.split("\n"))
