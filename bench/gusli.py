"""Reads through shared memory, beside the same reads inside SPDK."""

import json
import os
import subprocess
from functools import partial

from harness import call, export, malloc, random_bytes, s3_service

from .machine import KIB, MIB, SERVER_CORE, find_number, move_to_server_core, new_folder
from .report import Report, Row
from .server import Entry, Server, kantele
from .settings import Settings

BLOCK_BYTES = 4 * KIB
DEVICE_MIB = 512
RAM: Entry = malloc("Ram0", DEVICE_MIB)
NULL: Entry = call("bdev_null_create", name="Null0", num_blocks=DEVICE_MIB * MIB // BLOCK_BYTES, block_size=BLOCK_BYTES)
RAM_EXPORT = "11"
NULL_EXPORT = "12"
OBJECT_EXPORT = "13"
EXPORTED_RAM: list[Entry] = [RAM, export("Ram0", id=RAM_EXPORT)]
EXPORTED_NULL: list[Entry] = [NULL, export("Null0", id=NULL_EXPORT)]

# The reads that are in flight.
RAM_DEPTH = 120
NULL_DEPTH = 256
LARGE_DEPTH = 8
LIST_DEPTH = 2
LIST_RANGES = 1000

SHM_LISTENER: Entry = call("s3_add_shm_listener", socket="s3.sock")
SHM_THREADS = 2
# The flags of `bench s3` for objects of 8 MiB through shared memory.
SHM_FLAGS = ["--threads", SHM_THREADS, "--objects", 32, "--transport", "shm", "--no-fallback"]


def bdevperf(settings: Settings, bdev: Entry, size: int, depth: int) -> float:
    """The random reads a second that SPDK's own bdevperf makes on the server's core."""
    program = os.environ["BDEVPERF"]
    with new_folder() as folder:
        config = {"subsystems": [{"subsystem": "bdev", "config": [bdev]}]}
        (folder / "bdevperf.json").write_text(json.dumps(config))
        flags = f"--json bdevperf.json -r {folder}/bdevperf.rpc -m [{SERVER_CORE}] -u -s 2048 --num-trace-entries 32"
        flags += f" -w randread -o {size} -q {depth} -t {settings.seconds}"
        is_from_spdks_build = "build/examples" in program
        # The other one is 20.07's. Without -x it would lend its readers the bdev's own memory, and copy nothing.
        flags += " --no-huge" if is_from_spdks_build else " -x"
        output = subprocess.check_output(
            [program, *flags.split()], cwd=folder, stderr=subprocess.STDOUT, text=True, preexec_fn=move_to_server_core
        )
    return find_number(r"Total\s*:\s*([\d.]+)", output)


def fill_ram(server: Server, settings: Settings) -> None:
    """Writes to the RAM disk. Pages that have never been written would all be read from one page of zeros."""
    server.bench_gusli(RAM_EXPORT, settings.seconds, "--pattern", "write", "--size", "1m", "--depth", LARGE_DEPTH)


def small_reads(server: Server, settings: Settings, report: Report) -> None:
    cases = [("malloc", RAM, RAM_EXPORT, RAM_DEPTH, 0.9), ("null", NULL, NULL_EXPORT, NULL_DEPTH, 0.5)]
    for kind, bdev, export_id, depth, target in cases:
        ours = partial(server.bench_gusli, export_id, settings.seconds, "--depth", depth)
        inside_spdk = partial(bdevperf, settings, bdev, BLOCK_BYTES, depth)
        limit, extended, stock = settings.medians(inside_spdk, ours, partial(ours, "--stock"))
        report.add(Row(f"Gusli, 4 KiB reads, {kind}", extended / 1e6, "M/s", "bdevperf", limit / 1e6, target))
        report.add(Row("The same in stock Gusli", stock / 1e6, "M/s", "bdevperf", limit / 1e6))


def single_reads(server: Server, settings: Settings, report: Report) -> None:
    ours = partial(server.bench_gusli, RAM_EXPORT, settings.seconds, "--depth", 1)
    extended, stock = settings.medians(ours, partial(ours, "--stock"))
    report.add(Row("Gusli, one read at a time, malloc", 1e6 / extended, "us", "stock Gusli", 1e6 / stock))


def large_reads(server: Server, settings: Settings, report: Report) -> None:
    """Reads of 1 MiB, and lists of small ranges, in GB/s."""
    ours = partial(server.bench_gusli, RAM_EXPORT, settings.seconds)
    large_limit, large, small_limit, lists = settings.medians(
        lambda: bdevperf(settings, RAM, MIB, LARGE_DEPTH) * MIB / 1e9,
        lambda: ours("--size", "1m", "--depth", LARGE_DEPTH) * MIB / 1e9,
        lambda: bdevperf(settings, RAM, BLOCK_BYTES, LIST_DEPTH * LIST_RANGES) * BLOCK_BYTES / 1e9,
        lambda: ours("--ranges", LIST_RANGES, "--depth", LIST_DEPTH) * LIST_RANGES * BLOCK_BYTES / 1e9,
    )
    report.add(Row("Gusli, 1 MiB reads", large, "GB/s", "bdevperf", large_limit, target=0.9))
    report.add(Row("Gusli, lists of 1,000 ranges of 4 KiB", lists, "GB/s", "bdevperf, 1 MiB", large_limit, target=0.9))
    report.add(Row("The same", lists, "GB/s", "bdevperf, 2,000 reads of 4 KiB", small_limit))


def against_bdevperf(settings: Settings, report: Report) -> None:
    with kantele(*EXPORTED_RAM, *EXPORTED_NULL) as server:
        fill_ram(server, settings)
        small_reads(server, settings, report)
        single_reads(server, settings, report)
        large_reads(server, settings, report)


def object_bdev_reads(server: Server, settings: Settings, report: Report) -> None:
    (server.folder / "object").write_bytes(random_bytes(DEVICE_MIB * MIB))
    server.client("cp", "object", "s3://bench/")
    server.rpc("bdev_object_create", name="Object0", bucket="bench", key="object")
    server.rpc("gusli_create_export", **export("Object0", id=OBJECT_EXPORT)["params"])

    def reads(export_id: str) -> float:
        return server.bench_gusli(export_id, settings.seconds, "--depth", RAM_DEPTH, "--span", DEVICE_MIB * MIB) / 1e6

    bare, through_object = settings.medians(partial(reads, RAM_EXPORT), partial(reads, OBJECT_EXPORT))
    report.add(Row("Gusli, 4 KiB reads, object bdev", through_object, "M/s", "the bare bdev", bare, target=0.85))


def shm_downloads(server: Server, settings: Settings, report: Report) -> None:
    server.client("bench", "s3", "bench", "--write", *SHM_FLAGS)
    limit, ours = settings.medians(
        lambda: bdevperf(settings, RAM, 8 * MIB, SHM_THREADS) * 8 * MIB / 1e9,
        lambda: server.bench_s3("bench", "read", settings.seconds, *SHM_FLAGS) / 1e9,
    )
    report.add(Row("S3 GET, 8 MiB, shared memory", ours, "GB/s", "bdevperf", limit, target=0.6))


def one_copy(settings: Settings, report: Report) -> None:
    store = [malloc("Ram1", 3 * DEVICE_MIB), *s3_service("Ram1"), SHM_LISTENER]
    with kantele(*EXPORTED_RAM, *store) as server:
        fill_ram(server, settings)
        server.client("mb", "bench")
        object_bdev_reads(server, settings, report)
        shm_downloads(server, settings, report)
