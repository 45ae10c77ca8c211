"""How long and how often things are measured."""

import statistics
from collections.abc import Callable
from dataclasses import dataclass

# Makes one measurement, and returns its figure.
Measure = Callable[[], float]


@dataclass
class Settings:
    # The length of one measurement.
    seconds: int
    repeats: int
    # Whether other S3 servers are measured too.
    has_peers: bool
    # A factor on the numbers of parts and objects that the isolation rows set up.
    scale: float = 1

    def medians(self, *measures: Measure) -> list[float]:
        """The median of each measure. They take turns, so that a change in the machine's speed meets all of them."""
        figures: list[list[float]] = [[] for _ in measures]
        for _ in range(self.repeats):
            for measure, own_figures in zip(measures, figures, strict=True):
                own_figures.append(measure())
        return [statistics.median(own_figures) for own_figures in figures]

    def median(self, measure: Measure) -> float:
        return self.medians(measure)[0]
