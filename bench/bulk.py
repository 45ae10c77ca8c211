"""Setting up millions of objects or parts quickly. An SDK takes far longer for a request than the target does."""

import fcntl
import itertools
import os
import re
import socket
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager

from harness import raw_s3

from .server import Server

# Requests on different connections share their commits.
CONNECTIONS = 32
# The requests that are sent on a connection before its answers are read.
BATCH = 64
END_OF_HEAD = b"\r\n\r\n"


def signed(method: str, uri: str, body: bytes = b"", headers: dict[str, str] | None = None) -> bytes:
    """A whole request of the user "main", as it goes on the wire."""
    return bytes(raw_s3.Request(method, uri, headers).with_body(body))


def put_head(uri: str, body_bytes: int) -> bytes:
    """The head of a PUT, which goes with any body of that size."""
    return bytes(raw_s3.Request("PUT", uri).head(body_bytes))


def send_one(server: Server, request: bytes) -> bytes:
    """Sends a request that must succeed, and returns the body of its answer."""
    response = raw_s3.exchange(server.target, request)
    if response.status != 200:
        raise OSError(f"a request failed: {response.status} {response.body!r}")
    return bytes(response.body)


def create_upload(server: Server, uri: str) -> str:
    """Begins a multipart upload, and returns the URI of requests about it."""
    document = send_one(server, signed("POST", f"{uri}?uploads")).decode()
    (upload_id,) = re.findall("<UploadId>(.*)</UploadId>", document)
    return f"{uri}?uploadId={upload_id}"


def read_answers(connection: socket.socket, count: int) -> bytes:
    """Reads so many answers to PUTs, which must all be successes, and so have no bodies."""
    received = b""
    while received.count(END_OF_HEAD) < count:
        more = connection.recv(1 << 16)
        if not more:
            break
        received += more
    if received.count(b"HTTP/1.1 200 ") != count:
        raise OSError(f"not all of {count} PUTs have succeeded: {received[-2000:]!r}")
    return received


def put_all(server: Server, requests: Iterable[bytes]) -> bytes:
    """Sends PUTs in batches, on several connections. Returns the heads of the last batch's answers."""
    unsent = iter(requests)
    address = server.target.address
    last_answers = b""
    with ExitStack() as stack:
        connections = [stack.enter_context(raw_s3.connect(address)) for _ in range(CONNECTIONS)]
        # The number of requests on each connection whose answers have not been read.
        awaited = dict.fromkeys(connections, 0)
        # Each connection gets its next batch as soon as its last one is done, so the target always has work.
        for connection in itertools.cycle(connections):
            if awaited[connection]:
                last_answers = read_answers(connection, awaited[connection])
            batch = list(itertools.islice(unsent, BATCH))
            connection.sendall(b"".join(batch))
            awaited[connection] = len(batch)
            if not any(awaited.values()):
                break
    return last_answers


@contextmanager
def shm_token(server: Server, size: int) -> Iterator[dict[str, str]]:
    """Hands a window of zeros to the target, as docs/one-copy.md describes, and yields the header that names it."""
    descriptor = os.memfd_create("bench", os.MFD_ALLOW_SEALING)
    with open(descriptor, "wb", buffering=0) as memory, socket.socket(socket.AF_UNIX) as connection:
        memory.write(bytes(size))
        fcntl.fcntl(descriptor, fcntl.F_ADD_SEALS, fcntl.F_SEAL_SHRINK)
        connection.connect(str(server.folder / "s3.sock"))
        greeting = b"KANTSHM1" + b"main".ljust(128, b"\0")
        socket.send_fds(connection, [greeting], [descriptor])
        grant_id = connection.recv(256).decode().strip()
        yield {"x-amz-rdma-token": f"shm:{grant_id}:{0:016x}:{size:016x}"}
