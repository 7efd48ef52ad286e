"""The results as Markdown."""

import math
import re

from .arena import OURS
from .peers import EVERYONE

UNAVAILABLE = "Cannot run here"


def number(value):
    """Three digits, or all that come before the point."""
    return f"{value:,.0f}" if value >= 99.95 else f"{value:#.3g}"


def verdict(met):
    return "met" if met else "**missed**"


def table(header, rows):
    lines = [f"| {' | '.join(cells)} |" for cells in (header, *rows)]
    return "\n".join([lines[0], "|---" * len(header) + "|", *lines[1:]])


def peer_tables(measures):
    def figure(measure, name):
        if name in measure.values:
            return number(measure.values[name])
        return UNAVAILABLE if name in OURS else ""

    def judged(target):
        bound = f"{target.bound:g} or {'less' if target.at_most else 'more'}"
        if math.isnan(target.value):
            return UNAVAILABLE, bound, ""
        return f"{number(target.value)} {target.unit}", bound, verdict(target.met)

    figures = [
        [f"{measure.name}, {measure.unit}", *(figure(measure, name) for name in EVERYONE)]
        for measure in measures
    ]
    targets = [
        [measure.name, target.backend, target.against, *judged(target)]
        for measure in measures
        for target in measure.targets
    ]
    header = ["Measure", "Backend", "Against", "Result", "Target", "Verdict"]
    return f"{table(['Measure', *EVERYONE], figures)}\n\n{table(header, targets)}"


def baseline_table(rows):
    def cells(row):
        values = row.ours * row.scale, row.baseline * row.scale, row.ours / row.baseline
        target = ["", ""]
        if row.target is not None:
            target = [f"{row.target:.2g} or less", verdict(not row.missed)]
        name = row.name if row.scale == 1 else f"{row.name}, ms"
        if math.isnan(row.ours) or math.isnan(row.baseline):
            both = (UNAVAILABLE if math.isnan(value) else number(value) for value in values[:2])
            return [name, row.baseline_name, *both, "", "", ""]
        return [name, row.baseline_name, *map(number, values), *target]

    header = ["Measure", "Baseline", "Ours", "Its", "Ratio", "Target", "Verdict"]
    return table(header, map(cells, rows))


def with_section(page, name, text):
    """Replaces what stands between a section's two marks."""
    begin, end = f"<!-- make bench: {name} -->", "<!-- end -->"
    marked = re.compile(f"{begin}.*?{end}", re.S)
    page, count = marked.subn(lambda _: f"{begin}\n{text}\n\n{end}", page)
    assert count == 1, f"The page needs one {begin}, followed by {end}."
    return page
