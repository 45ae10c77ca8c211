"""S3 over HTTP, beside other servers."""

import os
import statistics
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from typing import Any

import boto3
import botocore.config
from harness import aio, call, export, malloc, s3_service
from harness.gusli import READ, Client, config_line

from . import http_load, peers
from .report import Report, Row
from .run import Entry, Settings, kantele, new_folder, peak_memory_mib

SMALL_OBJECTS, LARGE_OBJECTS = 256, 32
DISK = "/var/tmp"
Measure = Callable[[], float]


def service(bdev: Entry) -> list[Entry]:
    user = call("s3_add_user", name="bench", access_key=peers.ACCESS_KEY, secret_key=peers.SECRET_KEY)
    return [bdev, *s3_service(bdev["params"]["name"]), user]


class Bucket:
    def __init__(self, endpoint: str, settings: Settings) -> None:
        config = botocore.config.Config(signature_version="s3v4", region_name="us-east-1", retries={"max_attempts": 8})
        keys = {"aws_access_key_id": peers.ACCESS_KEY, "aws_secret_access_key": peers.SECRET_KEY}
        self.s3, self.settings = boto3.client("s3", endpoint_url=endpoint, config=config, **keys), settings
        self.s3.create_bucket(Bucket=peers.BUCKET)

    def urls(self, method: str, prefix: str, count: int) -> list[str]:
        sign = partial(self.s3.generate_presigned_url, f"{method.lower()}_object")
        return [sign({"Bucket": peers.BUCKET, "Key": f"{prefix}/{index}"}) for index in range(count)]

    def measure(self, method: str, is_large: bool) -> Measure:
        prefix, count = f"{method}-{is_large}", LARGE_OBJECTS if is_large else SMALL_OBJECTS
        # Some peers make their volumes at the first upload, and fail others meanwhile.
        for index in range(count if method == "GET" else 4):
            body = http_load.BODY[index:] + http_load.BODY[:index] if is_large else http_load.BODY[index:][:4096]
            self.s3.put_object(Bucket=peers.BUCKET, Key=f"{prefix}/{index}", Body=body)
        load = http_load.large if is_large else http_load.small
        return partial(load, method, self.urls(method, prefix, count), self.settings.seconds)


def peer_results(settings: Settings, parent: str, works: list[tuple[str, bool]]) -> list[dict[str, float]]:
    """For each work, by peer. They run one at a time, since some are busy when idle."""
    results: list[dict[str, float]] = [{} for _ in works]
    for name, start in peers.S3_PEERS.items() if settings.has_peers else ():
        with new_folder(parent) as folder, start(folder, parent == DISK) as endpoint:
            bucket = Bucket(endpoint, settings)
            for result, work in zip(results, works, strict=True):
                (result[name],) = settings.medians(bucket.measure(*work))
                print(f"{name}, {work[0]} of {'8 MiB' if work[1] else '4 KiB'}: {result[name]:.3f}", flush=True)
    return results


def beside_best(work: str, value: float, unit: str, results: dict[str, float], target: float) -> Row:
    best = max(results, key=results.__getitem__, default=None)
    return Row(work, value, unit, f"{best}, the best peer", results[best], target) if best else Row(work, value, unit)


def in_memory(settings: Settings, report: Report) -> None:
    works = [("GET", False), ("PUT", False), ("GET", True), ("PUT", True)]
    get_small, put_small, get_large, put_large = peer_results(settings, "/dev/shm", works)
    with new_folder() as folder, kantele(folder, *service(malloc("Ram0", 1024))) as target:
        bucket, seconds = Bucket(f"http://{target.address}", settings), settings.seconds
        with peers.nginx(folder) as nginx:
            ours, limit = settings.medians(
                bucket.measure("GET", False), partial(http_load.small, "GET", [f"{nginx}/small"], seconds)
            )
        report.add(beside_best("S3 GET, 4 KiB", ours, "/s", get_small, 15))
        report.add(Row("S3 GET, 4 KiB", ours, "/s", "nginx, unsigned", limit, 0.8))
        report.add(beside_best("S3 PUT, 4 KiB", settings.medians(bucket.measure("PUT", False))[0], "/s", put_small, 15))
        with peers.bare_socket(LARGE_OBJECTS) as bare:
            ours, limit = settings.medians(
                bucket.measure("GET", True), partial(http_load.large, "GET", [f"{bare}/"], seconds)
            )
            report.add(beside_best("S3 GET, 8 MiB", ours, "GB/s", get_large, 2))
            report.add(Row("S3 GET, 8 MiB", ours, "GB/s", "a bare socket", limit, 0.75))
            report.add(
                beside_best("S3 PUT, 8 MiB", settings.medians(bucket.measure("PUT", True))[0], "GB/s", put_large, 4)
            )
            target.rpc("s3_set_options", etag="fast")
            ours, limit = settings.medians(
                bucket.measure("PUT", True), partial(http_load.large, "PUT", [f"{bare}/"], seconds)
            )
            report.add(Row("S3 PUT, 8 MiB, fast ETag", ours, "GB/s", "a bare socket", limit, 0.6))
        report.add(
            Row("Peak memory after those, less the 1 GiB bdev", peak_memory_mib(target.process.pid) - 1024, "MiB")
        )


def latency_under(uploads: Callable[[float], float], target: Any, settings: Settings) -> float:
    """The 99th percentile, in us, of one read every millisecond.

    The uploads give way on the core that they share with the reader, or it would time their turns and not the target.
    """
    give_way = partial(os.sched_setscheduler, 0, os.SCHED_IDLE, os.sched_param(0))
    with ProcessPoolExecutor(1, initializer=give_way) as pool:
        uploading, latencies = pool.submit(uploads, settings.seconds), []
        with Client(config_line(target.gusli_socket)) as client:
            while not uploading.done():
                time.sleep(0.001)
                started = time.perf_counter()
                if status := client.run(READ, (0, 4096, 0)):
                    raise OSError(-status, "a read failed")
                latencies.append((time.perf_counter() - started) * 1e6)
    print(f"uploads: {uploading.result():.2f} GB/s; median read: {statistics.median(latencies):.0f} us", flush=True)
    return statistics.quantiles(latencies, n=100)[-1]


def on_disk(settings: Settings, report: Report) -> None:
    (put_small,) = peer_results(settings, DISK, [("PUT", False)])
    with (
        new_folder(DISK) as folder,
        kantele(folder, *service(aio(folder, "Disk0", 2048)), malloc("Ram0"), export("Ram0")) as target,
    ):
        bucket = Bucket(f"http://{target.address}", settings)
        (ours,) = settings.medians(bucket.measure("PUT", False))
        report.add(beside_best("S3 PUT, 4 KiB, durable on disk", ours, "/s", put_small, 5))
        uploads = partial(http_load.large, "PUT", bucket.urls("PUT", "large", LARGE_OBJECTS))
        (p99,) = settings.medians(partial(latency_under, uploads, target, settings))
        report.add(Row("Gusli's 99th percentile beside uploads to disk", p99, "us", "the bound", 500, 1, is_cost=True))
