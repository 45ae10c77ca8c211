"""How long the heaviest single requests hold up a Gusli reader on the same reactor."""

import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from harness import PROGRAMS, aio, call, export, malloc, s3_service

from . import bulk, gusli
from .gusli_latency import CLOSE, Exchange, GusliReader
from .load import samples
from .machine import KIB, MIB, ON_DISK, new_folder
from .report import Report
from .results import LatencyRow
from .server import Entry, Server, kantele
from .settings import Settings
from .tables import median_and_range, table_text

BUCKET_PARTS = 500_000
UPLOAD_PARTS = 10_000
STORE_OBJECTS = 2_000_000
# The least size of a part that is not an object's last.
PART_BYTES = 5 * MIB
# Each repeat of a case that destroys its parts must upload them anew, so there are no more repeats than this.
REPEATS_MAX = 3

READER_EXPORT: list[Entry] = [malloc("Ram0"), export("Ram0")]
STRIP_MIB = 512
STRIPS = 128


@dataclass
class Stall:
    """The latencies of one measurement's reads, in microseconds."""

    busy_us: list[float]
    # The machine's own noise: the reads of an equally long time afterwards, with nothing else to do.
    idle_us: list[float]


# The measurements of each row, by the row's name.
Stalls = dict[str, list[Stall]]


def forgetful_store() -> list[Entry]:
    """A store of 64 GiB that keeps only its first 512 MiB, which hold the superblock and the log.

    An object of 10,000 parts has 49 GiB, and these cases never read one. The device is a RAID 0 of one strip on each
    member. The first member is RAM, and the others are null bdevs.
    """
    nulls = [f"Null{index}" for index in range(1, STRIPS)]
    blocks = STRIP_MIB * MIB // gusli.BLOCK_BYTES
    entries = [malloc("Head", STRIP_MIB)]
    for name in nulls:
        entries.append(call("bdev_null_create", name=name, num_blocks=blocks, block_size=gusli.BLOCK_BYTES))
    members = ["Head", *nulls]
    strip_kib = STRIP_MIB * MIB // KIB
    entries.append(call("bdev_raid_create", name="Disk", raid_level="0", strip_size_kb=strip_kib, base_bdevs=members))
    return [*entries, *s3_service("Disk"), gusli.SHM_LISTENER]


