"""How costs grow: from an idle target to many clients and many connections."""

import time
from functools import partial

from harness import malloc

from . import gusli, s3
from .machine import cpu_seconds, peak_memory_mib
from .report import Report, Row
from .server import Server, kantele
from .settings import Settings


def idle_load(server: Server, settings: Settings, report: Report) -> None:
    before = cpu_seconds(server.pid)
    time.sleep(settings.seconds)
    percent = (cpu_seconds(server.pid) - before) / settings.seconds * 100
    report.add(Row.bounded("An idle target", percent, "% of a core", bound=5))


def many_gusli_clients(server: Server, settings: Settings, report: Report) -> None:
    gusli.fill_ram(server, settings)

    def reads(clients: int) -> float:
        return server.bench_gusli(gusli.RAM_EXPORT, settings.seconds, "--threads", clients) / 1e6

    few, many = settings.medians(partial(reads, 4), partial(reads, 40))
    report.add(Row("Gusli, 4 KiB reads, 40 clients", many, "M/s", "4 clients", few))


def many_connections(server: Server, settings: Settings, report: Report) -> None:
    gets = partial(s3.Bucket(server.endpoint, settings).prepare(s3.SMALL_GET))
    few = settings.median(gets)
    memory_before = peak_memory_mib(server.pid)
    for connections in (320, 3200):
        many = settings.median(partial(gets, connections=connections))
        report.add(Row(f"S3 GET, 4 KiB, {connections:,} connections", many, "/s", "32", few))
    added_memory = peak_memory_mib(server.pid) - memory_before
    report.add(Row("Peak memory that 3,200 connections add", added_memory, "MiB"))


def run(settings: Settings, report: Report) -> None:
    with kantele(*s3.service(malloc("Ram1")), *gusli.EXPORTED_RAM) as server:
        idle_load(server, settings, report)
        many_gusli_clients(server, settings, report)
        many_connections(server, settings, report)
