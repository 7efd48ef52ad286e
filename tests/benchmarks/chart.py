"""The comparison as an SVG: a panel of bars for each measure, each on its own linear scale."""

from html import escape

from .arena import DOCKER, OURS, PEERS
from .peers import RATE
from .tables import number

# With no background, these must read on both white and black.
INK, ACCENT, MUTED = "#737c87", "#2f81f7", "#9aa3ad"
COLUMNS, PANEL_WIDTH, PANEL_HEIGHT, TOP = 3, 300, 137, 30
LABEL_WIDTH, BAR_WIDTH, LINE = 114, 110, 19
NAMES = (*OURS, *PEERS)


def text(x, y, words, fill=INK, bold=False, size=12):
    weight = ' font-weight="bold"' * bold
    return (
        f'<text x="{x:.0f}" y="{y}" fill="{fill}" font-size="{size}"{weight}>{escape(words)}</text>'
    )


def panel(measure, left, top):
    yield text(left, top + 14, measure.name.replace("`", ""), bold=True, size=13)
    names = [name for name in NAMES if name in measure.values]
    longest = max(measure.values[name] for name in names)
    unit = "/s" if measure.unit == RATE else f" {measure.unit}"
    for line, name in enumerate(names):
        value, ours = measure.values[name], name in OURS
        x, y = left + LABEL_WIDTH, top + 24 + line * LINE
        width = max(1.5, BAR_WIDTH * value / longest)
        ink, fill = (ACCENT, ACCENT) if ours else (INK, MUTED)
        yield text(left, y + 11, name, ink, ours)
        yield f'<rect x="{x}" y="{y}" width="{width:.1f}" height="13" fill="{fill}"/>'
        yield text(x + width + 5, y + 11, number(value) + unit, ink, ours)


def chart(measures):
    shown = [measure for measure in measures if measure.values.keys() >= {DOCKER, *PEERS}]
    width, height = COLUMNS * PANEL_WIDTH, TOP + -(-len(shown) // COLUMNS) * PANEL_HEIGHT
    caption = "Medians of one run. The peers use Docker. Shorter is better, except for rates (/s)."
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}"'
        f' viewBox="0 0 {width} {height}" font-family="Helvetica, Arial, sans-serif" role="img">',
        f"<title>anyruntime beside {', '.join(PEERS)}</title>",
        text(4, 14, caption),
    ]
    for index, measure in enumerate(shown):
        row, column = divmod(index, COLUMNS)
        parts += panel(measure, 4 + column * PANEL_WIDTH, TOP + row * PANEL_HEIGHT)
    return "\n".join([*parts, "</svg>\n"])
