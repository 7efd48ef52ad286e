"""The benchmark's verdicts and pages, from made-up figures. Nothing is timed."""

from xml.etree import ElementTree

from ..benchmarks.bench import PAGE, SECTIONS
from ..benchmarks.chart import chart
from ..benchmarks.peers import EVERYONE, RATE, Measure
from ..benchmarks.tables import peer_tables, with_section

VALUES = dict(zip(EVERYONE, (2, 50, 80, 5, 0.5), strict=True))


def test_verdicts_follow_the_direction_of_the_measure():
    time = Measure("Time", VALUES).faster(2).faster(30, "docker SDK").within(2, "Host")
    rate = Measure("Rate", VALUES, RATE).faster(1)
    assert peer_tables([time, rate]).splitlines()[-4:] == [
        "| Time | SWE-ReX, the fastest peer | 2.50 times as fast | 2 or more | met |",
        "| Time | docker SDK | 25.0 times as fast | 30 or more | **missed** |",
        "| Time | Host | 4.00 times as long | 2 or less | **missed** |",
        "| Rate | verifiers, the fastest peer | 0.0250 times as fast | 1 or more | **missed** |",
    ]


def test_bars_are_in_proportion():
    svg = ElementTree.fromstring(chart([Measure("A & B", VALUES)]))
    widths = [float(bar.get("width")) for bar in svg.findall("{*}rect")]
    assert [round(80 * width / max(widths)) for width in widths] == [2, 50, 80, 5]


def test_the_page_takes_each_section_in_place_of_the_last():
    page = PAGE.read_text()
    for section in SECTIONS:
        page = with_section(with_section(page, section, "STALE"), section, f"NEW {section}")
    assert "STALE" not in page
    assert page.index("NEW peers") < page.index("### Method") < page.index("NEW baselines")
