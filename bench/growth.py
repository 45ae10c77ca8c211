"""How costs grow: from an idle target to many clients and many connections."""

import time
from dataclasses import replace

from harness import malloc

from . import gusli
from .machine import cpu_seconds, peak_memory_mib
from .report import Report
from .results import Row, ours
from .s3_target import S3Target, service
from .server import Server, kantele
from .settings import Settings
from .traffic import CROWDED, SMALL
from .turns import rates


def idle_load(server: Server, settings: Settings, report: Report) -> None:
    before = cpu_seconds(server.pid)
    time.sleep(settings.seconds)
    percent = (cpu_seconds(server.pid) - before) / settings.seconds * 100
    report.add(Row("An idle target", "% of a core", ours(percent)))


def many_gusli_clients(server: Server, settings: Settings, report: Report) -> None:
    gusli.fill_ram(server, settings)
    many, few = rates(
        settings,
        gusli.requests(server, settings, gusli.RAM_EXPORT, gusli.MILLIONS, "--threads", 40),
        gusli.requests(server, settings, gusli.RAM_EXPORT, gusli.MILLIONS, "--threads", 4),
    )
    report.add(Row("Gusli, 4 KiB reads, 40 clients", "M/s", many, [replace(few, name="4 clients")]))


def many_connections(server: Server, settings: Settings, report: Report) -> None:
    """Their rate is in the part s3, beside nginx."""
    http = S3Target(server).http
    http.fill(SMALL)
    http.gets(SMALL, settings.seconds).measure()
    memory_before = peak_memory_mib(server.pid)
    http.gets(CROWDED, settings.seconds).measure()
    added_memory = peak_memory_mib(server.pid) - memory_before
    report.add(Row("Peak memory that 3,200 connections add", "MiB", ours(added_memory)))


def run(settings: Settings, report: Report) -> None:
    with kantele(*service(malloc("Ram1")), *gusli.EXPORTED_RAM) as server:
        idle_load(server, settings, report)
        many_connections(server, settings, report)
        many_gusli_clients(server, settings, report)
