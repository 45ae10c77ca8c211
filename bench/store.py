"""The store at scale. Its example `scale` measures, and this reads the figures from that program's output."""

import re
import subprocess

from harness import PROGRAMS

from .report import Report, Row
from .settings import Settings

SECONDS_PER_UNIT = {"ns": 1e-9, "µs": 1e-6, "ms": 1e-3, "s": 1}
SLICE_BOUND_US = 1000
# The rows about the longest slice, each with the words by which the output names its work.
SLICES_OF_OBJECTS = {
    "checkpoint": "in a checkpoint",
    "checkpoint and PUTs": "in a checkpoint under load",
    "opening": "in opening the store",
}
SLICES_OF_PARTS = {
    "completing 10,000 parts": "in completing 10,000 parts",
    "deleting that object": "in deleting an object of 10,000 parts",
    "aborting 10,000 parts": "in aborting 10,000 parts",
    "deleting a bucket with 500,000 parts": "in deleting a bucket with 500,000 parts",
    "replaying that deletion": "in replaying that deletion",
}


def run_scale(case: str) -> str:
    """Runs the example for a number of objects, or for "parts", and returns its output."""
    output = subprocess.check_output([PROGRAMS / "examples/scale", case], text=True)
    print(output, flush=True)
    return output


def seconds_after(label: str, output: str) -> float:
    """The last duration in the output that follows the pattern `label`. Rust writes one as 1.5ms."""
    found = re.findall(label + r"([\d.]+)(ns|µs|ms|s)", output)
    if not found:
        raise ValueError(f"no duration follows {label!r} in: {output}")
    value, unit = found[-1]
    return float(value) * SECONDS_PER_UNIT[unit]


def add_longest_slices(store_name: str, works: dict[str, str], output: str, report: Report) -> None:
    for work, when in works.items():
        seconds = seconds_after(f"polls {when}: .*longest ", output)
        report.add(Row.bounded(f"{store_name}: longest slice, {work}", seconds * 1e6, "us", SLICE_BOUND_US))


def add_costs(store_name: str, output: str, report: Report) -> None:
    memory = max(float(count) for count in re.findall(r"(\d+) bytes per object", output))
    report.add(Row.bounded(f"{store_name}: RAM for an object", memory, "B", bound=300))

    for kind in ("clean", "after a crash"):
        seconds = seconds_after(f"restart {kind}: .*, ", output)
        report.add(Row.bounded(f"{store_name}: restart, {kind}", seconds, "s per million", bound=1))

    add_longest_slices(store_name, SLICES_OF_OBJECTS, output, report)


def run(_: Settings, report: Report) -> None:
    small = run_scale(str(10**6))
    large = run_scale(str(10**7))
    add_costs("Store of 1 M", small, report)
    add_costs("Store of 10 M", large, report)
    for work, label in [("lookup", "lookup: "), ("listing page", r"listing page of \d+: ")]:
        small_us = seconds_after(label, small) * 1e6
        large_us = seconds_after(label, large) * 1e6
        report.add(Row(f"Store of 10 M: {work}", large_us, "us", "1 M", small_us))
    add_longest_slices("Store", SLICES_OF_PARTS, run_scale("parts"), report)
