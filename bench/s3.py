"""S3 over HTTP, beside other servers."""

import os
import statistics
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from functools import partial

import boto3
import botocore.config
from harness import aio, call, export, malloc, s3_service
from harness.gusli import READ, Client, config_line

from . import http_load, peers
from .machine import IN_RAM, ON_DISK, new_folder, peak_memory_mib
from .report import Report, Row
from .server import Entry, Server, kantele
from .settings import Measure, Settings

BUCKET = "bench"
SMALL_OBJECTS = 256
LARGE_OBJECTS = 32
RAM_STORE_MIB = 1024


@dataclass(frozen=True)
class Work:
    """One kind of request. Small ones are counted in requests a second, and large ones in GB/s."""

    method: str
    is_large: bool

    @property
    def name(self) -> str:
        size = "8 MiB" if self.is_large else "4 KiB"
        return f"S3 {self.method}, {size}"

    @property
    def unit(self) -> str:
        return "GB/s" if self.is_large else "/s"

    def body(self, index: int) -> bytes:
        """The bytes of an object. They differ from those of the others, so that no peer can deduplicate them."""
        if self.is_large:
            return http_load.LARGE_BODY[index:] + http_load.LARGE_BODY[:index]
        return http_load.LARGE_BODY[index : index + http_load.SMALL_BYTES]


SMALL_GET = Work("GET", is_large=False)
SMALL_PUT = Work("PUT", is_large=False)
LARGE_GET = Work("GET", is_large=True)
LARGE_PUT = Work("PUT", is_large=True)
WORKS = [SMALL_GET, SMALL_PUT, LARGE_GET, LARGE_PUT]

# For each work, the figure of each peer by its name.
PeerFigures = dict[Work, dict[str, float]]


def service(bdev: Entry) -> list[Entry]:
    """The config of a store on the bdev, with the same user that the peers have."""
    user = call("s3_add_user", name="bench", access_key=peers.ACCESS_KEY, secret_key=peers.SECRET_KEY)
    return [bdev, *s3_service(bdev["params"]["name"]), user]


class Bucket:
    """A new bucket on Kantele or on a peer."""

    def __init__(self, endpoint: str, settings: Settings) -> None:
        config = botocore.config.Config(signature_version="s3v4", region_name="us-east-1", retries={"max_attempts": 8})
        keys = {"aws_access_key_id": peers.ACCESS_KEY, "aws_secret_access_key": peers.SECRET_KEY}
        self.s3 = boto3.client("s3", endpoint_url=endpoint, config=config, **keys)
        self.settings = settings
        self.s3.create_bucket(Bucket=BUCKET)

    def presigned_urls(self, method: str, prefix: str, count: int) -> list[str]:
        presign = partial(self.s3.generate_presigned_url, f"{method.lower()}_object")
        return [presign({"Bucket": BUCKET, "Key": f"{prefix}/{index}"}) for index in range(count)]

    def prepare(self, work: Work) -> Measure:
        """Stores the objects that the work needs, and returns a measure of the work."""
        prefix = f"{work.method}-{work.is_large}"
        count = LARGE_OBJECTS if work.is_large else SMALL_OBJECTS
        # Even a PUT gets a few first. Some peers make their volumes at the first upload, and fail others meanwhile.
        stored_first = count if work.method == "GET" else 4
        for index in range(stored_first):
            self.s3.put_object(Bucket=BUCKET, Key=f"{prefix}/{index}", Body=work.body(index))
        load = http_load.large if work.is_large else http_load.small
        return partial(load, work.method, self.presigned_urls(work.method, prefix, count), self.settings.seconds)


def measure_peers(settings: Settings, parent: str, works: list[Work]) -> PeerFigures:
    """Measures the peers with their files under `parent`. They run one at a time, since some are busy when idle."""
    figures: PeerFigures = {work: {} for work in works}
    if not settings.has_peers:
        return figures
    for name, start in peers.S3_PEERS.items():
        with new_folder(parent) as folder, start(folder, is_durable=parent == ON_DISK) as endpoint:
            bucket = Bucket(endpoint, settings)
            for work in works:
                figure = settings.median(bucket.prepare(work))
                figures[work][name] = figure
                print(f"{name}, {work.name}: {figure:.3f} {work.unit}", flush=True)
    return figures


def beside_best_peer(work: Work, ours: float, peer_figures: PeerFigures, target: float, remark: str = "") -> Row:
    figures = peer_figures[work]
    name = work.name + remark
    if not figures:
        return Row(name, ours, work.unit)
    best = max(figures, key=lambda peer: figures[peer])
    return Row(name, ours, work.unit, f"{best}, the best peer", figures[best], target)


