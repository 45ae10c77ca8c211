"""S3 over HTTP from memory, beside other servers."""

from typing import Any

from harness import malloc

from . import limits, peers
from .load import run_load
from .machine import IN_RAM, peak_memory_mib, warm_free_memory
from .report import Report
from .results import Row, ours
from .s3_target import LARGE_PUTS_MAX, LARGE_STORE_MIB, S3Target, SmallPuts, service
from .server import kantele
from .settings import Settings
from .traffic import CROWDED, LARGE, MANY_LARGE, SMALL, HttpServer, Shape
from .turns import Contestant, rates

# It holds 1.5 million small objects.
SMALL_STORE_MIB = 6656
# No peer frees memory soon after a deletion, so each takes only so many large objects in all its turns together.
PEER_LARGE_PUTS = 320
# Several times what a turn takes, since the kernel does not hand out the warmed pages first.
WARMED_BYTES = 5 << 30
# However many turns there are, each has a few requests for each connection.
PEER_PUTS_PER_CONNECTION_MIN = 3


def small_gets(target: S3Target, others: list[HttpServer], settings: Settings, report: Report) -> None:
    for server in (target.http, *others):
        server.fill(SMALL)
    with limits.nginx() as nginx:
        own, limit, crowded_own, crowded_limit, *of_peers = rates(
            settings,
            target.http.gets(SMALL, settings.seconds),
            nginx.gets(SMALL, settings.seconds),
            target.http.gets(CROWDED, settings.seconds),
            nginx.gets(CROWDED, settings.seconds),
            *(peer.gets(SMALL, settings.seconds) for peer in others),
        )
    report.add(Row("S3 GET, 4 KiB, 32 connections", SMALL.unit, own, [*of_peers, limit], is_charted=True))
    report.add(Row("S3 GET, 4 KiB, 3,200 connections", SMALL.unit, crowded_own, [crowded_limit], is_charted=True))


def small_puts(work: str, target: S3Target, others: list[HttpServer], settings: Settings, report: Report) -> None:
    puts = SmallPuts(target, settings.seconds, turns=settings.repeats)
    own, *of_peers = rates(settings, puts.contestant, *(peer.puts(SMALL, settings.seconds) for peer in others))
    report.add(Row(work, SMALL.unit, own, of_peers, is_charted=True))
    report.note(puts.summary())


def large_gets(target: S3Target, others: list[HttpServer], settings: Settings, report: Report) -> None:
    with limits.bare_socket(LARGE.keys) as bare:
        servers = [target.http, bare, *others]
        for server in servers:
            server.fill(LARGE)
        own, limit, *of_peers = rates(settings, *(server.gets(LARGE, settings.seconds) for server in servers))
    report.add(Row("S3 GET, 8 MiB", LARGE.unit, own, [*of_peers, limit], is_charted=True))


def large_puts_to_peer(peer: HttpServer, settings: Settings, shape: Shape) -> Contestant[float]:
    requests_max = max(PEER_PUTS_PER_CONNECTION_MIN * shape.connections, PEER_LARGE_PUTS // settings.repeats)

    def run_turn() -> Any:
        # Kantele's bdev has its memory from the start. A peer's files take theirs during the turn.
        warm_free_memory(WARMED_BYTES)
        return run_load(*peer.traffic("put", shape, requests_max), "--seconds", settings.seconds)

    return peer.closed_loop(shape, run_turn)


def large_puts(target: S3Target, others: list[HttpServer], settings: Settings, report: Report) -> None:
    with limits.bare_socket(LARGE_PUTS_MAX) as bare:
        limit, with_fast_etag, with_md5, *of_peers = rates(
            settings,
            bare.puts(LARGE, settings.seconds),
            target.large_puts(settings.seconds, etag="fast"),
            target.large_puts(settings.seconds),
            *(large_puts_to_peer(peer, settings, LARGE) for peer in others),
        )
    report.add(Row("S3 PUT, 8 MiB, MD5, 8 connections", LARGE.unit, with_md5, of_peers, is_charted=True))
    report.add(Row("S3 PUT, 8 MiB, fast ETag", LARGE.unit, with_fast_etag, [limit], is_charted=True))


def many_large_puts(target: S3Target, others: list[HttpServer], settings: Settings, report: Report) -> None:
    own, *of_peers = rates(
        settings,
        target.large_puts(settings.seconds, shape=MANY_LARGE),
        *(large_puts_to_peer(peer, settings, MANY_LARGE) for peer in others),
    )
    report.add(Row("S3 PUT, 8 MiB, MD5, 16 connections", LARGE.unit, own, of_peers, is_charted=True))


def run(settings: Settings, report: Report) -> None:
    """The servers start anew between groups of rows, since all their objects together would not fit in memory."""
    with (
        peers.all_running(settings, IN_RAM) as others,
        kantele(*service(malloc("Ram0", SMALL_STORE_MIB)), memory_mb=8192) as server,
    ):
        target = S3Target(server)
        small_gets(target, others, settings, report)
        small_puts("S3 PUT, 4 KiB", target, others, settings, report)
    with kantele(*service(malloc("Ram0", LARGE_STORE_MIB))) as server:
        target = S3Target(server)
        for large_rows in (large_gets, large_puts, many_large_puts):
            with peers.all_running(settings, IN_RAM) as others:
                large_rows(target, others, settings, report)
        own_memory = peak_memory_mib(server.pid) - LARGE_STORE_MIB
        report.add(Row("Peak memory with large objects, less the bdev", "MiB", ours(own_memory)))
