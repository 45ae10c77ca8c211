"""The store at scale. Its example `scale` measures, and this reads the figures from that program's output."""

import itertools
import random
import re
import subprocess
import time

from harness import PROGRAMS, aio, call, s3_service

from . import bulk
from .machine import KIB, find_number, new_folder
from .report import Report
from .results import Row, Series, ours
from .server import kantele
from .settings import Settings

SCALE = PROGRAMS / "examples/scale"
SECONDS_PER_UNIT = {"ns": 1e-9, "µs": 1e-6, "ms": 1e-3, "s": 1}
COMMITTED_OBJECTS = 10**6
# At 10 million objects, so many PUTs span two checkpoints.
SUSTAINED_PUTS = 1_400_000
# The most keys that those PUTs go round.
SUSTAINED_KEYS = 350_000
DEVICE_MIB = 64 * 1024
# The rows about CPU time, each with the words by which the output names its work.
SLICES_OF_OBJECTS = {
    "checkpoint": "in a checkpoint",
    "checkpoint and PUTs": "in a checkpoint under load",
    "opening": "in opening the store",
}
COMMITTER_TIMES = {
    "the committer": "committer, new keys",
    "the committer, with clients on another thread": "committer, from another thread",
    "checkpoints and spills": "checkpoints and spills, new keys",
}
SLICES_OF_PARTS = {
    "completing 10,000 parts": "in completing 10,000 parts",
    "deleting that object": "in deleting an object of 10,000 parts",
    "aborting 10,000 parts": "in aborting 10,000 parts",
    "deleting a bucket with 500,000 parts": "in deleting a bucket with 500,000 parts",
    "replaying that deletion": "in replaying that deletion",
}


def run_scale(*arguments: str) -> str:
    """Runs the example, such as for a number of objects or for "parts", and returns its output."""
    output = subprocess.check_output([SCALE, *arguments], text=True)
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
        report.add(Row(f"{store_name}: longest slice, {work}", "us", ours(seconds * 1e6)))


def add_costs(store_name: str, output: str, report: Report) -> None:
    memory = max(float(count) for count in re.findall(r"(\d+) bytes per object", output))
    report.add(Row(f"{store_name}: RAM for an object", "B", ours(memory)))

    for kind in ("clean", "after a crash"):
        seconds = seconds_after(f"restart {kind}: .*, ", output)
        report.add(Row(f"{store_name}: restart, {kind}", "s per million", ours(seconds)))

    for clients in (64, 1):
        written = find_number(rf"metadata, {clients} at a time: (\d+)", output)
        report.add(Row(f"{store_name}: metadata for a PUT, {clients} at a time", "B", ours(written)))
    waits = find_number(r"waits for a checkpoint: (\d+)", output)
    report.add(Row(f"{store_name}: waits for a checkpoint", "times", ours(waits)))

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
        report.add(Row(f"Store of 10 M: {work}", "us", ours(large_us), [Series("1 M", [small_us])]))
    add_longest_slices("Store", SLICES_OF_PARTS, run_scale("parts"), report)

    in_tiny_store = Series("100,000", [steady_puts(tiny)])
    report.add(Row("Store of 10 M: PUTs, the store alone", "/s", ours(steady_puts(large)), [in_tiny_store]))
    in_tiny_store = Series("100,000", [sustained_s3_puts(10**5)])
    report.add(Row("Store of 10 M: S3 PUT, 4 KiB, sustained", "/s", ours(sustained_s3_puts(10**7)), [in_tiny_store]))


def run_committer(settings: Settings, report: Report) -> None:
    """One thread commits for all reactors, so its time for each PUT bounds a whole target."""
    (outputs,) = settings.rounds(lambda: run_scale("commits", str(COMMITTED_OBJECTS)))
    for work, label in COMMITTER_TIMES.items():
        times_us = [find_number(rf"{label}: ([\d.]+) us", output) for output in outputs]
        report.add(Row(f"CPU time for a small PUT, up to 1 M objects: {work}", "us", ours(*times_us)))


def run_huge(_: Settings, report: Report) -> None:
    add_costs("Store of 50 M", run_scale(str(5 * 10**7)), report)