def small_requests(server: Server, bucket: Bucket, peer_figures: PeerFigures, report: Report) -> None:
    settings = bucket.settings
    with peers.nginx(server.folder) as nginx:
        from_nginx = partial(http_load.small, "GET", [f"{nginx}/small"], settings.seconds)
        gets, limit = settings.medians(bucket.prepare(SMALL_GET), from_nginx)
    report.add(beside_best_peer(SMALL_GET, gets, peer_figures, target=15))
    report.add(Row(SMALL_GET.name, gets, "/s", "nginx, unsigned", limit, target=0.8))

    puts = settings.median(bucket.prepare(SMALL_PUT))
    report.add(beside_best_peer(SMALL_PUT, puts, peer_figures, target=15))


def large_requests(server: Server, bucket: Bucket, peer_figures: PeerFigures, report: Report) -> None:
    settings = bucket.settings
    with peers.bare_socket(LARGE_OBJECTS) as bare:
        from_bare = partial(http_load.large, "GET", [f"{bare}/"], settings.seconds)
        gets, limit = settings.medians(bucket.prepare(LARGE_GET), from_bare)
        report.add(beside_best_peer(LARGE_GET, gets, peer_figures, target=2))
        report.add(Row(LARGE_GET.name, gets, "GB/s", "a bare socket", limit, target=0.75))

        puts = settings.median(bucket.prepare(LARGE_PUT))
        report.add(beside_best_peer(LARGE_PUT, puts, peer_figures, target=4))

        server.rpc("s3_set_options", etag="fast")
        to_bare = partial(http_load.large, "PUT", [f"{bare}/"], settings.seconds)
        puts, limit = settings.medians(bucket.prepare(LARGE_PUT), to_bare)
        report.add(Row(f"{LARGE_PUT.name}, fast ETag", puts, "GB/s", "a bare socket", limit, target=0.6))


def in_memory(settings: Settings, report: Report) -> None:
    peer_figures = measure_peers(settings, IN_RAM, WORKS)
    with kantele(*service(malloc("Ram0", RAM_STORE_MIB))) as server:
        bucket = Bucket(server.endpoint, settings)
        small_requests(server, bucket, peer_figures, report)
        large_requests(server, bucket, peer_figures, report)
        own_memory = peak_memory_mib(server.pid) - RAM_STORE_MIB
        report.add(Row("Peak memory after those, less the 1 GiB bdev", own_memory, "MiB"))


def read_latency_beside(uploads: Callable[[], float], server: Server) -> float:
    """The 99th percentile, in us, of one Gusli read every millisecond while the uploads run.

    The uploads give way on the core that they share with the reader, or it would time their turns and not the target.
    """
    give_way = partial(os.sched_setscheduler, 0, os.SCHED_IDLE, os.sched_param(0))
    latencies_us = []
    with ProcessPoolExecutor(1, initializer=give_way) as pool:
        uploading = pool.submit(uploads)
        with Client(config_line(server.target.gusli_socket)) as reader:
            while not uploading.done():
                time.sleep(0.001)
                started = time.perf_counter()
                status = reader.run(READ, (0, 4096, 0))
                latencies_us.append((time.perf_counter() - started) * 1e6)
                if status != 0:
                    raise OSError(-status, "a read failed")
    print(f"uploads: {uploading.result():.2f} GB/s; median read: {statistics.median(latencies_us):.0f} us", flush=True)
    return statistics.quantiles(latencies_us, n=100)[-1]


def on_disk(settings: Settings, report: Report) -> None:
    peer_figures = measure_peers(settings, ON_DISK, [SMALL_PUT])
    with new_folder(ON_DISK) as folder:
        store = service(aio(folder, "Disk0", 2048))
        with kantele(*store, malloc("Ram0"), export("Ram0")) as server:
            bucket = Bucket(server.endpoint, settings)
            puts = settings.median(bucket.prepare(SMALL_PUT))
            report.add(beside_best_peer(SMALL_PUT, puts, peer_figures, target=5, remark=", durable on disk"))

            urls = bucket.presigned_urls("PUT", "large", LARGE_OBJECTS)
            uploads = partial(http_load.large, "PUT", urls, settings.seconds)
            p99 = settings.median(partial(read_latency_beside, uploads, server))
            report.add(Row.bounded("Gusli's 99th percentile beside uploads to disk", p99, "us", bound=500))
