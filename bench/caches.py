"""Cache buckets: how fast a full one takes PUTs, and how well it chooses what to keep."""

import itertools
import random
import time
from collections import OrderedDict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from socket import socket
from typing import Protocol

from harness import call, malloc, raw_s3, s3_service

from . import bulk
from .machine import KIB, MIB
from .report import Report
from .results import Role, Row, Series, ours
from .server import Server, kantele
from .settings import Settings

BUCKET = "cache"
# The sizes of objects whose PUTs are timed, each with the size of its store in MiB.
PUT_CASES = {4 * KIB: 128, 256 * KIB: 1024}
# An empty cache is timed until it is this full, which is before it evicts.
EMPTY_SHARE = 0.85
# A full one is timed while it takes so many times its size.
TURNOVERS = 10

TRACE_STORE_MIB = 64
TRACE_QUOTA_BYTES = 32 * MIB
TRACE_BODY = bytes(16 * KIB)
ZIPF_KEYS = 50_000
ZIPF_EXPONENT = 0.99
ZIPF_REQUESTS = 100_000
SYSTEM_PROMPTS = 50
SYSTEM_PROMPT_BLOCKS = 8
OPEN_CONVERSATIONS = 300
TURNS = 6000
# After each turn, a conversation ends with this chance.
ENDING_CHANCE = 0.15


@contextmanager
def cache_server(store_mib: int, quota_bytes: int = 0) -> Iterator[Server]:
    """A target whose only bucket is a cache. MD5 is off, since it would hide what eviction costs."""
    fast_etags = call("s3_set_options", etag="fast")
    bucket = call("s3_set_bucket", bucket=BUCKET, owner="main", cache=True, quota_bytes=quota_bytes)
    with kantele(malloc("Ram", store_mib), *s3_service("Ram"), fast_etags, bucket) as server:
        yield server


def put_rates(object_bytes: int, store_mib: int) -> tuple[float, float]:
    """The PUTs a second into a new cache while it is empty, and once it is full."""
    body = bytes(object_bytes)
    with cache_server(store_mib) as server:
        capacity = server.rpc("s3_get_store")["free_bytes"] // object_bytes
        # A key has been evicted by the time that it comes again, so no PUT is an overwrite.
        uris = (f"/{BUCKET}/{random.randbytes(20).hex()}" for _ in range(2 * capacity))
        heads = [bulk.put_head(uri, object_bytes) for uri in uris]
        requests = (head + body for head in itertools.cycle(heads))

        def rate(count: int) -> float:
            began = time.monotonic()
            bulk.put_all(server, itertools.islice(requests, count))
            return count / (time.monotonic() - began)

        empty = rate(int(capacity * EMPTY_SHARE))
        (status,) = server.rpc("s3_get_buckets")
        if status["evictions"]:
            raise ValueError(f"the empty cache has evicted: {status}")
        rate(capacity)
        return empty, rate(TURNOVERS * capacity)


class Cache(Protocol):
    def look_up(self, method: str, key: str, /) -> bool:
        """Makes a HEAD or a GET, and tells whether it was a hit."""

    def put(self, key: str) -> None: ...


class ExactLru:
    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.oldest_first: OrderedDict[str, None] = OrderedDict()

    def look_up(self, _method: str, key: str, /) -> bool:
        if key in self.oldest_first:
            self.oldest_first.move_to_end(key)
        return key in self.oldest_first

    def put(self, key: str) -> None:
        self.oldest_first[key] = None
        self.oldest_first.move_to_end(key)
        if len(self.oldest_first) > self.capacity:
            self.oldest_first.popitem(last=False)


class CacheBucket:
    def __init__(self, connection: socket) -> None:
        self.connection = connection

    def status(self, method: str, key: str, body: bytes = b"") -> int:
        self.connection.sendall(bulk.signed(method, f"/{BUCKET}/{key}", body))
        return int(raw_s3.receive(self.connection, method).status)

    def look_up(self, method: str, key: str) -> bool:
        status = self.status(method, key)
        if status not in (200, 404):
            raise OSError(f"a {method} has failed with status {status}")
        return status == 200

    def put(self, key: str) -> None:
        if (status := self.status("PUT", key, TRACE_BODY)) != 200:
            raise OSError(f"a PUT has failed with status {status}")


def zipf_trace(cache: Cache) -> float:
    """Reads keys by their popularity, and writes those that it misses. Returns the share of hits."""
    weights = [rank**-ZIPF_EXPONENT for rank in range(1, ZIPF_KEYS + 1)]
    hits = 0
    for number in random.Random(1).choices(range(ZIPF_KEYS), weights, k=ZIPF_REQUESTS):
        if cache.look_up("GET", str(number)):
            hits += 1
        else:
            cache.put(str(number))
    return hits / ZIPF_REQUESTS


def prompts() -> Iterator[list[str]]:
    """The keys of each turn's blocks. A conversation starts with a system prompt, and grows with each turn."""
    chance = random.Random(1)
    weights = [1 / rank for rank in range(1, SYSTEM_PROMPTS + 1)]

    def new_conversation() -> list[str]:
        (system_prompt,) = chance.choices(range(SYSTEM_PROMPTS), weights)
        return [f"{system_prompt}-{block}" for block in range(SYSTEM_PROMPT_BLOCKS)]

    conversations = [new_conversation() for _ in range(OPEN_CONVERSATIONS)]
    for _ in range(TURNS):
        index = chance.randrange(OPEN_CONVERSATIONS)
        conversations[index] += [chance.randbytes(16).hex() for _ in range(chance.randint(1, 4))]
        yield conversations[index]
        if chance.random() < ENDING_CHANCE:
            conversations[index] = new_conversation()


def prefix_trace(cache: Cache) -> float:
    """Acts as an inference engine: finds a prompt's longest stored prefix, loads that, and stores the rest.

    Returns the share of blocks that were loaded.
    """
    loaded = 0
    wanted = 0
    for keys in prompts():
        found = list(itertools.takewhile(lambda key: cache.look_up("HEAD", key), keys))
        loaded += sum(cache.look_up("GET", key) for key in found)
        wanted += len(keys)
        for key in keys[len(found) :]:
            cache.put(key)
    return loaded / wanted


def add_hit_rate(work: str, trace: Callable[[Cache], float], quota_bytes: int, report: Report) -> None:
    with cache_server(TRACE_STORE_MIB, quota_bytes) as server, raw_s3.connect(server.target.address) as connection:
        room = quota_bytes or server.rpc("s3_get_store")["free_bytes"]
        own = 100 * trace(CacheBucket(connection))
    exact = 100 * trace(ExactLru(room // len(TRACE_BODY)))
    report.add(Row(work, "%", ours(own), [Series("exact LRU", [exact], Role.LIMIT)]))


def run(settings: Settings, report: Report) -> None:
    for object_bytes, store_mib in PUT_CASES.items():
        rounds = [put_rates(object_bytes, store_mib) for _ in range(settings.repeats)]
        empty, full = zip(*rounds, strict=True)
        report.add(
            Row(f"Full cache: PUT, {object_bytes // KIB} KiB", "/s", ours(*full), [Series("empty", list(empty))])
        )

    for trace_name, trace in {"Zipf": zipf_trace, "shared prefixes": prefix_trace}.items():
        for limit_name, quota_bytes in {"a quota": TRACE_QUOTA_BYTES, "spare room": 0}.items():
            add_hit_rate(f"Cache in {limit_name}: hits, {trace_name}", trace, quota_bytes, report)
