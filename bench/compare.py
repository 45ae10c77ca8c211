"""The main rows for two builds of the programs, side by side in one run.

Each round starts both targets anew, since where a process's pages happen to lie changes its speed. For each row the
two builds then take turns, and the target that waits is frozen. Each target is measured with its own kantele-client.
"""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from harness import PROGRAMS, malloc

from . import gusli
from .machine import MIB
from .s3_target import LARGE_STORE_MIB, S3Target, SmallPuts, service
from .server import Server, kantele
from .settings import Measure, Settings
from .tables import median_and_range, table_text
from .traffic import LARGE, SMALL

# The objects of shared memory take 512 MiB, and more while they are being replaced.
STORE_MIB = LARGE_STORE_MIB + 768
SHM_BUCKET = "shm"


@dataclass
class Build:
    """One build's target, set up for every row."""

    server: Server
    # By the name of the row, which ends in its unit. A higher figure is always better.
    measures: dict[str, Measure]


def gusli_measures(server: Server, settings: Settings) -> dict[str, Measure]:
    gusli.fill_ram(server, settings)

    def reads(export_id: str, depth: int, size: str = "4k") -> float:
        return server.bench_gusli(export_id, settings.seconds, "--depth", depth, "--size", size)

    return {
        "Gusli, 4 KiB reads, null (M/s)": lambda: reads(gusli.NULL_EXPORT, gusli.NULL_DEPTH) / 1e6,
        "Gusli, 4 KiB reads, malloc (M/s)": lambda: reads(gusli.RAM_EXPORT, gusli.RAM_DEPTH) / 1e6,
        "Gusli, one read at a time (M/s)": lambda: reads(gusli.RAM_EXPORT, 1) / 1e6,
        "Gusli, 1 MiB reads (GB/s)": lambda: reads(gusli.RAM_EXPORT, gusli.LARGE_DEPTH, "1m") * MIB / 1e9,
    }


def http_measures(server: Server, settings: Settings) -> dict[str, Measure]:
    target = S3Target(server)
    target.http.fill(SMALL)
    target.http.fill(LARGE)

    def small_puts() -> float:
        return SmallPuts(target, settings.seconds, turns=1).contestant.measure()

    # The small PUTs come last, since their objects stay.
    return {
        "S3 GET, 4 KiB, HTTP (/s)": target.http.gets(SMALL, settings.seconds).measure,
        "S3 GET, 8 MiB, HTTP (GB/s)": target.http.gets(LARGE, settings.seconds).measure,
        "S3 PUT, 8 MiB, HTTP (GB/s)": target.large_puts(settings.seconds).measure,
        "S3 PUT, 4 KiB, HTTP (/s)": small_puts,
    }


def shm_measures(server: Server, settings: Settings) -> dict[str, Measure]:
    server.client("mb", SHM_BUCKET)
    server.client("bench", "s3", SHM_BUCKET, "--write", *gusli.SHM_FLAGS)

    def gigabytes(phase: str) -> float:
        return server.bench_s3(SHM_BUCKET, phase, settings.seconds, *gusli.SHM_FLAGS) / 1e9

    return {
        "S3 GET, 8 MiB, shared memory (GB/s)": lambda: gigabytes("read"),
        "S3 PUT, 8 MiB, shared memory (GB/s)": lambda: gigabytes("write"),
    }


@contextmanager
def running(programs: Path, settings: Settings) -> Iterator[Build]:
    store = [*service(malloc("Ram1", STORE_MIB)), gusli.SHM_LISTENER]
    with kantele(*gusli.EXPORTED_RAM, *gusli.EXPORTED_NULL, *store, programs=programs, memory_mb=6144) as server:
        measures = gusli_measures(server, settings)
        measures |= shm_measures(server, settings)
        measures |= http_measures(server, settings)
        yield Build(server, measures)


def run_round(first_build: Path, second_build: Path, settings: Settings) -> dict[str, tuple[float, float]]:
    """Measures each row once for each build, and returns the two figures in the builds' order."""
    figures = {}
    with running(first_build, settings) as first, running(second_build, settings) as second:
        for row in first.measures:
            with second.server.target.frozen():
                first_figure = first.measures[row]()
            with first.server.target.frozen():
                second_figure = second.measures[row]()
            figures[row] = (first_figure, second_figure)
    return figures


def speed(settings: Settings, other_build: Path) -> str:
    """Returns the table. Its ratio is this build's figure over the other's, taken within each round."""
    own_figures: dict[str, list[float]] = defaultdict(list)
    other_figures: dict[str, list[float]] = defaultdict(list)
    for round_number in range(1, settings.repeats + 1):
        print(f"round {round_number} of {settings.repeats}", flush=True)
        # Neither build always goes first.
        if round_number % 2 == 1:
            for row, (own, other) in run_round(PROGRAMS, other_build, settings).items():
                own_figures[row].append(own)
                other_figures[row].append(other)
        else:
            for row, (other, own) in run_round(other_build, PROGRAMS, settings).items():
                own_figures[row].append(own)
                other_figures[row].append(other)

    rows = []
    for row in own_figures:
        ratios = [own / other for own, other in zip(own_figures[row], other_figures[row], strict=True)]
        rows.append([row, *map(median_and_range, (own_figures[row], other_figures[row], ratios))])
    return table_text(["Work", "This build", "The other", "Ratio (above 1 is faster)"], rows)
