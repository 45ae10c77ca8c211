"""What a cluster costs: for our client, for a forwarded request, for etcd, and in a failover."""

import contextlib
import json
import os
import re
import resource
import time
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import Any

from harness import malloc, wait_until
from harness.cluster import membership, shard
from harness.etcd import Etcd
from harness.monitoring import METRICS, fetch
from harness.site import Site
from harness.store import fill, try_put

from .load import run_load
from .machine import LOAD_CORE, SERVER_CORE, new_folder
from .report import Report
from .results import Role, Row, Series, ours
from .s3_target import S3Target, service
from .server import Server, kantele
from .settings import Settings
from .traffic import BUCKET, SMALL, HttpServer, Shape

SHARDS = 8
SPREAD_BUCKET = "spread"
DEFAULT_LEASE_SECONDS = 8
ONE_AT_A_TIME = replace(SMALL, connections=1)
STORE_MIB = 512
PUTS_FOR_EACH_TURN = 8000
BUSY_SECONDS = re.compile(r"^kantele_reactor_busy_seconds_total\S* (\S+)$", re.MULTILINE)
CLIENT_FLAGS = ["--size", "4k", "--objects", 256, "--threads", 1, "--transport", "http", "--json"]


def client_microseconds(server: Server, bucket: str, seconds: int) -> float:
    """The processor time that our client takes for each GET."""
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    output = server.client("bench", "s3", bucket, "--read", "--seconds", seconds, *CLIENT_FLAGS)
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    used_seconds = after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime
    return float(1e6 * used_seconds / json.loads(output)["read"]["operations"])


def add_client_row(server: Server, layout: str, settings: Settings, report: Report) -> None:
    buckets = [SPREAD_BUCKET, BUCKET]
    for bucket in buckets:
        server.client("bench", "s3", bucket, "--write", *CLIENT_FLAGS)
    spread, single = settings.rounds(
        *(partial(client_microseconds, server, each, settings.seconds) for each in buckets)
    )
    work = f"Our client's CPU time for a GET of 4 KiB, {SHARDS} shards {layout}"
    report.add(Row(work, "us", ours(*spread), [Series("1 shard", single)]))


def send_requests(server: Server, work: str, shape: Shape, seconds: int) -> Any:
    http = HttpServer("Kantele", server.target.address, server.pid, Role.KANTELE)
    requests_max = PUTS_FOR_EACH_TURN if work == "put" else None
    return run_load(*http.traffic(work, shape, requests_max), "--seconds", seconds)


def delete_uploads(server: Server, shape: Shape) -> None:
    server.client("rm", "-r", "--quiet", f"s3://{BUCKET}/{shape.new_folder}/")


def latency_microseconds(path: list[Server], work: str, seconds: int) -> float:
    """`path` has the targets that a request passes through."""
    figures = send_requests(path[0], work, ONE_AT_A_TIME, seconds)
    delete_uploads(path[-1], ONE_AT_A_TIME)
    return float(1e6 / figures["requests_per_second"])


def reactor_microseconds(path: list[Server], work: str, seconds: int) -> float:
    """The time for which the reactors are busy. The front's includes any for which the load takes its core."""

    def busy_seconds() -> float:
        pages = "".join(fetch(each.target, "/metrics")[1] for each in path)
        return sum(map(float, BUSY_SECONDS.findall(pages)))

    before = busy_seconds()
    figures = send_requests(path[0], work, SMALL, seconds)
    used_seconds = busy_seconds() - before
    delete_uploads(path[-1], SMALL)
    return float(1e6 * used_seconds / figures["requests"])


