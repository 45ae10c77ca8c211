"""Reads through shared memory, beside the same reads inside SPDK."""

import json
import os
import subprocess
from functools import partial
from pathlib import Path
from typing import Any

from harness import call, export, malloc, random_bytes, s3_service

from .report import Report, Row
from .run import MIB, SERVER_CORE, Entry, Settings, bench_gusli, kantele, new_folder, number, on_server_core

DEVICE_MIB = 512
RAM = malloc("Ram0", DEVICE_MIB)
NULL = call("bdev_null_create", name="Null0", num_blocks=DEVICE_MIB * 256, block_size=4096)


def bdevperf(folder: Path, settings: Settings, bdev: Entry, size: int, depth: int) -> float:
    """Random reads a second."""
    (folder / "bdevperf.json").write_text(json.dumps({"subsystems": [{"subsystem": "bdev", "config": [bdev]}]}))
    program = os.environ["BDEVPERF"]
    flags = f"--json bdevperf.json -r {folder}/bdevperf.rpc -m [{SERVER_CORE}] -u -s 2048 --num-trace-entries 32"
    flags += f" -w randread -o {size} -q {depth} -t {settings.seconds}"
    # 20.07 would otherwise lend its readers the bdev's own memory, and copy nothing.
    flags += " --no-huge" if "build/examples" in program else " -x"
    command = [program, *flags.split()]
    output = subprocess.check_output(
        command, cwd=folder, stderr=subprocess.STDOUT, text=True, preexec_fn=on_server_core
    )
    return number(r"Total\s*:\s*([\d.]+)", output)


def rate(target: Any, settings: Settings, *flags: object, export: str = "11") -> float:
    return float(bench_gusli(target, settings, *flags, export=export)["operations_per_second"])


def fill(target: Any, settings: Settings) -> None:
    """Pages that have never been written would all be read from one page of zeros."""
    bench_gusli(target, settings, "--pattern", "write", "--size", "1m", "--depth", 8)


def against_bdevperf(settings: Settings, report: Report) -> None:
    with new_folder() as folder, kantele(folder, RAM, NULL, export("Ram0"), export("Null0", id="12")) as target:
        fill(target, settings)
        inside, ours = partial(bdevperf, folder, settings), partial(rate, target, settings)
        limit, extended, stock = settings.medians(
            lambda: inside(RAM, 4096, 120), lambda: ours("--depth", 120), lambda: ours("--depth", 120, "--stock")
        )
        report.add(Row("Gusli, 4 KiB reads, malloc", extended / 1e6, "M/s", "bdevperf", limit / 1e6, 0.9))
        report.add(Row("The same in stock Gusli", stock / 1e6, "M/s", "bdevperf", limit / 1e6))
        limit, extended, stock = settings.medians(
            lambda: inside(NULL, 4096, 256),
            lambda: ours("--depth", 256, export="12"),
            lambda: ours("--depth", 256, "--stock", export="12"),
        )
        report.add(Row("Gusli, 4 KiB reads, null", extended / 1e6, "M/s", "bdevperf", limit / 1e6, 0.5))
        report.add(Row("The same in stock Gusli", stock / 1e6, "M/s", "bdevperf", limit / 1e6))
        extended, stock = settings.medians(lambda: ours("--depth", 1), lambda: ours("--depth", 1, "--stock"))
        report.add(Row("Gusli, one read at a time, malloc", 1e6 / extended, "us", "stock Gusli", 1e6 / stock))
        limit, large, small_limit, scattered = settings.medians(
            lambda: inside(RAM, MIB, 8) * MIB / 1e9,
            lambda: ours("--size", "1m", "--depth", 8) * MIB / 1e9,
            lambda: inside(RAM, 4096, 2000) * 4096 / 1e9,
            lambda: ours("--ranges", 1000, "--depth", 2) * 1000 * 4096 / 1e9,
        )
        report.add(Row("Gusli, 1 MiB reads", large, "GB/s", "bdevperf", limit, 0.9))
        report.add(Row("Gusli, lists of 1,000 ranges of 4 KiB", scattered, "GB/s", "bdevperf, 1 MiB", limit, 0.9))
        report.add(Row("The same", scattered, "GB/s", "bdevperf, 2,000 reads of 4 KiB", small_limit))


def one_copy(settings: Settings, report: Report) -> None:
    store = [malloc("Ram1", 3 * DEVICE_MIB), *s3_service("Ram1"), call("s3_add_shm_listener", socket="s3.sock")]
    with new_folder() as folder, kantele(folder, RAM, export("Ram0"), *store) as target:
        fill(target, settings)
        (folder / "object").write_bytes(random_bytes(DEVICE_MIB * MIB))
        target.client("mb", "bench")
        target.client("cp", "object", "s3://bench/")
        target.rpc("bdev_object_create", name="Object0", bucket="bench", key="object")
        target.rpc("gusli_create_export", **export("Object0", id="12")["params"])
        reads = partial(rate, target, settings, "--depth", 120, "--span", DEVICE_MIB * MIB)
        bare, through = settings.medians(reads, lambda: reads(export="12"))
        report.add(Row("Gusli, 4 KiB reads, object bdev", through / 1e6, "M/s", "the bare bdev", bare / 1e6, 0.85))

        objects = ["bench", "s3", "bench", "--threads", 2, "--objects", 32, "--transport", "shm", "--no-fallback"]
        target.client(*objects, "--write")

        def get() -> float:
            result = json.loads(target.client(*objects, "--read", "--seconds", settings.seconds, "--json"))
            return float(result["read"]["bytes_per_second"]) / 1e9

        limit, shared = settings.medians(lambda: bdevperf(folder, settings, RAM, 8 * MIB, 2) * 8 * MIB / 1e9, get)
        report.add(Row("S3 GET, 8 MiB, shared memory", shared, "GB/s", "bdevperf", limit, 0.6))
