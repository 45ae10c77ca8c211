"""Contestants take turns on one core. All their servers run at once, and those that wait are frozen."""

import os
import signal
import statistics
import subprocess
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Generic

from .results import LatencyRow, Role, Series
from .settings import Outcome, Settings

# A load that usually takes more of its core than this may be what limits a figure.
LOAD_BOUND_SHARE = 0.9
RECOVERY_SECONDS = 5
# The timers that a frozen server has missed all fire as it thaws, which is not to count as latency.
SETTLING_SECONDS = 0.1


@dataclass
class Contestant(Generic[Outcome]):
    name: str
    measure: Callable[[], Outcome]
    # The server's process. It is None where the measure starts a program of its own.
    pid: int | None = None
    role: Role = Role.KANTELE
    # The share of its core that the load has taken in each turn, where the measure knows that.
    load_shares: list[float] = field(default_factory=list)

    def is_load_bound(self) -> bool:
        return bool(self.load_shares) and statistics.median(self.load_shares) > LOAD_BOUND_SHARE


def with_second_chance(peer_name: str, run: Callable[[], Outcome]) -> Outcome:
    """A peer may stumble over its start, or over having been frozen. Only a run without any error counts."""
    try:
        return run()
    except subprocess.CalledProcessError:
        print(f"{peer_name} has failed, and gets a second chance", flush=True)
    time.sleep(RECOVERY_SECONDS)
    return run()


def thawed_turn(contestant: Contestant[Outcome], pause_seconds: float) -> Outcome:
    if contestant.pid is None:
        return contestant.measure()
    os.kill(contestant.pid, signal.SIGCONT)
    try:
        time.sleep(pause_seconds)
        if contestant.role == Role.PEER:
            return with_second_chance(contestant.name, contestant.measure)
        return contestant.measure()
    finally:
        os.kill(contestant.pid, signal.SIGSTOP)


def take_turns(
    settings: Settings, contestants: Sequence[Contestant[Outcome]], pause_seconds: float = 0
) -> list[list[Outcome]]:
    """Each contestant's outcome in each round. Every server that is running must be a contestant's."""
    pids = {contestant.pid for contestant in contestants if contestant.pid is not None}
    try:
        for pid in pids:
            os.kill(pid, signal.SIGSTOP)
        return settings.rounds(*(partial(thawed_turn, contestant, pause_seconds) for contestant in contestants))
    finally:
        for pid in pids:
            os.kill(pid, signal.SIGCONT)


def rates(settings: Settings, *contestants: Contestant[float]) -> list[Series]:
    measured = zip(contestants, take_turns(settings, contestants), strict=True)
    return [Series(each.name, rounds, each.role, each.is_load_bound()) for each, rounds in measured]


def latencies(settings: Settings, work: str, *contestants: Contestant[list[float]]) -> list[LatencyRow]:
    measured = zip(contestants, take_turns(settings, contestants, SETTLING_SECONDS), strict=True)
    return [LatencyRow.of(work, contestant.name, rounds) for contestant, rounds in measured]
