"""HTTP load on presigned URLs: wrk for small bodies, and threads that only move bytes for large ones."""

import itertools
import os
import socket
import subprocess
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import urlsplit

from .machine import KIB, MIB, find_number

SMALL_BYTES = 4 * KIB
LARGE_BYTES = 8 * MIB
LARGE_BODY = os.urandom(LARGE_BYTES)
# All connections read their bodies into this one buffer, so that it stays in the processor's cache.
DISCARD = memoryview(bytearray(256 * KIB))

# wrk goes round the paths. A PUT's body has SMALL_BYTES.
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


def path_and_query(url: str) -> str:
    end_of_host = url.index("/", len("http://"))
    return url[end_of_host:]


def small(method: str, urls: list[str], seconds: int, connections: int = 32) -> float:
    """Sends requests of 4 KiB to the URLs in turn, and returns how many are answered in a second."""
    paths = ",".join(f'"{path_and_query(url)}"' for url in urls)
    with tempfile.NamedTemporaryFile("w", suffix=".lua") as script:
        script.write(WRK_SCRIPT.format(method=method, paths=paths))
        script.flush()
        command = ["wrk", "-t1", f"-c{connections}", f"-d{seconds}s", "--timeout=30s", "-s", script.name, urls[0]]
        output = subprocess.check_output(command, text=True)
    if "Non-2xx" in output or "Socket errors" in output:
        raise OSError(f"requests to {urlsplit(urls[0]).netloc} failed: {output}")
    return find_number(r"Requests/sec:\s+([\d.]+)", output)


def read_message(connection: socket.socket) -> bytes:
    """Reads a request or a response, discards its body, and returns its head. At the connection's end that is empty."""
    received = b""
    while b"\r\n\r\n" not in received:
        more = connection.recv(4096)
        if not more:
            return b""
        received += more
    head, _, start_of_body = received.partition(b"\r\n\r\n")
    body_bytes = int(find_number(r"content-length: (\d+)", head.decode().lower()))
    bytes_left = body_bytes - len(start_of_body)
    while bytes_left > 0:
        count = connection.recv_into(DISCARD, min(bytes_left, len(DISCARD)))
        if count == 0:
            return b""
        bytes_left -= count
    return head


def large(method: str, urls: list[str], seconds: float, connections: int = 8) -> float:
    """Sends requests of 8 MiB to the URLs in turn, and returns the GB/s that they move."""
    server = urlsplit(urls[0])
    body = LARGE_BODY if method == "PUT" else b""
    next_urls = itertools.cycle(urls)
    began = time.monotonic()

    def exchange(connection: socket.socket) -> None:
        head = f"{method} {path_and_query(next(next_urls))} HTTP/1.1\r\n"
        head += f"host: {server.netloc}\r\ncontent-length: {len(body)}\r\n\r\n"
        connection.sendall(head.encode())
        connection.sendall(body)
        answer = read_message(connection)
        if not answer.startswith(b"HTTP/1.1 200"):
            raise OSError(f"a request to {server.netloc} failed: {answer!r}")

    def count_exchanges() -> int:
        count = 0
        with socket.create_connection((server.hostname, server.port or 80)) as connection:
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            while count == 0 or time.monotonic() - began <= seconds:
                exchange(connection)
                count += 1
        return count

    with ThreadPoolExecutor(connections) as pool:
        threads = [pool.submit(count_exchanges) for _ in range(connections)]
        exchanges = sum(thread.result() for thread in threads)
    return exchanges * LARGE_BYTES / (time.monotonic() - began) / 1e9


def serve_bare(listener: socket.socket, objects: int) -> None:
    """Runs the limit for large requests: a server that only copies between its sockets and memory. It never returns."""
    next_bodies = itertools.cycle([bytearray(LARGE_BODY) for _ in range(objects)])

    def serve_connection(connection: socket.socket) -> None:
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        while head := read_message(connection):
            body = next(next_bodies) if head.startswith(b"GET") else b""
            connection.sendall(b"HTTP/1.1 200 OK\r\ncontent-length: %d\r\n\r\n" % len(body))
            connection.sendall(body)

    with ThreadPoolExecutor(64) as pool:
        while True:
            connection, _address = listener.accept()
            pool.submit(serve_connection, connection)
