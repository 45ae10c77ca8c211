"""The longest that a Gusli reader waits while its reactor serves one heavy request.

One thread makes the reads, one at a time, and between two reads it tends the request's socket. So nothing competes
with the reader for its core, and all that it times is the target and the machine.
"""

import gc
import json
import socket
import time
from contextlib import suppress
from dataclasses import dataclass

from harness import raw_s3
from harness.gusli import READ, Client, config_line

from .server import Server

# The most that is sent or received between two reads.
SLICE_BYTES = 16 << 10
ANSWER_SECONDS_MAX = 600
# A read as (place in the reader's memory, bytes, offset on the device).
FIRST_BLOCK = (0, 4096, 0)


@dataclass
class Stall:
    """The longest reads of one measurement, in microseconds."""

    busy_us: float
    # The machine's own noise: the longest read in an equally long time afterwards, with nothing else to do.
    idle_us: float


class Exchange:
    """One request and its answer, on a socket that is never waited for."""

    def __init__(self, connection: socket.socket, request: bytes) -> None:
        connection.setblocking(False)
        self.connection = connection
        self.unsent = memoryview(request)
        self.answer = b""

    def advance(self) -> None:
        """Sends or receives one slice, if the socket is ready for that."""
        with suppress(BlockingIOError):
            if self.unsent:
                sent = self.connection.send(self.unsent[:SLICE_BYTES])
                self.unsent = self.unsent[sent:]
                return
            more = self.connection.recv(SLICE_BYTES)
            if not more:
                raise OSError(f"the target has hung up after: {self.answer!r}")
            self.answer += more


class StallMeter:
    """Times a target's requests. The target exports a bdev as "11", and has one reactor."""

    def __init__(self, server: Server, tail_seconds: float) -> None:
        self.server = server
        # A target may answer first and finish the work afterwards, so the reads go on for this long after an answer.
        self.tail_seconds = tail_seconds

    def during_s3(self, request: bytes, status: int) -> Stall:
        """Measures a signed request, which must be answered with this status."""
        with raw_s3.connect(self.server.target.address) as connection:
            stall, answer = self.during(Exchange(connection, request))
        if not answer.startswith(b"HTTP/1.1 %d " % status) or b"<Error>" in answer:
            raise OSError(f"the request has failed: {answer!r}")
        return stall

    def during_rpc(self, method: str, **params: object) -> Stall:
        request = json.dumps({"jsonrpc": "2.0", "id": 1, "method": method, "params": params})
        with socket.socket(socket.AF_UNIX) as connection:
            connection.connect(str(self.server.target.rpc_socket))
            stall, answer = self.during(Exchange(connection, request.encode()))
        if "error" in json.loads(answer):
            raise OSError(f"{method} has failed: {answer!r}")
        return stall

    def during(self, exchange: Exchange) -> tuple[Stall, bytes]:
        """Returns the stall, and the answer."""
        # A collection in the middle of a read would count as a stall.
        gc.disable()
        try:
            with Client(config_line(self.server.target.gusli_socket)) as reader:
                # The first reads register the reader's memory, and wake the reactor.
                longest_read(reader, seconds=0.2)
                began = time.monotonic()
                until_answer = longest_read_until_answer(reader, exchange)
                afterwards = longest_read(reader, self.tail_seconds)
                idle = longest_read(reader, seconds=time.monotonic() - began)
        finally:
            gc.enable()
        # The rest of the answer has come during the tail.
        exchange.advance()
        return Stall(busy_us=max(until_answer, afterwards) * 1e6, idle_us=idle * 1e6), exchange.answer


def timed_read(reader: Client) -> float:
    """Makes one read, and returns its seconds."""
    started = time.perf_counter()
    status = reader.run(READ, FIRST_BLOCK)
    seconds = time.perf_counter() - started
    if status != 0:
        raise OSError(-status, "a read failed")
    return seconds


def longest_read(reader: Client, seconds: float) -> float:
    end = time.monotonic() + seconds
    longest = 0.0
    while time.monotonic() < end:
        longest = max(longest, timed_read(reader))
    return longest


def longest_read_until_answer(reader: Client, exchange: Exchange) -> float:
    deadline = time.monotonic() + ANSWER_SECONDS_MAX
    longest = 0.0
    while not exchange.answer:
        if time.monotonic() > deadline:
            raise TimeoutError("the target has not answered")
        exchange.advance()
        longest = max(longest, timed_read(reader))
    return longest
