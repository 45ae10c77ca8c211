"""HTTP requests, the same for Kantele and for every other server."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import boto3
import botocore.config
from harness import SECRET

from .load import run_load
from .machine import KIB, MIB
from .results import Role
from .turns import Contestant

BUCKET = "bench"
# Every peer gets this user. Garage insists on keys of this shape.
PEER_ACCESS_KEY = "GK" + "1" * 24
PEER_SECRET_KEY = "2" * 64


@dataclass(frozen=True)
class Shape:
    """A kind of object, and how it is asked for."""

    folder: str
    object_bytes: int
    # The objects that GETs go round.
    keys: int
    connections: int
    unit: str
    # What one request counts for in that unit.
    request_worth: float

    @property
    def new_folder(self) -> str:
        """Where PUTs put their new keys."""
        return f"new-{self.folder}"


SMALL = Shape("small", 4 * KIB, keys=256, connections=32, unit="/s", request_worth=1)
CROWDED = replace(SMALL, connections=3200)
LARGE = Shape("large", 8 * MIB, keys=32, connections=8, unit="GB/s", request_worth=8 * MIB / 1e9)
# Enough uploads to fill all lanes of Kantele's MD5.
MANY_LARGE = replace(LARGE, connections=16)


@dataclass(frozen=True)
class HttpServer:
    name: str
    # As IP:PORT.
    address: str
    pid: int
    role: Role

    @property
    def is_s3(self) -> bool:
        """The limits know neither buckets nor signatures."""
        return self.role != Role.LIMIT

    @property
    def credentials(self) -> tuple[str, str]:
        """The access key and the secret key."""
        return (PEER_ACCESS_KEY, PEER_SECRET_KEY) if self.role == Role.PEER else ("main", SECRET)

    def create_bucket(self) -> None:
        config = botocore.config.Config(signature_version="s3v4", region_name="us-east-1", retries={"max_attempts": 8})
        access_key, secret_key = self.credentials
        keys = {"aws_access_key_id": access_key, "aws_secret_access_key": secret_key}
        s3 = boto3.client("s3", endpoint_url=f"http://{self.address}", config=config, **keys)
        s3.create_bucket(Bucket=BUCKET)
        # Some peers make their volumes at the first upload, and fail other uploads meanwhile.
        s3.put_object(Bucket=BUCKET, Key="first", Body=bytes(LARGE.object_bytes))

    def traffic(self, work: str, shape: Shape, requests_max: int | None = None) -> list[object]:
        """The arguments of kantele-load for the work "get", "put" or "fill"."""
        folder = shape.new_folder if work == "put" else shape.folder
        arguments: list[object] = ["http", work, "--address", self.address, "--prefix", f"/{BUCKET}/{folder}/"]
        arguments += ["--size", shape.object_bytes, "--keys", shape.keys, "--connections", shape.connections]
        if self.is_s3:
            access_key, secret_key = self.credentials
            arguments += ["--access-key", access_key, "--secret-key", secret_key]
        if requests_max is not None:
            arguments += ["--requests-max", requests_max]
        return arguments

    def fill(self, shape: Shape) -> None:
        """Stores the objects that GETs go round. A limit has them from its start."""
        if self.is_s3:
            run_load(*self.traffic("fill", shape))

    def closed_loop(self, shape: Shape, run: Callable[[], Any]) -> Contestant[float]:
        """A contestant whose figure is the rate of `run`, which returns the figures of kantele-load."""
        load_shares: list[float] = []

        def measure() -> float:
            figures = run()
            load_shares.append(figures["load_core_share"])
            return float(figures["requests_per_second"]) * shape.request_worth

        return Contestant(self.name, measure, self.pid, self.role, load_shares)

    def gets(self, shape: Shape, seconds: float) -> Contestant[float]:
        return self.closed_loop(shape, lambda: run_load(*self.traffic("get", shape), "--seconds", seconds))

    def puts(self, shape: Shape, seconds: float) -> Contestant[float]:
        return self.closed_loop(shape, lambda: run_load(*self.traffic("put", shape), "--seconds", seconds))
