"""Latencies in an open loop: each request is timed from when it was due, however late an earlier one has made it.

There are many cases, so a turn has half the usual length.
"""

from dataclasses import replace

from harness import malloc, raw_s3
from harness.monitoring import METRICS

from . import gusli, limits, peers
from .gusli_latency import CLOSE, Exchange, GusliReader
from .load import run_load, samples
from .machine import IN_RAM, MIB
from .report import Report
from .results import Role
from .s3_target import LARGE_PUTS_MAX, S3Target, service
from .server import kantele
from .settings import Settings
from .traffic import BUCKET, LARGE, SMALL, HttpServer
from .turns import Contestant, latencies

STORE_MIB = 5120
# A rate that the peers keep up with. Gaps are at most 1.5 ms, so a target stays awake.
BUSY_PER_SECOND = 1000
# Gaps are from 17 to 50 ms, so each request finds a target asleep.
IDLE_PER_SECOND = 30


def open_loop(server: HttpServer, work: str, rate: int, seconds: float) -> Contestant[list[float]]:
    arguments = [*server.traffic(work, SMALL), "--rate", rate, "--seconds", seconds, "--samples"]
    state = ", idle" if rate == IDLE_PER_SECOND else ""
    name = f"{server.name}{state}: {rate:,} a second"
    return Contestant(name, lambda: samples(run_load(*arguments)), server.pid, server.role)


def s3_requests(work: str, target: S3Target, others: list[HttpServer], settings: Settings, report: Report) -> None:
    """An idle limit shows what waking costs any server on this machine."""
    cases = []
    for server in (target.http, *others):
        cases.append(open_loop(server, work, BUSY_PER_SECOND, settings.seconds / 2))
        if server.role != Role.PEER:
            cases.append(open_loop(server, work, IDLE_PER_SECOND, settings.seconds / 2))
    for row in latencies(settings, f"S3 {work.upper()}, 4 KiB", *cases):
        report.add_latency(row)


def s3_beside_peers(target: S3Target, settings: Settings, report: Report) -> None:
    with peers.all_running(settings, IN_RAM) as others:
        for server in (target.http, *others):
            server.fill(SMALL)
        with limits.nginx() as nginx:
            s3_requests("get", target, [*others, nginx], settings, report)
        s3_requests("put", target, others, settings, report)


def idle_gusli(target: S3Target, settings: Settings, report: Report) -> None:
    for work, is_stock in {"Gusli read": False, "Stock Gusli read": True}.items():
        idle = GusliReader(target.server, settings.seconds / 2, IDLE_PER_SECOND, is_stock)
        busy = replace(idle, reads_per_second=BUSY_PER_SECOND)
        cases = [busy.alone(f"{BUSY_PER_SECOND:,} a second"), idle.alone(f"idle: {IDLE_PER_SECOND} a second")]
        for row in latencies(settings, work, *cases):
            report.add_latency(row)


def repeated_requests(target: S3Target) -> dict[str, Exchange]:
    """Each is made again as soon as it has been answered."""
    server = target.server
    listing = raw_s3.Request("GET", f"/{BUCKET}?list-type=2", CLOSE).with_body()
    (metrics_listener,) = server.rpc("metrics_get_listeners")
    scrape = b"GET /metrics HTTP/1.1\r\nhost: 127.0.0.1\r\nconnection: close\r\n\r\n"
    return {
        "listings of 1,000 keys": Exchange.http(target.http.address, listing),
        "scrapes of /metrics": Exchange.http(metrics_listener["address"], scrape),
        "s3_get_store": Exchange.rpc(server, "s3_get_store"),
        "bdev_get_bdevs": Exchange.rpc(server, "bdev_get_bdevs"),
        # save_config is a script that makes this call for each subsystem.
        "framework_get_config": Exchange.rpc(server, "framework_get_config", name="s3"),
    }


def gusli_beside_other_work(target: S3Target, settings: Settings, report: Report) -> None:
    reader = GusliReader(target.server, settings.seconds / 2)
    target.http.fill(LARGE)
    small_puts_max = target.small_puts_max(settings.repeats, spared_mib=LARGE_PUTS_MAX * LARGE.object_bytes // MIB)
    cases = [
        reader.alone(),
        reader.beside_puts("uploads of 8 MiB", target, LARGE, LARGE_PUTS_MAX),
        reader.beside_gets("downloads of 8 MiB", target, LARGE),
        reader.beside_puts("PUTs of 4 KiB", target, SMALL, small_puts_max),
        reader.beside_gets("GETs of 4 KiB", target, SMALL),
    ]
    cases += [reader.beside_repeated(work, exchange) for work, exchange in repeated_requests(target).items()]
    for row in latencies(settings, f"Gusli read, {reader.reads_per_second:,} a second", *cases):
        report.add_latency(row)


def run(settings: Settings, report: Report) -> None:
    with kantele(*service(malloc("Ram1", STORE_MIB)), *gusli.EXPORTED_RAM, METRICS, memory_mb=8192) as server:
        gusli.fill_ram(server, settings)
        target = S3Target(server)
        s3_beside_peers(target, settings, report)
        idle_gusli(target, settings, report)
        gusli_beside_other_work(target, settings, report)
