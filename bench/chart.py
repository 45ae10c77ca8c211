"""The main rows as an SVG picture: a panel for each, with bars for Kantele, its peers and its limits."""

from html import escape

from .results import Role, Row, Series
from .tables import figure_text

# All measures are in pixels.
MARGIN = 24
COLUMNS = 2
PANEL_WIDTH = 456
PANEL_GAP = 22
HEADER_HEIGHT = 58
TITLE_HEIGHT = 24
NAME_WIDTH = 132
BAR_WIDTH_MAX = 216
BAR_HEIGHT = 14
BAR_SPACING = 20
# From the top of a bar to the baseline of its texts.
BASELINE = 11
TEXT_GAP = 7
LEGEND_SPACING = 96

INK = "#1f2933"
FAINT_INK = "#52606d"
COLOURS = {Role.KANTELE: "#0b7a75", Role.PEER: "#e9a23b", Role.LIMIT: "#b8c2cc"}


def text(x: float, y: float, words: str, attributes: str = "") -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}" {attributes}>{escape(words)}</text>'


def bar(x: float, y: float, width: float, role: Role) -> str:
    return f'<rect x="{x:.0f}" y="{y:.0f}" width="{width:.1f}" height="{BAR_HEIGHT}" rx="2" fill="{COLOURS[role]}"/>'


def header(width: int) -> list[str]:
    elements = []
    for index, role in enumerate(Role):
        x = MARGIN + index * LEGEND_SPACING
        elements.append(bar(x, MARGIN, BAR_HEIGHT, role))
        elements.append(text(x + BAR_HEIGHT + TEXT_GAP, MARGIN + BASELINE, role))
    hint = "Each server has one core. Longer is faster, and each panel has its own scale."
    elements.append(text(width - MARGIN, MARGIN + BASELINE, hint, 'text-anchor="end"'))
    return elements


def in_order(row: Row) -> list[Series]:
    """Kantele, then the peers and then the limits, each from the fastest down."""
    roles = list(Role)
    return [row.own, *sorted(row.references, key=lambda series: (roles.index(series.role), -series.median))]


def panel_height(row: Row) -> int:
    return TITLE_HEIGHT + BAR_SPACING * (1 + len(row.references))


def panel(row: Row, left: int, top: int) -> list[str]:
    emphasis = f'font-weight="600" fill="{INK}"'
    elements = [text(left, top + BASELINE, row.work, f'font-size="13" {emphasis}')]
    contestants = in_order(row)
    largest = max(series.median for series in contestants)
    bars_left = left + NAME_WIDTH
    for index, series in enumerate(contestants):
        y = top + TITLE_HEIGHT + index * BAR_SPACING
        width = BAR_WIDTH_MAX * series.median / largest
        style = emphasis if series is row.own else ""
        figure = f"{figure_text(series.median)} {row.unit}"
        elements.append(text(bars_left - TEXT_GAP, y + BASELINE, series.name, f'text-anchor="end" {style}'))
        elements.append(bar(bars_left, y, width, series.role))
        elements.append(text(bars_left + width + TEXT_GAP, y + BASELINE, figure, style))
    return elements


def chart(rows: list[Row]) -> str:
    width = 2 * MARGIN + COLUMNS * PANEL_WIDTH
    elements = header(width)
    top = HEADER_HEIGHT
    for first in range(0, len(rows), COLUMNS):
        side_by_side = rows[first : first + COLUMNS]
        elements.append(f'<path d="M{MARGIN} {top - PANEL_GAP // 2}H{width - MARGIN}" stroke="#e4e7eb"/>')
        for column, row in enumerate(side_by_side):
            elements += panel(row, MARGIN + column * PANEL_WIDTH, top)
        top += max(map(panel_height, side_by_side)) + PANEL_GAP

    size = f'width="{width}" height="{top}"'
    font = f'font-family="Helvetica, Arial, sans-serif" font-size="12" fill="{FAINT_INK}"'
    opening = f'<svg xmlns="http://www.w3.org/2000/svg" {size} viewBox="0 0 {width} {top}" {font}>'
    return "\n".join([opening, f'<rect {size} fill="white"/>', *elements, "</svg>"]) + "\n"
