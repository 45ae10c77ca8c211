"""A target on a file on disk, as the default config has it, beside fio on the same file."""

from dataclasses import replace

from harness import aio, export

from . import gusli, peers, s3
from .fio import FioWork, Span
from .gusli_latency import GusliReader
from .machine import MIB, ON_DISK, new_folder
from .report import Report
from .results import Row
from .s3_target import LARGE_PUTS_MAX, S3Target, service
from .server import Server, kantele
from .settings import Settings
from .traffic import LARGE
from .turns import Contestant, latencies, rates

EXPORT_MIB = 2048
STORE_MIB = 4096
LARGE_OBJECT_MIB = LARGE.object_bytes // MIB
# Uploads in progress hold room ahead of their bytes.
SPARED_OBJECTS = 2 * LARGE.connections
FILL_SECONDS_MAX = 600


def gusli_rows(size_name: str, unit: str, fio: FioWork, server: Server, settings: Settings, report: Report) -> None:
    def own_requests(pattern: str) -> Contestant[float]:
        flags = ["--pattern", pattern, "--size", fio.request_bytes, "--depth", fio.depth]
        return gusli.requests(server, settings, gusli.RAM_EXPORT, fio.request_worth, *flags)

    is_small = fio.request_bytes == gusli.BLOCK_BYTES
    own, limit = rates(settings, own_requests("randread"), fio.reads())
    report.add(Row(f"Gusli on disk, {size_name} reads", unit, own, [limit], is_charted=is_small))
    own, *limits = rates(settings, own_requests("randwrite"), *fio.durable_writes())
    report.add(Row(f"Gusli on disk, {size_name} durable writes", unit, own, limits, is_charted=is_small))


def gusli_on_disk(settings: Settings, report: Report) -> None:
    with new_folder(ON_DISK) as folder:
        span = Span(folder / "Disk0.img", EXPORT_MIB)
        span.write_fully()
        small = FioWork(span, gusli.BLOCK_BYTES, gusli.RAM_DEPTH, settings.seconds, request_worth=1)
        large = FioWork(span, MIB, gusli.LARGE_DEPTH, settings.seconds, request_worth=MIB / 1e9)
        with kantele(aio(folder, "Disk0"), export("Disk0", id=gusli.RAM_EXPORT)) as server:
            gusli_rows("4 KiB", "/s", small, server, settings, report)
            gusli_rows("1 MiB", "GB/s", large, server, settings, report)


def write_through_store(target: S3Target) -> None:
    """Fills the store once, and empties it. A thin disk may have given no place to the zeros of a blank file."""
    objects = target.store_figure("free_bytes") // LARGE.object_bytes - SPARED_OBJECTS
    target.put_new_keys(LARGE, *target.http.traffic("put", LARGE, objects), "--seconds", FILL_SECONDS_MAX)


def large_objects(target: S3Target, spare: Span, settings: Settings, report: Report) -> None:
    """fio goes round as much data as the target does."""
    writes = FioWork(spare, LARGE.object_bytes, LARGE.connections, settings.seconds, LARGE.request_worth)
    reads = replace(writes, span=replace(spare, mib=LARGE.keys * LARGE_OBJECT_MIB))
    target.http.fill(LARGE)
    own, limit = rates(settings, target.http.gets(LARGE, settings.seconds), reads.reads())
    report.add(Row("S3 GET on disk, 8 MiB", LARGE.unit, own, [limit], is_charted=True))
    own, *limits = rates(settings, target.large_puts(settings.seconds), *writes.durable_writes())
    report.add(Row("S3 PUT on disk, 8 MiB, MD5, durable", LARGE.unit, own, limits, is_charted=True))


def reads_beside_uploads(target: S3Target, settings: Settings, report: Report) -> None:
    reader = GusliReader(target.server, settings.seconds / 2)
    cases = [reader.alone(), reader.beside_puts("uploads of 8 MiB to disk", target, LARGE, LARGE_PUTS_MAX)]
    for row in latencies(settings, "Gusli read from RAM, 5,000 a second", *cases):
        report.add_latency(row)


def s3_on_disk(settings: Settings, report: Report) -> None:
    with new_folder(ON_DISK) as folder:
        path = folder / "Disk0.img"
        Span(path, STORE_MIB).write_fully(is_blank=True)
        with kantele(*service(aio(folder, "Disk0")), *gusli.EXPORTED_RAM) as server:
            target = S3Target(server)
            write_through_store(target)
            # A store does not use what its file has grown by, so fio may write there.
            spare = Span(path, LARGE_PUTS_MAX * LARGE_OBJECT_MIB, start_mib=STORE_MIB)
            spare.write_fully()
            large_objects(target, spare, settings, report)
            reads_beside_uploads(target, settings, report)
            with peers.all_running(settings, ON_DISK) as others:
                s3.small_puts("S3 PUT on disk, 4 KiB, durable", target, others, settings, report)


def run(settings: Settings, report: Report) -> None:
    # These rows have many contestants, so a turn has half the usual length.
    gusli_on_disk(replace(settings, seconds=max(1, settings.seconds // 2)), report)
    s3_on_disk(settings, report)
