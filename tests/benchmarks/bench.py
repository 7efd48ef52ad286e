"""`make bench`: anyruntime against its peers and baselines, interleaved within one run."""

import argparse
import asyncio
import sys
import textwrap
import time

import docker

import anyruntime as ar

from ..support.packages import ROOT
from . import adapters, baselines, first_start, installs, peers, prime
from .arena import open_arena, peer_versions
from .chart import chart
from .measuring import describe_machine
from .tables import baseline_table, peer_tables, with_section

RESULTS = ROOT / ".tools" / "bench"
PAGE, CHART = ROOT / "docs" / "performance.md", "speed.svg"
# Each benchmark, and its rounds. Slow ones have fewer.
SECTIONS = {
    "peers": {
        peers.command: 21,
        peers.session: 11,
        peers.small_files: 11,
        peers.start: 11,
        peers.bulk: 5,
        peers.episode: 5,
        peers.fork: 5,
        peers.throughput: 3,
        peers.memory: 1,
    },
    "baselines": {
        baselines.ports: 21,
        baselines.listings: 11,
        baselines.imports: 21,
        first_start.first_start: 11,
        installs.first_tool_result: 5,
        prime.prime_command: 7,
        prime.prime_polls: 1,
    },
    "adapters": {adapters.inspect: 1, adapters.verifiers: 3, adapters.harbor: 1},
}


def parse_options():
    names = [benchmark.__name__ for section in SECTIONS.values() for benchmark in section]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=[*SECTIONS, *names], action="append")
    parser.add_argument("--rounds", type=int, help="instead of each benchmark's own number")
    parser.add_argument("--write", action="store_true", help="put the results in docs/")
    options = parser.parse_args()
    options.only = set(options.only or SECTIONS)
    if options.rounds is not None and options.rounds < 1:
        parser.error("--rounds must be 1 or more")
    if options.write and not options.only <= SECTIONS.keys():
        parser.error(f"--write replaces whole tables, so --only must be {' or '.join(SECTIONS)}")
    return options


def chosen(section, options):
    return {
        benchmark: options.rounds or rounds
        for benchmark, rounds in SECTIONS[section].items()
        if options.only & {section, benchmark.__name__}
    }


async def run_all(benchmarks, subject):
    results = []
    for benchmark, rounds in benchmarks.items():
        began = time.monotonic()
        results += await benchmark(subject, rounds)
        seconds = time.monotonic() - began
        print(f"{benchmark.__name__}: {rounds} rounds in {seconds:.0f} s", file=sys.stderr)
    return results


def publish(section, setting, tables, options):
    if options.rounds:
        setting += f" It was run with `--rounds {options.rounds}`."
    text = f"{textwrap.fill(setting, 100)}\n\n{tables}"
    print(f"\n{text}\n", flush=True)
    (RESULTS / f"{section}.md").write_text(f"{text}\n")
    if options.write:
        PAGE.write_text(with_section(PAGE.read_text(), section, text))


async def main(options):
    try:
        await ar.list_sandboxes(baselines.CONFIG)
    except ar.BackendUnavailable as error:
        sys.exit(f"The benchmark needs Docker. {error}")
    engine = docker.from_env()
    machine = describe_machine(engine)
    RESULTS.mkdir(parents=True, exist_ok=True)
    if benchmarks := chosen("peers", options):
        setting = f"{machine} The peers are {peer_versions()}."
        async with open_arena(engine) as arena:
            measures = await run_all(benchmarks, arena)
        publish("peers", setting, peer_tables(measures), options)
        for folder in (RESULTS, PAGE.parent) if options.write else (RESULTS,):
            (folder / CHART).write_text(chart(measures))
    if benchmarks := chosen("baselines", options):
        publish("baselines", machine, baseline_table(await run_all(benchmarks, engine)), options)
    if benchmarks := chosen("adapters", options):
        setting = f"{machine} The versions are {adapters.versions()}."
        publish("adapters", setting, baseline_table(await run_all(benchmarks, engine)), options)
    print(f"The results are in {RESULTS.relative_to(ROOT)}.", file=sys.stderr)


if __name__ == "__main__":
    asyncio.run(main(parse_options()))
