"""An untrusted project that is small on disk and large once expanded is refused cheaply."""

import sys

import pytest

import anyruntime as ar
from anyruntime._compose.model import read_model
from anyruntime._compose.program import find_compose

from ..support.capped import run_capped

MAIN = "services: {main: {image: i}}\n"
KEYS = ", ".join(f"A{n}: b" for n in range(2500))
BASE = f"{{image: i, environment: {{{KEYS}}}}}"
VALUES = "more than 50,000 keys and values"


def services(count, body):
    return "services:\n" + "".join(f"  s{n}: {body.replace('N', str(n))}\n" for n in range(count))


def doubling(first, step):
    """Forty anchors, each of which uses the one before it twice."""
    later = (f"x-{n + 1}: &a{n + 1} {step.replace('*', f'*a{n}')}\n" for n in range(40))
    return f"x-0: &a0 {first}\n" + "".join(later)


def chain(length, text):
    """Files that each name the next, from compose.yaml on."""
    names = ["compose.yaml", *(f"{n}.yaml" for n in range(length))]
    return {name: text.replace("NEXT", f"{n}.yaml") for n, name in enumerate(names)}


TOO_LARGE = {
    "aliased services": (f"x-a: &a {BASE}\n" + services(2500, "*a"), VALUES),
    "nested aliases": (MAIN + doubling("[a]", "[*, *]"), VALUES),
    "nested merges": (MAIN + doubling("{a: b}", "{<<: [*, *]}"), VALUES),
    "aliased text": (MAIN + f"x-a: &a {'a' * 500_000}\nx-b: [{'*a,' * 5000}]", "4 MiB of text"),
    "an alias of itself": (MAIN + "x-a: &a [*a]", "100 levels deep"),
    "deep lists": (MAIN + "x-a: " + "[" * 500, "100 levels deep"),
    "a long list": (MAIN + f"x-a: [{'a,' * 500_000}]", VALUES),
    "many documents": ("---\n" * 250_000, VALUES),
    "many services": (services(1001, "{image: i}"), "more than 1,000 services"),
    "a large file": ("#" * 2_000_000, "at most 1 MiB"),
    "a long variable": (f"include: ['{'$LONG' * 100_000}']", "4 MiB of text"),
    "extends": (services(900, "{extends: base}") + f"  base: {BASE}", VALUES),
    "extends twice removed": (
        {
            "compose.yaml": services(900, "{extends: {file: b.yaml, service: near}}"),
            "b.yaml": f"services: {{near: {{extends: far}}, far: {BASE}}}",
        },
        VALUES,
    ),
    "aliases in an include": (
        {"compose.yaml": "include: [b.yaml]", "b.yaml": doubling("[a]", "[*, *]")},
        VALUES,
    ),
    "doubling includes": (chain(40, "include: [NEXT, NEXT]"), VALUES),
    "repeated comments": (
        {"compose.yaml": f"include: [{'b.yaml,' * 1000}]", "b.yaml": "#" * 1_000_000},
        "4 MiB of text",
    ),
    "a chain of includes": (chain(60, "include: [NEXT]"), "more than 50 files"),
    "a chain of extends": (
        chain(60, "services: {a: {extends: {file: NEXT, service: a}}}"),
        "more than 50 files",
    ),
}

READ = """
for folder in sys.argv[2:]:
    compose = ar.Compose(folder, variables={"LONG": "a" * 100_000})
    try:
        asyncio.run(read_model(sys.argv[1], compose, "test", None))
    except ar.ConfigError as error:
        print(repr(error))
"""
IMPORTS = "from anyruntime._compose.model import read_model"


def save(folder, files):
    folder.mkdir(exist_ok=True)
    for name, text in ({"compose.yaml": files} if isinstance(files, str) else files).items():
        (folder / name).write_text(text)


@pytest.mark.lengthy
def test_a_project_that_expands_too_far_is_refused_before_compose_runs(folder):
    for case, (files, _) in TOO_LARGE.items():
        save(folder / case, files)
    projects = [folder / case for case in TOO_LARGE]
    printed = run_capped(READ, folder / "no-compose", *projects, setup=IMPORTS)
    for (case, (_, message)), refusal in zip(TOO_LARGE.items(), printed.splitlines(), strict=True):
        assert message in refusal, case


@pytest.mark.compose
@pytest.mark.skipif(sys.platform != "linux", reason="the memory of Compose is watched on Linux")
@pytest.mark.parametrize(
    ("doublings", "message"), [(20, "more than 4 MiB of text"), (26, "more than 512 MiB of memory")]
)
async def test_what_only_compose_can_expand_is_bounded_too(folder, doublings, message):
    lines = ["A0=12345678", *(f"A{n + 1}=$A{n}$A{n}" for n in range(doublings))]
    save(folder, {"compose.yaml": MAIN + "x-a: $A20", ".env": "\n".join(lines)})
    # Compose inherits the cap, and Go reserves much more than it uses.
    compose = await find_compose()
    assert message in run_capped(READ, compose, folder, setup=IMPORTS, memory_mb=6000)


@pytest.mark.compose
async def test_ordinary_reuse_is_within_the_limits(folder):
    keys = ", ".join(f"A{n}: b" for n in range(30))
    service = "{<<: *a, hostname: hN, extends: {file: b.yaml, service: base}}"
    files = {
        "compose.yaml": f"x-a: &a {{environment: {{{keys}}}}}\n" + services(50, service),
        "b.yaml": f"services: {{base: {{image: i, labels: {{{keys}}}}}, other: {BASE}}}",
    }
    save(folder, files)
    model = await read_model(await find_compose(), ar.Compose(folder, "s0"), "test", None)
    assert [len(model.table["services"]["s49"][key]) for key in ("environment", "labels")] == [
        30
    ] * 2


@pytest.mark.compose
async def test_trust_lifts_the_limits_and_a_huge_number_stays_text(folder):
    save(folder, f"{MAIN}x-a: &a {'9' * 500_000}\nx-b: [{'*a,' * 10}]")
    model = await read_model(await find_compose(), ar.Compose(folder, trust=True), "test", None)
    assert model.table["x-b"] == ["9" * 500_000] * 10
