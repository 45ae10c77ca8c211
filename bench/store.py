"""The store at scale. Its example `scale` measures, and this reads the figures from that program's output."""

import itertools
import random
import re
import subprocess
import time

from harness import PROGRAMS, aio, call, s3_service

from . import bulk
from .machine import KIB, find_number, new_folder
from .report import Report, Row
from .server import kantele
from .settings import Settings

SCALE = PROGRAMS / "examples/scale"
SECONDS_PER_UNIT = {"ns": 1e-9, "µs": 1e-6, "ms": 1e-3, "s": 1}
SLICE_BOUND_US = 1000
# At 10 million objects, so many PUTs span two checkpoints.
SUSTAINED_PUTS = 1_400_000
# The most keys that those PUTs go round.
SUSTAINED_KEYS = 350_000
DEVICE_MIB = 64 * 1024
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
    output = subprocess.check_output([SCALE, case], text=True)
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
    report.add(Row.bounded(f"{store_name}: RAM for an object", memory, "B", bound=200))

    for kind in ("clean", "after a crash"):
        seconds = seconds_after(f"restart {kind}: .*, ", output)
        report.add(Row.bounded(f"{store_name}: restart, {kind}", seconds, "s per million", bound=0.4))

    for clients in (64, 1):
        written = find_number(rf"metadata, {clients} at a time: (\d+)", output)
        report.add(Row(f"{store_name}: metadata for a PUT, {clients} at a time", written, "B"))
    waits = find_number(r"waits for a checkpoint: (\d+)", output)
    report.add(Row(f"{store_name}: waits for a checkpoint", waits, "times"))

    add_longest_slices(store_name, SLICES_OF_OBJECTS, output, report)


def steady_puts(output: str) -> float:
    return find_number(r"steady PUTs: (\d+)", output)


def scale_uri(number: int) -> str:
    """Where the example has put the object of that number."""
    scrambled = number * 0x9E37_79B9_7F4A_7C15 % (1 << 64)
    return f"/bucket/datasets/training/{scrambled:016x}.array"


def sustained_s3_puts(objects: int) -> float:
    """Has a target serve a store that the example has filled, and returns the overwrites a second that it takes."""
    body = b"kantele!" * (4 * KIB // 8)
    with new_folder() as folder:
        bdev = aio(folder, "Disk", DEVICE_MIB)
        subprocess.check_call([SCALE, "--phase", "fill", bdev["params"]["filename"], str(objects)])
        numbers = random.sample(range(objects), min(objects, SUSTAINED_KEYS))
        heads = [bulk.put_head(scale_uri(number), len(body)) for number in numbers]
        requests = (head + body for head in itertools.cycle(heads))

        with kantele(call("s3_set_options", unmap_freed_space=False), bdev, *s3_service("Disk")) as server:
            began = time.monotonic()
            bulk.put_all(server, itertools.islice(requests, SUSTAINED_PUTS))
            rate = SUSTAINED_PUTS / (time.monotonic() - began)
            status = server.rpc("s3_get_store")
    if status["objects"] != objects or status["checkpoint_waits"]:
        raise ValueError(f"the PUTs have added objects, or waited for a checkpoint: {status}")
    return rate


def run(_: Settings, report: Report) -> None:
    tiny = run_scale(str(10**5))
    small = run_scale(str(10**6))
    large = run_scale(str(10**7))
    add_costs("Store of 1 M", small, report)
    add_costs("Store of 10 M", large, report)
    for work, label in [("lookup", "lookup: "), ("listing page", r"listing page of \d+: ")]:
        small_us = seconds_after(label, small) * 1e6
        large_us = seconds_after(label, large) * 1e6
        report.add(Row(f"Store of 10 M: {work}", large_us, "us", "1 M", small_us))
    add_longest_slices("Store", SLICES_OF_PARTS, run_scale("parts"), report)

    report.add(Row("Store of 10 M: PUTs, the store alone", steady_puts(large), "/s", "100,000", steady_puts(tiny)))
    tiny_rate, large_rate = sustained_s3_puts(10**5), sustained_s3_puts(10**7)
    report.add(Row("Store of 10 M: S3 PUT, 4 KiB, sustained", large_rate, "/s", "100,000", tiny_rate, target=0.8))


def run_huge(_: Settings, report: Report) -> None:
    add_costs("Store of 50 M", run_scale(str(5 * 10**7)), report)
