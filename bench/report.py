"""The results, as a table and a chart."""

from dataclasses import dataclass
from html import escape
from math import log2
from pathlib import Path


@dataclass
class Row:
    work: str
    value: float
    unit: str
    reference: str = ""
    reference_value: float = 0
    # The least ratio that is aimed at, or with `is_cost` the most.
    target: float = 0
    is_cost: bool = False

    def show(self, value: float) -> str:
        return f"{value:,.0f} {self.unit}" if value >= 100 else f"{value:.3g} {self.unit}"

    def ratio(self) -> float:
        return self.value / self.reference_value

    def margin(self) -> float:
        """1 or more where the target is met."""
        return self.target / max(self.ratio(), 1e-9) if self.is_cost else self.ratio() / self.target

    def line(self) -> str:
        beside = (
            [f"{self.reference}: {self.show(self.reference_value)}", f"{self.ratio():.3g}"]
            if self.reference
            else ["", ""]
        )
        aim = (
            f"{'≤' if self.is_cost else '≥'} {self.target:g}{'' if self.margin() >= 1 else ', **missed**'}"
            if self.target
            else ""
        )
        return f"| {' | '.join([self.work, self.show(self.value), *beside, aim])} |"


class Report:
    def __init__(self) -> None:
        self.rows: list[Row] = []

    def add(self, row: Row) -> None:
        self.rows.append(row)
        print(row.line(), flush=True)

    def table(self) -> str:
        head = ["| Work | Kantele | Beside | Ratio | Target |", "|---|---|---|---|---|"]
        return "\n".join(head + [row.line() for row in self.rows]) + "\n"

    def chart(self) -> str:
        """A bar for each target, from the line where it is just met, on a scale of doublings."""
        rows, middle, doubling = [row for row in self.rows if row.target], 660, 70
        height = 20 * len(rows) + 40
        parts = [f'<rect width="940" height="{height}" fill="white"/>']
        for steps, label in [(-2, "1/4"), (-1, "1/2"), (0, "target"), (1, "2x"), (2, "4x"), (3, "8x")]:
            x = middle + steps * doubling
            parts.append(f'<path d="M{x} 22V{height}" stroke="{"#ddd" if steps else "black"}"/>')
            parts.append(f'<text x="{x}" y="16" text-anchor="middle">{label}</text>')
        for index, row in enumerate(rows):
            y, length = 30 + 20 * index, doubling * max(-2.2, min(3.5, log2(row.margin())))
            colour = "#2a7" if length >= 0 else "#d53"
            parts.append(
                f'<text x="495" y="{y + 11}" text-anchor="end">{escape(row.work)} ({escape(row.reference)})</text>'
            )
            place = f'x="{middle + min(length, 0):.0f}" y="{y}" width="{abs(length):.0f}"'
            parts.append(f'<rect {place} height="14" fill="{colour}"/>')
        size = f'width="940" height="{height}" font-family="sans-serif" font-size="12"'
        return "\n".join([f'<svg xmlns="http://www.w3.org/2000/svg" {size}>', *parts, "</svg>\n"])

    def write(self, folder: Path) -> None:
        folder.mkdir(exist_ok=True)
        (folder / "results.md").write_text(self.table())
        (folder / "results.svg").write_text(self.chart())
