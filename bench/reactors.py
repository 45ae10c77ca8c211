"""Small requests on more and more reactors, each with a load process on a core of its own."""

import json
import os
import subprocess
from contextlib import ExitStack
from functools import partial

from harness import malloc

from .load import LOAD_PROGRAM
from .machine import CORES
from .report import Report
from .results import Role, Row, Series, ours
from .s3 import SMALL_STORE_MIB
from .s3_target import S3Target, service
from .server import kantele
from .settings import Settings
from .traffic import SMALL

REACTOR_COUNTS = [1, 2, 4, 8]
WORKS = ["get", "put"]


def summed_rate(arguments: list[object], load_cores: list[int]) -> float:
    """Runs kantele-load on each of the cores at once."""
    command = [LOAD_PROGRAM, *map(str, arguments)]
    with ExitStack() as stack:
        loads = []
        for core in load_cores:
            move_to_core = partial(os.sched_setaffinity, 0, {core})
            loads.append(
                stack.enter_context(subprocess.Popen(command, stdout=subprocess.PIPE, preexec_fn=move_to_core))
            )
        outputs = [load.communicate()[0] for load in loads]
    if any(load.returncode for load in loads):
        raise OSError("a load has failed")
    return float(sum(json.loads(output)["requests_per_second"] for output in outputs))


def measure(reactors: int, settings: Settings) -> dict[str, float]:
    """The rate of each work. The target is a new one, since the PUTs of many reactors fill its store in one turn."""
    server_cores = tuple(CORES[:reactors])
    load_cores = CORES[-reactors:]
    with kantele(*service(malloc("Ram0", SMALL_STORE_MIB)), memory_mb=10240, cores=server_cores) as server:
        target = S3Target(server)
        target.http.fill(SMALL)
        length = ["--seconds", settings.seconds]
        gets = target.http.traffic("get", SMALL)
        puts = target.http.traffic("put", SMALL, target.small_puts_max(turns=reactors))
        return {"get": summed_rate([*gets, *length], load_cores), "put": summed_rate([*puts, *length], load_cores)}


def add_rows(counts: list[int], settings: Settings, report: Report) -> None:
    """The first count is 1."""
    measured = settings.rounds(*(partial(measure, count, settings) for count in counts))
    for work in WORKS:
        for count, rounds in zip(counts[1:], measured[1:], strict=True):
            own = ours(*(figures[work] for figures in rounds))
            linear = Series(f"{count} times 1 reactor", [count * figures[work] for figures in measured[0]], Role.LIMIT)
            report.add(Row(f"S3 {work.upper()}, 4 KiB, {count} reactors", SMALL.unit, own, [linear]))


def run(settings: Settings, report: Report) -> None:
    counts = [count for count in REACTOR_COUNTS if 2 * count <= len(CORES)]
    for count in REACTOR_COUNTS[len(counts) :]:
        report.note(f"Skipped: {count} reactors and their loads need {2 * count} cores, and there are {len(CORES)}.")
    if len(counts) > 1:
        add_rows(counts, settings, report)