@dataclass
class Cases:
    """The cases, for one build. Each yields the name of a row with a measurement of that row."""

    programs: Path
    settings: Settings

    def scaled(self, count: int) -> int:
        return max(1, round(count * self.settings.scale))

    def during(self, server: Server, exchange: Exchange) -> Stall:
        """A target may answer first and finish the work afterwards, so the reads go on after the answer."""
        reader = GusliReader(server, self.settings.seconds)
        busy = reader.run_beside(exchange, "--once")
        idle_us = replace(reader, seconds=busy["seconds"]).alone().measure()
        return Stall(samples(busy), idle_us)

    def during_s3(self, server: Server, method: str, uri: str, body: bytes = b"") -> Stall:
        return self.during(server, Exchange.http(server.target.address, bulk.signed(method, uri, body, CLOSE)))

    def delete_bucket(self, server: Server) -> Iterator[tuple[str, Stall]]:
        """The bucket has no objects, only open uploads with parts of one byte."""
        part_count = self.scaled(BUCKET_PARTS)
        bulk.send_one(server, bulk.signed("PUT", "/parts"))

        def requests() -> Iterator[bytes]:
            for first in range(0, part_count, UPLOAD_PARTS):
                upload = bulk.create_upload(server, f"/parts/{first}")
                for number in range(1, min(UPLOAD_PARTS, part_count - first) + 1):
                    yield bulk.signed("PUT", f"{upload}&partNumber={number}", b"x")

        bulk.put_all(server, requests())
        stall = self.during_s3(server, "DELETE", "/parts")
        yield f"DeleteBucket with {part_count:,} parts", stall

    def complete_and_delete(self, server: Server) -> Iterator[tuple[str, Stall]]:
        part_count = min(UPLOAD_PARTS, self.scaled(UPLOAD_PARTS))
        numbers = range(1, part_count + 1)
        bulk.send_one(server, bulk.signed("PUT", "/large"))
        upload = bulk.create_upload(server, "/large/object")
        with bulk.shm_token(server, PART_BYTES) as token:
            requests = (bulk.signed("PUT", f"{upload}&partNumber={number}", headers=token) for number in numbers)
            answers = bulk.put_all(server, requests)
        # The parts have the same bytes, and so the same ETag.
        (etag,) = set(re.findall(r'(?i)\netag: "(.*)"', answers.decode()))
        listed = "".join(f"<Part><PartNumber>{number}</PartNumber><ETag>{etag}</ETag></Part>" for number in numbers)
        manifest = f"<CompleteMultipartUpload>{listed}</CompleteMultipartUpload>".encode()

        yield f"Complete of {part_count:,} parts", self.during_s3(server, "POST", upload, manifest)
        yield "Deleting that object", self.during_s3(server, "DELETE", "/large/object")

    def with_parts(self) -> Iterator[tuple[str, Stall]]:
        """One measurement of each case that needs parts, on a new target."""
        with kantele(*READER_EXPORT, *forgetful_store(), programs=self.programs) as server:
            yield from self.delete_bucket(server)
            yield from self.complete_and_delete(server)

    def set_up_and_close(self) -> Iterator[tuple[str, Stall]]:
        """One measurement of each call that takes memory or gives a file back, on a new target."""
        with (
            new_folder(ON_DISK) as folder,
            kantele(*READER_EXPORT, aio(folder, "Disk"), programs=self.programs) as server,
        ):
            calls = {
                "The first s3_open_store": Exchange.rpc(
                    server, "s3_open_store", bdev_names=["Disk"], create_if_blank=True
                ),
                "s3_close_store on a file": Exchange.rpc(server, "s3_close_store"),
                "bdev_malloc_create of 256 MiB": Exchange.rpc(
                    server, "bdev_malloc_create", **malloc("New", 256)["params"]
                ),
                "bdev_malloc_delete of that": Exchange.rpc(server, "bdev_malloc_delete", name="New"),
            }
            for row, exchange in calls.items():
                yield row, self.during(server, exchange)

    def open_store(self) -> Iterator[tuple[str, Stall]]:
        """All measurements of opening a store, which is filled once. Its objects are empty, with keys of 40 bytes."""
        object_count = self.scaled(STORE_OBJECTS)
        with kantele(*READER_EXPORT, malloc("Disk", 2048), *s3_service("Disk"), programs=self.programs) as server:
            bulk.send_one(server, bulk.signed("PUT", "/many"))
            bulk.put_all(server, (bulk.signed("PUT", f"/many/{index:040}") for index in range(object_count)))
            for _ in range(self.settings.repeats):
                server.rpc("s3_close_store")
                stall = self.during(server, Exchange.rpc(server, "s3_open_store", bdev_names=["Disk"]))
                found = server.rpc("s3_get_store")["objects"]
                if found != object_count:
                    raise OSError(f"the store has opened with {found} of its {object_count} objects")
                yield f"Opening a store of {object_count:,} objects", stall


def measure(builds: list[Path], settings: Settings) -> list[Stalls]:
    """The measurements of each build. The builds take turns."""
    results: list[Stalls] = [defaultdict(list) for _ in builds]
    steps = [Cases.with_parts, Cases.set_up_and_close] * min(settings.repeats, REPEATS_MAX) + [Cases.open_store]
    for step in steps:
        for programs, stalls in zip(builds, results, strict=True):
            for row, stall in step(Cases(programs, settings)):
                longest = f"{max(stall.busy_us):.0f} us, and idle {max(stall.idle_us):.0f} us"
                print(f"{programs}: {row}: {longest}", flush=True)
                stalls[row].append(stall)
    return results


def run(settings: Settings, report: Report) -> None:
    (measured,) = measure([PROGRAMS], settings)
    for row, stalls in measured.items():
        work = f"Gusli read: {row}"
        report.add_latency(LatencyRow.of(work, "beside it", [stall.busy_us for stall in stalls]))
        report.add_latency(LatencyRow.of(work, "alone: the machine's noise", [stall.idle_us for stall in stalls]))


def compare(settings: Settings, other_build: Path) -> str:
    """Returns a table of both builds' longest reads."""
    own, other = measure([PROGRAMS, other_build], settings)
    rows = []
    for row in own:
        cells = [row]
        for stalls in (own[row], other[row]):
            cells.append(median_and_range([max(stall.busy_us) for stall in stalls]))
            cells.append(median_and_range([max(stall.idle_us) for stall in stalls]))
        rows.append(cells)
    return table_text(["Gusli's longest read (us)", "This build", "Idle", "The other", "Idle"], rows)
