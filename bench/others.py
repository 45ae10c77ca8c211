"""How costs grow, the store at scale, and RDMA."""

import json
import os
import re
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

from harness import PROGRAMS, ROOT, export, malloc

from . import gusli, s3
from .report import Report, Row
from .run import LOAD_CORE, SERVER_CORE, Settings, kantele, new_folder, peak_memory_mib

UNITS = {"ns": 1e-9, "µs": 1e-6, "ms": 1e-3, "s": 1}


def cpu_seconds(pid: int) -> float:
    return sum(int(path.read_text().split()[0]) for path in Path(f"/proc/{pid}/task").glob("*/schedstat")) / 1e9


def growth(settings: Settings, report: Report) -> None:
    with new_folder() as folder, kantele(folder, *s3.service(malloc("Ram1")), gusli.RAM, export("Ram0")) as target:
        before = cpu_seconds(target.process.pid)
        time.sleep(settings.seconds)
        idle = (cpu_seconds(target.process.pid) - before) / settings.seconds * 100
        report.add(Row("An idle target", idle, "% of a core", "the bound", 5, 1, is_cost=True))

        gusli.fill(target, settings)
        few, many = settings.medians(*(partial(gusli.rate, target, settings, "--threads", count) for count in (4, 40)))
        report.add(Row("Gusli, 4 KiB reads, 40 clients", many / 1e6, "M/s", "4 clients", few / 1e6))
        bucket = s3.Bucket(f"http://{target.address}", settings)
        get = partial(bucket.measure("GET", False))
        (few,), memory = settings.medians(get), peak_memory_mib(target.process.pid)
        for connections in (320, 3200):
            (many,) = settings.medians(partial(get, connections=connections))
            report.add(Row(f"S3 GET, 4 KiB, {connections:,} connections", many, "/s", "32", few))
        report.add(Row("Peak memory that 3,200 connections add", peak_memory_mib(target.process.pid) - memory, "MiB"))


def durations(label: str, text: str) -> list[float]:
    return [float(value) * UNITS[unit] for value, unit in re.findall(label + r"([\d.]+)(ns|µs|ms|s)", text)]


def store(_: Settings, report: Report) -> None:
    small, large = (
        subprocess.check_output([PROGRAMS / "examples/scale", str(10**power)], text=True) for power in (6, 7)
    )
    print(small, large)
    for name, text in [("1 M", small), ("10 M", large)]:
        memory = max(map(float, re.findall(r"(\d+) bytes per object", text)))
        report.add(Row(f"Store of {name}: RAM for an object", memory, "B", "the bound", 300, 1, is_cost=True))
        for kind, seconds in zip(("clean", "after a crash"), durations(r"restart .*, ", text), strict=True):
            report.add(
                Row(f"Store of {name}: restart, {kind}", seconds, "s per million", "the bound", 1, 1, is_cost=True)
            )
        for kind, seconds in zip(("checkpoint", "checkpoint and PUTs"), durations("longest ", text), strict=True):
            work = f"Store of {name}: longest slice, {kind}"
            report.add(Row(work, seconds * 1e6, "us", "the bound", 1000, 1, is_cost=True))
    for work, label in [("lookup", "lookup: "), ("listing page", r"listing page of \d+: ")]:
        few, many = (durations(label, text)[-1] * 1e6 for text in (small, large))
        report.add(Row(f"Store of 10 M: {work}", many, "us", "1 M", few))


def rdma(settings: Settings, report: Report) -> None:
    environment = os.environ | {"VM_ENV": "KANTELE_PROGRAMS PYTHONPATH", "VM_MEM": "3072", "VM_TIMEOUT": "1200"}
    command = f"{sys.executable} -m bench.in_vm {settings.seconds} {settings.repeats}"
    both_cores = partial(os.sched_setaffinity, 0, {SERVER_CORE, LOAD_CORE})
    output = subprocess.check_output([ROOT / "scripts/run-in-vm", command], env=environment, preexec_fn=both_cores)
    measured = json.loads(output)
    for layout, results in measured["layouts"].items():
        for work, limit in [("GET", "ib_write_bw"), ("GET, unverified", "ib_write_bw"), ("PUT", "ib_read_bw")]:
            report.add(Row(f"RDMA, {layout}, 8 MiB {work}", results[work], "MB/s", limit, results[limit], 0.8))
        checked = "GET, checked by the client"
        report.add(Row(f"RDMA, {layout}, 8 MiB {checked}", results[checked], "MB/s", "unchecked", results["GET"]))
    slow, quick = measured["one download"]["slow"], measured["one download"]["quick"]
    report.add(Row("RDMA, one GET of 128 MiB, drive latency 50 ms", slow, "MB/s", "no latency", quick, 0.8))
