"""HTTP load on presigned URLs: wrk for small bodies, and threads that only move bytes for large ones."""

import itertools
import os
import socket
import subprocess
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import urlsplit

from .run import MIB, number

LARGE = 8 * MIB
BODY = os.urandom(LARGE)
# All connections read into it, so that it stays in the cache.
SINK = memoryview(bytearray(256 << 10))

WRK_SCRIPT = """
local requests, index = {{}}, 0
local body = "{method}" == "PUT" and string.rep("kantele!", 512) or nil
function init()
  for _, path in ipairs({{{paths}}}) do
    table.insert(requests, wrk.format("{method}", path, nil, body))
  end
end
function request() index = index % #requests + 1; return requests[index] end
"""


def path_of(url: str) -> str:
    return url[url.index("/", len("http://")) :]


def small(method: str, urls: list[str], seconds: int, connections: int = 32) -> float:
    """Requests a second, of 4 KiB each."""
    with tempfile.NamedTemporaryFile("w", suffix=".lua") as script:
        script.write(WRK_SCRIPT.format(method=method, paths=",".join(f'"{path_of(url)}"' for url in urls)))
        script.flush()
        command = ["wrk", "-t1", f"-c{connections}", f"-d{seconds}s", "--timeout=30s", "-s", script.name, urls[0]]
        output = subprocess.check_output(command, text=True)
    if "Non-2xx" in output or "Socket errors" in output:
        raise OSError(f"requests to {urlsplit(urls[0]).netloc} failed: {output}")
    return number(r"Requests/sec:\s+([\d.]+)", output)


def read_message(connection: socket.socket) -> bytes:
    """Returns its head, which is empty at the connection's end, and discards its body."""
    received = b""
    while b"\r\n\r\n" not in received:
        if not (more := connection.recv(4096)):
            return b""
        received += more
    head, _, start = received.partition(b"\r\n\r\n")
    left = int(number(r"content-length: (\d+)", head.decode().lower())) - len(start)
    while left > 0:
        left -= connection.recv_into(SINK, min(left, len(SINK))) or left
    return head


def large(method: str, urls: list[str], seconds: float, connections: int = 8) -> float:
    """GB/s, in requests of 8 MiB."""
    server, started, turns = urlsplit(urls[0]), time.monotonic(), itertools.cycle(urls)
    body = BODY if method == "PUT" else b""

    def converse(_: int) -> int:
        with socket.create_connection((server.hostname, server.port or 80)) as connection:
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            for count in itertools.count(1):
                head = f"{method} {path_of(next(turns))} HTTP/1.1\r\nhost: {server.netloc}\r\n"
                connection.sendall(f"{head}content-length: {len(body)}\r\n\r\n".encode())
                connection.sendall(body)
                if not (answer := read_message(connection)).startswith(b"HTTP/1.1 200"):
                    raise OSError(f"a request to {server.netloc} failed: {answer!r}")
                if time.monotonic() - started > seconds:
                    return count
        raise AssertionError

    with ThreadPoolExecutor(connections) as pool:
        return sum(pool.map(converse, range(connections))) * LARGE / (time.monotonic() - started) / 1e9


def serve_bare(listener: socket.socket, objects: int) -> None:
    """The limit: a server that only copies between its sockets and memory."""
    bodies = itertools.cycle([bytearray(BODY) for _ in range(objects)])

    def converse(connection: socket.socket) -> None:
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        while head := read_message(connection):
            body = next(bodies) if head.startswith(b"GET") else b""
            connection.sendall(b"HTTP/1.1 200 OK\r\ncontent-length: %d\r\n\r\n" % len(body))
            connection.sendall(body)

    with ThreadPoolExecutor(64) as pool:
        while True:
            pool.submit(converse, listener.accept()[0])
