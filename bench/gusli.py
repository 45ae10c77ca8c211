"""Reads through shared memory, beside the same reads inside SPDK."""

import json
import os
import subprocess
from dataclasses import replace

from harness import call, export, malloc, random_bytes, s3_service

from .machine import KIB, MIB, SERVER_CORE, find_number, move_to_server_core, new_folder
from .report import Report
from .results import Role, Row, Series
from .server import Entry, Server, kantele
from .settings import Settings
from .turns import Contestant, rates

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

# What one request counts for in a row of millions a second.
MILLIONS = 1e-6

SHM_LISTENER: Entry = call("s3_add_shm_listener", socket="s3.sock")
SHM_THREADS = 2
# The flags of `bench s3` for objects of 8 MiB through shared memory.
SHM_FLAGS = ["--threads", SHM_THREADS, "--objects", 32, "--transport", "shm", "--no-fallback"]


def run_bdevperf(settings: Settings, bdev: Entry, size: int, depth: int) -> float:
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


def bdevperf(settings: Settings, bdev: Entry, size: int, depth: int, request_worth: float) -> Contestant[float]:
    return Contestant("bdevperf", lambda: run_bdevperf(settings, bdev, size, depth) * request_worth, role=Role.LIMIT)


def requests(
    server: Server, settings: Settings, export_id: str, request_worth: float, *flags: object
) -> Contestant[float]:
    """`bench gusli` with these flags. `request_worth` is what one request counts for in the row's unit."""

    def measure() -> float:
        return server.bench_gusli(export_id, settings.seconds, *flags) * request_worth

    return Contestant("Kantele", measure, server.pid)


def fill_ram(server: Server, settings: Settings) -> None:
    """Writes to the RAM disk. Pages that have never been written would all be read from one page of zeros."""
    server.bench_gusli(RAM_EXPORT, settings.seconds, "--pattern", "write", "--size", "1m", "--depth", LARGE_DEPTH)


def small_reads(server: Server, settings: Settings, report: Report) -> None:
    for kind, bdev, export_id, depth in [
        ("malloc", RAM, RAM_EXPORT, RAM_DEPTH),
        ("null", NULL, NULL_EXPORT, NULL_DEPTH),
    ]:
        extended, limit, stock = rates(
            settings,
            requests(server, settings, export_id, MILLIONS, "--depth", depth),
            bdevperf(settings, bdev, BLOCK_BYTES, depth, MILLIONS),
            requests(server, settings, export_id, MILLIONS, "--depth", depth, "--stock"),
        )
        report.add(Row(f"Gusli, 4 KiB reads, {kind}", "M/s", extended, [limit], is_charted=bdev is RAM))
        report.add(Row(f"Stock Gusli, 4 KiB reads, {kind}", "M/s", stock, [limit]))


def single_reads(server: Server, settings: Settings, report: Report) -> None:
    def in_microseconds(name: str, millions: Series) -> Series:
        return Series(name, [1 / rate for rate in millions.rounds])

    extended, stock = rates(
        settings,
        requests(server, settings, RAM_EXPORT, MILLIONS, "--depth", 1),
        requests(server, settings, RAM_EXPORT, MILLIONS, "--depth", 1, "--stock"),
    )
    own = in_microseconds("Kantele", extended)
    report.add(Row("Gusli, one read at a time, malloc", "us", own, [in_microseconds("stock Gusli", stock)]))


def large_reads(server: Server, settings: Settings, report: Report) -> None:
    """Reads of 1 MiB, and lists of small ranges, in GB/s."""
    list_worth = LIST_RANGES * BLOCK_BYTES / 1e9
    large, large_limit, lists, small_limit = rates(
        settings,
        requests(server, settings, RAM_EXPORT, MIB / 1e9, "--size", "1m", "--depth", LARGE_DEPTH),
        bdevperf(settings, RAM, MIB, LARGE_DEPTH, MIB / 1e9),
        requests(server, settings, RAM_EXPORT, list_worth, "--ranges", LIST_RANGES, "--depth", LIST_DEPTH),
        bdevperf(settings, RAM, BLOCK_BYTES, LIST_DEPTH * LIST_RANGES, BLOCK_BYTES / 1e9),
    )
    report.add(Row("Gusli, 1 MiB reads, malloc", "GB/s", large, [large_limit], is_charted=True))
    limits = [replace(small_limit, name="bdevperf, 2,000 reads of 4 KiB"), replace(large_limit, name="bdevperf, 1 MiB")]
    report.add(Row("Gusli, lists of 1,000 ranges of 4 KiB", "GB/s", lists, limits))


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

    flags = ["--depth", RAM_DEPTH, "--span", DEVICE_MIB * MIB]
    through_object, bare = rates(
        settings,
        requests(server, settings, OBJECT_EXPORT, MILLIONS, *flags),
        requests(server, settings, RAM_EXPORT, MILLIONS, *flags),
    )
    report.add(Row("Gusli, 4 KiB reads, object bdev", "M/s", through_object, [replace(bare, name="the bare bdev")]))


def shm_downloads(server: Server, settings: Settings, report: Report) -> None:
    def gigabytes() -> float:
        return server.bench_s3("bench", "read", settings.seconds, *SHM_FLAGS) / 1e9

    server.client("bench", "s3", "bench", "--write", *SHM_FLAGS)
    own, limit = rates(
        settings,
        Contestant("Kantele", gigabytes, server.pid),
        bdevperf(settings, RAM, 8 * MIB, SHM_THREADS, 8 * MIB / 1e9),
    )
    report.add(Row("S3 GET, 8 MiB, into shared memory", "GB/s", own, [limit], is_charted=True))


def one_copy(settings: Settings, report: Report) -> None:
    store = [malloc("Ram1", 3 * DEVICE_MIB), *s3_service("Ram1"), SHM_LISTENER]
    with kantele(*EXPORTED_RAM, *store) as server:
        fill_ram(server, settings)
        server.client("mb", "bench")
        object_bdev_reads(server, settings, report)
        shm_downloads(server, settings, report)
