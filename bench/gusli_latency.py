"""Gusli reads on a schedule, alone or beside other work that the reader's own thread tends."""

import json
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from . import gusli
from .load import run_load, samples
from .s3_target import S3Target
from .server import Server
from .traffic import Shape
from .turns import Contestant

# It keeps a target awake, and no stall of more than 300 us goes unseen.
READS_PER_SECOND = 5000
# The header by which the end of an answer is the end of its connection.
CLOSE = {"connection": "close"}


@dataclass
class Exchange:
    """A prepared request, and the flags of kantele-load that say where it goes."""

    request: bytes
    destination: list[object]

    @classmethod
    def http(cls, address: str, request: bytes) -> "Exchange":
        """The request must have the header CLOSE."""
        return cls(request, ["--address", address])

    @classmethod
    def rpc(cls, server: Server, method: str, /, **params: object) -> "Exchange":
        request = {"jsonrpc": "2.0", "id": 1, "method": method} | ({"params": params} if params else {})
        return cls(json.dumps(request).encode(), ["--rpc-socket", server.target.rpc_socket])


@dataclass
class GusliReader:
    """A reader of the export `gusli.RAM_EXPORT`."""

    server: Server
    seconds: float
    reads_per_second: int = READS_PER_SECOND
    is_stock: bool = False

    def arguments(self) -> list[object]:
        where = ["--socket", self.server.target.gusli_socket, "--id", gusli.RAM_EXPORT]
        stock = ["--stock"] if self.is_stock else []
        return ["gusli", *where, *stock, "--rate", self.reads_per_second, "--seconds", self.seconds, "--samples"]

    def run_beside(self, exchange: Exchange, *flags: str) -> Any:
        with tempfile.NamedTemporaryFile() as file:
            file.write(exchange.request)
            file.flush()
            return run_load(*self.arguments(), "exchange", file.name, *exchange.destination, *flags)

    def contestant(self, name: str, run: Callable[[], Any]) -> Contestant[list[float]]:
        return Contestant(name, lambda: samples(run()), self.server.pid)

    def alone(self, name: str = "alone: the machine's noise") -> Contestant[list[float]]:
        return self.contestant(name, lambda: run_load(*self.arguments()))

    def beside_gets(self, work: str, target: S3Target, shape: Shape) -> Contestant[list[float]]:
        arguments = [*self.arguments(), *target.http.traffic("get", shape)]
        return self.contestant(f"beside {work}", lambda: run_load(*arguments))

    def beside_puts(self, work: str, target: S3Target, shape: Shape, requests_max: int) -> Contestant[list[float]]:
        arguments = [*self.arguments(), *target.http.traffic("put", shape, requests_max)]
        return self.contestant(f"beside {work}", lambda: target.put_new_keys(shape, *arguments))

    def beside_repeated(self, work: str, exchange: Exchange) -> Contestant[list[float]]:
        return self.contestant(f"beside {work}", lambda: self.run_beside(exchange))
