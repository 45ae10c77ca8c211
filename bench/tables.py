"""Results as tables in Markdown."""

import statistics

from .results import LatencyRow, Row, Series

ROW_HEADINGS = ["Work", "Kantele", "Beside", "Ratio (least to most)"]
LATENCY_HEADINGS = ["Latency, in us", "Case", "Requests", "Median", "99th", "99.9th", "Longest", "Longest in a round"]


def figure_text(value: float) -> str:
    """A figure with at least three significant digits."""
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def median_and_range(figures: list[float]) -> str:
    """The figures as "MEDIAN (LEAST to MOST)", or the only figure."""
    median = figure_text(statistics.median(figures))
    if len(figures) == 1:
        return median
    return f"{median} ({figure_text(min(figures))} to {figure_text(max(figures))})"


def series_text(series: Series, unit: str) -> str:
    remark = ", bound by the load" if series.is_load_bound else ""
    return f"{figure_text(series.median)} {unit}{remark}"


def row_lines(row: Row) -> list[list[str]]:
    """The cells of a line for each reference. Only the first line names the work, so that it has one figure."""
    lines = []
    for reference in row.references:
        beside = f"{reference.name}: {series_text(reference, row.unit)}"
        lines.append(["", "", beside, median_and_range(row.ratios(reference))])
    if not lines:
        lines.append([""] * len(ROW_HEADINGS))
    lines[0][:2] = [row.work, series_text(row.own, row.unit)]
    return lines


def latency_cells(row: LatencyRow) -> list[str]:
    figures = [row.median, row.p99, row.p999, row.longest, row.usual_longest]
    return [row.work, row.case, f"{row.requests:,}", *map(figure_text, figures)]


def table_line(cells: list[str]) -> str:
    return f"| {' | '.join(cells)} |"


def table_text(headings: list[str], lines: list[list[str]]) -> str:
    rule = "|---" * len(headings) + "|"
    return "\n".join([table_line(headings), rule, *map(table_line, lines)]) + "\n"


def rows_table(rows: list[Row]) -> str:
    return table_text(ROW_HEADINGS, [line for row in rows for line in row_lines(row)])


def latencies_table(rows: list[LatencyRow]) -> str:
    lines = []
    last_work = ""
    for row in rows:
        cells = latency_cells(row)
        if row.work == last_work:
            cells[0] = ""
        last_work = row.work
        lines.append(cells)
    return table_text(LATENCY_HEADINGS, lines)
