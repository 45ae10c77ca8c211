"""The results of each part, kept in a file of its own, so that parts which run apart still make one table and chart."""

import json
from collections.abc import Iterable
from dataclasses import asdict, dataclass, field
from pathlib import Path

from .chart import chart
from .results import LatencyRow, Row
from .tables import latencies_table, latency_cells, row_lines, rows_table, table_line


@dataclass
class Report:
    """One part's results. Each is shown as soon as it is added."""

    part: str
    rows: list[Row] = field(default_factory=list)
    latencies: list[LatencyRow] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    def add(self, row: Row) -> None:
        self.rows.append(row)
        for cells in row_lines(row):
            print(table_line(cells), flush=True)

    def add_latency(self, row: LatencyRow) -> None:
        self.latencies.append(row)
        print(table_line(latency_cells(row)), flush=True)

    def note(self, sentence: str) -> None:
        self.notes.append(sentence)
        print(sentence, flush=True)

    def text(self) -> str:
        paragraphs = [f"## {self.part}\n"]
        if self.rows:
            paragraphs.append(rows_table(self.rows))
        if self.latencies:
            paragraphs.append(latencies_table(self.latencies))
        paragraphs += [f"{note}\n" for note in self.notes]
        return "\n".join(paragraphs)

    def save(self, folder: Path) -> None:
        """Replaces what an earlier run of this part has left."""
        folder.mkdir(parents=True, exist_ok=True)
        (folder / f"{self.part}.json").write_text(json.dumps(asdict(self), indent=1))

    @classmethod
    def load(cls, path: Path) -> "Report":
        saved = json.loads(path.read_text())
        rows = [Row.from_json(fields) for fields in saved["rows"]]
        latencies = [LatencyRow(**fields) for fields in saved["latencies"]]
        return cls(saved["part"], rows, latencies, saved["notes"])


def write_table_and_chart(folder: Path, parts: Iterable[str]) -> None:
    """Writes results.md and results.svg, from those of the parts that have been saved in the folder."""
    paths = [folder / f"{part}.json" for part in parts]
    reports = [Report.load(path) for path in paths if path.exists()]
    (folder / "results.md").write_text("\n".join(report.text() for report in reports))
    charted = [row for report in reports for row in report.rows if row.is_charted]
    (folder / "results.svg").write_text(chart(charted))
