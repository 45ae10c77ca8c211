"""How long and how often things are measured."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar

# Makes one measurement, and returns its figure.
Measure = Callable[[], float]
Outcome = TypeVar("Outcome")


@dataclass
class Settings:
    # The length of one measurement.
    seconds: int
    repeats: int
    # Whether other S3 servers are measured too.
    has_peers: bool
    # A factor on the numbers of parts and objects that the isolation rows set up.
    scale: float = 1

    def rounds(self, *measures: Callable[[], Outcome]) -> list[list[Outcome]]:
        """Each measure's outcome in each round. They take turns, so that a change in the machine's speed meets all."""
        outcomes: list[list[Outcome]] = [[] for _ in measures]
        for _ in range(self.repeats):
            for measure, own_outcomes in zip(measures, outcomes, strict=True):
                own_outcomes.append(measure())
        return outcomes
