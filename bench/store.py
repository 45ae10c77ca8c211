"""The store at scale. Its example `scale` measures, and this reads the figures from that program's output."""

import re
import subprocess

from harness import PROGRAMS

from .report import Report, Row
from .settings import Settings

SECONDS_PER_UNIT = {"ns": 1e-9, "µs": 1e-6, "ms": 1e-3, "s": 1}


def run_scale(objects: int) -> str:
    output = subprocess.check_output([PROGRAMS / "examples/scale", str(objects)], text=True)
    print(output, flush=True)
    return output


def seconds_after(label: str, output: str) -> float:
    """The last duration in the output that follows the pattern `label`. Rust writes one as 1.5ms."""
    found = re.findall(label + r"([\d.]+)(ns|µs|ms|s)", output)
    if not found:
        raise ValueError(f"no duration follows {label!r} in: {output}")
    value, unit = found[-1]
    return float(value) * SECONDS_PER_UNIT[unit]


def add_costs(store_name: str, output: str, report: Report) -> None:
    memory = max(float(count) for count in re.findall(r"(\d+) bytes per object", output))
    report.add(Row.bounded(f"{store_name}: RAM for an object", memory, "B", bound=300))

    for kind in ("clean", "after a crash"):
        seconds = seconds_after(f"restart {kind}: .*, ", output)
        report.add(Row.bounded(f"{store_name}: restart, {kind}", seconds, "s per million", bound=1))

    for kind, when in [("checkpoint", "in a checkpoint"), ("checkpoint and PUTs", "in a checkpoint under load")]:
        seconds = seconds_after(f"polls {when}: .*longest ", output)
        report.add(Row.bounded(f"{store_name}: longest slice, {kind}", seconds * 1e6, "us", bound=1000))


def run(_: Settings, report: Report) -> None:
    small = run_scale(1_000_000)
    large = run_scale(10_000_000)
    add_costs("Store of 1 M", small, report)
    add_costs("Store of 10 M", large, report)
    for work, label in [("lookup", "lookup: "), ("listing page", r"listing page of \d+: ")]:
        small_us = seconds_after(label, small) * 1e6
        large_us = seconds_after(label, large) * 1e6
        report.add(Row(f"Store of 10 M: {work}", large_us, "us", "1 M", small_us))
