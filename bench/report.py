"""The results, as a table and a chart."""

from dataclasses import dataclass
from html import escape
from math import log2
from pathlib import Path

# The chart's measures, in pixels.
CHART_WIDTH = 940
LABELS_END_X = 495
TARGET_X = 660
DOUBLING_WIDTH = 70
FIRST_BAR_Y = 30
BAR_SPACING = 20
BAR_HEIGHT = 14
# The chart's scale counts doublings from the target. Longer bars are cut off.
DOUBLINGS_MIN = -2.2
DOUBLINGS_MAX = 3.5
GRID_LABELS = {-2: "1/4", -1: "1/2", 0: "target", 1: "2x", 2: "4x", 3: "8x"}


def figure_text(value: float) -> str:
    """A figure with at least three significant digits."""
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def table_line(cells: list[str]) -> str:
    return f"| {' | '.join(cells)} |"


def table_text(headings: list[str], rows: list[list[str]]) -> str:
    """A table in Markdown."""
    rule = "|---" * len(headings) + "|"
    return "\n".join([table_line(headings), rule, *map(table_line, rows)]) + "\n"


@dataclass
class Row:
    """One figure of Kantele's, perhaps beside another in the same unit."""

    work: str
    value: float
    unit: str
    # What the figure is compared with, and that thing's figure.
    reference: str = ""
    reference_value: float = 0
    # The least ratio of the two that is aimed at, or with `is_cost` the most. 0 where there is no aim.
    target: float = 0
    is_cost: bool = False

    @classmethod
    def bounded(cls, work: str, value: float, unit: str, bound: float) -> "Row":
        """A cost that must not exceed a bound."""
        return cls(work, value, unit, "the bound", bound, target=1, is_cost=True)

    def ratio(self) -> float:
        return self.value / self.reference_value

    def margin(self) -> float:
        """By what factor the row is better than its target. It is 1 or more where the target is met."""
        if self.is_cost:
            return self.target / max(self.ratio(), 1e-9)
        return self.ratio() / self.target

    def target_text(self) -> str:
        if not self.target:
            return ""
        sign = "≤" if self.is_cost else "≥"
        verdict = "" if self.margin() >= 1 else ", **missed**"
        return f"{sign} {self.target:g}{verdict}"

    def cells(self) -> list[str]:
        beside = ""
        ratio = ""
        if self.reference:
            beside = f"{self.reference}: {figure_text(self.reference_value)} {self.unit}"
            ratio = f"{self.ratio():.3g}"
        return [self.work, f"{figure_text(self.value)} {self.unit}", beside, ratio, self.target_text()]


def grid_elements(height: int) -> list[str]:
    elements = []
    for doublings, label in GRID_LABELS.items():
        x = TARGET_X + doublings * DOUBLING_WIDTH
        colour = "black" if doublings == 0 else "#ddd"
        elements.append(f'<path d="M{x} 22V{height}" stroke="{colour}"/>')
        elements.append(f'<text x="{x}" y="16" text-anchor="middle">{label}</text>')
    return elements


def bar_elements(row: Row, y: int) -> list[str]:
    """A row's label, and its bar: green to the right where the target is met, and else red to the left."""
    doublings = max(DOUBLINGS_MIN, min(DOUBLINGS_MAX, log2(row.margin())))
    length = DOUBLING_WIDTH * doublings
    left = TARGET_X + min(length, 0)
    colour = "#2a7" if length >= 0 else "#d53"
    label = f"{escape(row.work)} ({escape(row.reference)})"
    return [
        f'<text x="{LABELS_END_X}" y="{y + 11}" text-anchor="end">{label}</text>',
        f'<rect x="{left:.0f}" y="{y}" width="{abs(length):.0f}" height="{BAR_HEIGHT}" fill="{colour}"/>',
    ]


class Report:
    def __init__(self) -> None:
        self.rows: list[Row] = []

    def add(self, row: Row) -> None:
        """Keeps a row, and shows it at once."""
        self.rows.append(row)
        print(table_line(row.cells()), flush=True)

    def table(self) -> str:
        return table_text(["Work", "Kantele", "Beside", "Ratio", "Target"], [row.cells() for row in self.rows])

    def chart(self) -> str:
        """An SVG picture with a bar for each row that has a target."""
        rows = [row for row in self.rows if row.target]
        height = BAR_SPACING * len(rows) + 40
        size = f'width="{CHART_WIDTH}" height="{height}"'
        elements = [f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="12">']
        elements.append(f'<rect {size} fill="white"/>')
        elements += grid_elements(height)
        for index, row in enumerate(rows):
            elements += bar_elements(row, FIRST_BAR_Y + BAR_SPACING * index)
        elements.append("</svg>")
        return "\n".join(elements) + "\n"

    def write(self, folder: Path) -> None:
        folder.mkdir(exist_ok=True)
        (folder / "results.md").write_text(self.table())
        (folder / "results.svg").write_text(self.chart())