def add_forwarding_rows(owner: Server, front: Server, alone: Server, settings: Settings, report: Report) -> None:
    paths = [[front, owner], [owner], [alone]]
    for what, measure in [("Latency of", latency_microseconds), ("Reactors' time for", reactor_microseconds)]:
        for work in ("get", "put"):
            measures = (partial(measure, path, work, settings.seconds) for path in paths)
            forwarded, direct, standalone = settings.rounds(*measures)
            request = f"{work.upper()} of 4 KiB"
            report.add(Row(f"{what} a forwarded {request}", "us", ours(*forwarded), [Series("direct", direct)]))
            report.add(Row(f"{what} a direct {request}", "us", ours(*direct), [Series("no cluster", standalone)]))


def add_stacked_client_row(etcd: Any, settings: Settings, report: Report) -> None:
    """With all shards on one target, no request waits for other targets to leave the core."""
    disks = [malloc(f"Ram{number}", 128) for number in range(SHARDS)]
    with kantele(*disks, *membership(etcd, cluster="stacked"), shard("shard0", "Ram0"), memory_mb=2048) as server:
        server.client("mb", BUCKET)
        for number in range(1, SHARDS):
            server.target.rpc("s3_add_shard", **shard(f"shard{number}", f"Ram{number}")["params"])
        server.client("mb", SPREAD_BUCKET)
        add_client_row(server, "on one target", settings, report)


def add_request_rows(settings: Settings, report: Report) -> None:
    with ExitStack() as stack:
        etcd = stack.enter_context(contextlib.closing(Etcd(stack.enter_context(new_folder()))))
        add_stacked_client_row(etcd, settings, report)

        def member(number: int, core: int = SERVER_CORE) -> Server:
            entries = [malloc("Ram0", STORE_MIB), *membership(etcd), shard(f"shard{number}", "Ram0"), METRICS]
            return stack.enter_context(kantele(*entries, memory_mb=1536, cores=(core,)))

        owner = member(0)
        alone = stack.enter_context(kantele(*service(malloc("Ram0", STORE_MIB)), METRICS, memory_mb=1536))
        # A bucket keeps the shards that it is made with.
        for server in (owner, alone):
            S3Target(server).http.fill(SMALL)
        for number in range(1, SHARDS):
            member(number)
        owner.client("mb", SPREAD_BUCKET)
        # Two reactors on one core would wait milliseconds for each other. The load gives its core up as it waits.
        front = member(SHARDS, LOAD_CORE)

        calls_before = etcd.calls()
        add_client_row(owner, "on as many targets", settings, report)
        add_forwarding_rows(owner, front, alone, settings, report)
        report.note(f"Throughout, etcd counted {etcd.calls() - calls_before} calls beside the renewals of leases.")


@contextlib.contextmanager
def stopwatch(times: list[float]) -> Iterator[None]:
    began = time.monotonic()
    yield
    times.append(time.monotonic() - began)


def fail_over(site: Any, times: list[float]) -> None:
    victim = site.owner_of("a")
    s3 = next(target for target in site.targets if target is not victim).s3()
    with victim.frozen(), stopwatch(times):
        wait_until(lambda: try_put(s3, "key", b"data"), "a failover")
    site.wait_until_whole()


def add_failover_rows(settings: Settings, report: Report) -> None:
    failovers: list[float] = []
    handovers: list[float] = []
    with (
        new_folder() as folder,
        contextlib.closing(Site(folder, {"a": ["Shelfn1"]}, [True], 2, lease_seconds=DEFAULT_LEASE_SECONDS)) as site,
    ):
        site.is_quiet = True
        fill(site.targets[0].s3(), {})
        for _ in range(settings.repeats):
            fail_over(site, failovers)
            with stopwatch(handovers):
                site.owner_of("a").rpc("s3_hand_over_shard", name="a")
    report.add(Row("From an owner's pause to the next PUT", "s", ours(*failovers)))
    report.add(Row("A handover", "s", ours(*handovers)))
    report.note(f"The longest failover took {max(failovers):.1f} s.")


def run(settings: Settings, report: Report) -> None:
    add_request_rows(settings, report)
    if os.geteuid() == 0:
        add_failover_rows(settings, report)
    else:
        report.note("Skipped: the failover needs root, for network namespaces.")
