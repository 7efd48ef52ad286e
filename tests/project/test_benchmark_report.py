"""The benchmark's verdicts and pages, from made-up figures. Nothing is timed."""

import math
from xml.etree import ElementTree

from ..benchmarks.arena import BUBBLEWRAP, DOCKER
from ..benchmarks.bench import PAGE, SECTIONS
from ..benchmarks.chart import chart
from ..benchmarks.measuring import Row
from ..benchmarks.peers import EVERYONE, RATE, Measure
from ..benchmarks.tables import baseline_table, peer_tables, with_section

VALUES = dict(zip(EVERYONE, (2, 1, 50, 80, 5, 0.5), strict=True))


def test_verdicts_follow_the_direction_of_the_measure():
    time = Measure("Time", VALUES).faster(2).faster(30, "docker SDK").within(2, "Host")
    rate = Measure("Rate", VALUES, RATE).faster(1)
    lines = peer_tables([time, rate]).splitlines()[-8:]
    assert [line.replace(f" {DOCKER} |", "") for line in lines[::2]] == [
        "| Time | SWE-ReX, the fastest peer | 2.50 times as fast | 2 or more | met |",
        "| Time | docker SDK | 25.0 times as fast | 30 or more | **missed** |",
        "| Time | Host | 4.00 times as long | 2 or less | **missed** |",
        "| Rate | verifiers, the fastest peer | 0.0250 times as fast | 1 or more | **missed** |",
    ]
    assert [line.replace(f" {BUBBLEWRAP} |", "") for line in lines[1::2]] == [
        "| Time | SWE-ReX, the fastest peer | 5.00 times as fast | 2 or more | met |",
        "| Time | docker SDK | 50.0 times as fast | 30 or more | met |",
        "| Time | Host | 2.00 times as long | 2 or less | met |",
        "| Rate | verifiers, the fastest peer | 0.0125 times as fast | 1 or more | **missed** |",
    ]


def test_one_backend_is_judged_against_the_other():
    fork = Measure("Fork", {DOCKER: 9, BUBBLEWRAP: 2}).faster(5, DOCKER, [BUBBLEWRAP])
    assert peer_tables([fork]).splitlines()[-1] == (
        "| Fork | Our bubblewrap | Our Docker | 4.50 times as fast | 5 or more | **missed** |"
    )


def test_a_backend_that_cannot_run_gets_no_verdict_and_no_bar():
    time = Measure("Time", {name: VALUES[name] for name in VALUES if name != BUBBLEWRAP})
    lines = peer_tables([time.within(2, "Host")]).splitlines()
    assert lines[2] == "| Time, ms | 2.00 | Cannot run here | 50.0 | 80.0 | 5.00 | 0.500 |"
    assert lines[-1] == "| Time | Our bubblewrap | Host | Cannot run here | 2 or less |  |"
    row = baseline_table([Row("Port", "Host", math.nan, 0.002, 4)]).splitlines()[-1]
    assert row == "| Port, ms | Host | Cannot run here | 2.00 |  |  |  |"
    assert len(ElementTree.fromstring(chart([time])).findall("{*}rect")) == 4


def test_bars_are_in_proportion():
    svg = ElementTree.fromstring(chart([Measure("A & B", VALUES)]))
    widths = [float(bar.get("width")) for bar in svg.findall("{*}rect")]
    assert [round(80 * width / max(widths)) for width in widths] == [2, 1, 50, 80, 5]


def test_the_page_takes_each_section_in_place_of_the_last():
    page = PAGE.read_text()
    for section in SECTIONS:
        page = with_section(with_section(page, section, "STALE"), section, f"NEW {section}")
    assert "STALE" not in page
    assert page.index("NEW peers") < page.index("### Method") < page.index("NEW baselines")
