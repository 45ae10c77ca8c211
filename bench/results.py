"""What a part of the benchmarks finds."""

import math
import statistics
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any


class Role(StrEnum):
    # Kantele itself, perhaps set up in another way.
    KANTELE = "Kantele"
    # What a user might choose instead.
    PEER = "A peer"
    # A program that does only the part of the work that nobody can leave out.
    LIMIT = "The limit"


@dataclass
class Series:
    """One contestant's figure in each round."""

    name: str
    rounds: list[float]
    role: Role = Role.KANTELE
    # Whether the load used up its own core, so that the contestant might be faster than this.
    is_load_bound: bool = False

    @property
    def median(self) -> float:
        return statistics.median(self.rounds)


def ours(*rounds: float) -> Series:
    return Series("Kantele", list(rounds))


@dataclass
class Row:
    """Kantele's figure for one piece of work, beside others in the same unit and from the same rounds."""

    work: str
    unit: str
    own: Series
    references: list[Series] = field(default_factory=list)
    is_charted: bool = False

    def ratios(self, reference: Series) -> list[float]:
        """Kantele's figure over the reference's, within each round."""
        return [own / other for own, other in zip(self.own.rounds, reference.rounds, strict=True)]

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> "Row":
        def series(saved: dict[str, Any]) -> Series:
            return Series(saved["name"], saved["rounds"], Role(saved["role"]), saved["is_load_bound"])

        references = [series(saved) for saved in fields["references"]]
        return cls(fields["work"], fields["unit"], series(fields["own"]), references, fields["is_charted"])


@dataclass
class LatencyRow:
    """The latencies of all rounds together, in microseconds."""

    work: str
    case: str
    requests: int
    median: float
    p99: float
    p999: float
    longest: float
    # The median of each round's longest. One hiccup of the machine does not move it.
    usual_longest: float

    @classmethod
    def of(cls, work: str, case: str, rounds: list[list[float]]) -> "LatencyRow":
        ordered = sorted(latency for latencies in rounds for latency in latencies)

        def at_thousandth(thousandths: int) -> float:
            return ordered[math.ceil(len(ordered) * thousandths / 1000) - 1]

        return cls(
            work,
            case,
            requests=len(ordered),
            median=at_thousandth(500),
            p99=at_thousandth(990),
            p999=at_thousandth(999),
            longest=ordered[-1],
            usual_longest=statistics.median(map(max, rounds)),
        )
