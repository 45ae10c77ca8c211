"""S3 requests written byte by byte, for what an SDK will not send."""

import hashlib
import hmac
import http.client
import re
import socket
import time
from typing import NamedTuple

from .target import SECRET

UNSIGNED = "UNSIGNED-PAYLOAD"
UNSIGNED_TRAILER = "STREAMING-UNSIGNED-PAYLOAD-TRAILER"
SIGNED_CHUNKS = "STREAMING-AWS4-HMAC-SHA256-PAYLOAD"
SIGNED_TRAILER = "STREAMING-AWS4-HMAC-SHA256-PAYLOAD-TRAILER"
# Socket options for a slow reader. With loopback's own segment size, the kernel would buffer megabytes for each.
NARROW = [(socket.SOL_SOCKET, socket.SO_RCVBUF, 16384), (socket.IPPROTO_TCP, socket.TCP_MAXSEG, 1400)]


def sha256(data):
    return hashlib.sha256(data).hexdigest()


def slices(data, size):
    return [data[at : at + size] for at in range(0, len(data), size)]


def http_chunked(data, size=5000):
    return b"".join(b"%x\r\n%b\r\n" % (len(piece), piece) for piece in [*slices(data, size), b""])


class Request:
    """A request that is signed as it is made. Headers that are added to it afterwards are not signed."""

    def __init__(self, method, uri, headers=None, payload=UNSIGNED, skew_seconds=0, user="main"):
        self.method = method
        self.uri = uri
        self.payload = payload
        self.date = time.strftime("%Y%m%dT%H%M%SZ", time.gmtime(time.time() + skew_seconds))
        self.scope = f"{self.date[:8]}/us-east-1/s3/aws4_request"
        self.key = f"AWS4{SECRET}".encode()
        for step in self.scope.split("/"):
            self.key = hmac.digest(self.key, step.encode(), "sha256")

        self.headers = {"host": "127.0.0.1", "x-amz-date": self.date, "x-amz-content-sha256": payload} | (headers or {})
        path, _, query = uri.partition("?")
        query = "&".join(sorted(pair if "=" in pair else f"{pair}=" for pair in query.split("&") if pair))
        names = ";".join(sorted(self.headers))
        lines = [f"{name}:{value}" for name, value in sorted(self.headers.items())]
        canonical_request = "\n".join([method, path, query, *lines, "", names, payload])
        self.sign("AWS4-HMAC-SHA256", sha256(canonical_request.encode()))
        self.headers["authorization"] = (
            f"AWS4-HMAC-SHA256 Credential={user}/{self.scope}, SignedHeaders={names}, Signature={self.signature}"
        )

    def sign(self, kind, *lines):
        """Makes the next signature of the chain that starts with the request's own."""
        string_to_sign = "\n".join([kind, self.date, self.scope, *lines])
        self.signature = hmac.digest(self.key, string_to_sign.encode(), "sha256").hex()
        return self.signature

    def head(self, length=None):
        headers = self.headers | ({} if length is None else {"content-length": length})
        lines = [f"{self.method} {self.uri} HTTP/1.1", *(f"{name}: {value}" for name, value in headers.items())]
        return "\r\n".join([*lines, "", ""]).encode()

    def with_body(self, body=b""):
        return self.head(len(body)) + body

    def with_http_chunks(self, body):
        self.headers["transfer-encoding"] = "chunked"
        return self.head() + http_chunked(body)

    def aws_chunked(self, data, trailer=None, size=8192):
        """The data in the aws-chunked encoding, signed if the request's payload mode says so."""
        is_signed = self.payload != UNSIGNED_TRAILER
        lines = []
        for chunk in [*slices(data, size), b""]:
            header = f"{len(chunk):x}"
            if is_signed:
                signature = self.sign("AWS4-HMAC-SHA256-PAYLOAD", self.signature, sha256(b""), sha256(chunk))
                header += f";chunk-signature={signature}"
            lines.append(header.encode())
            if chunk:
                lines.append(chunk)
        if trailer:
            lines.append(trailer.encode())
        if trailer and is_signed:
            signature = self.sign("AWS4-HMAC-SHA256-TRAILER", self.signature, sha256(f"{trailer}\n".encode()))
            lines.append(f"x-amz-trailer-signature:{signature}".encode())
        return b"\r\n".join([*lines, b"", b""])


class Response(NamedTuple):
    status: int
    headers: http.client.HTTPMessage
    body: bytes

    @property
    def outcome(self):
        """S3's error code, or else the status."""
        found = self.status >= 400 and re.search(rb"<Code>(\w+)</Code>", self.body)
        return found[1].decode() if found else self.status


def connect(address, options=()):
    host, port = address.split(":")
    connection = socket.socket()
    for option in options:
        connection.setsockopt(*option)
    connection.settimeout(120)
    connection.connect((host, int(port)))
    return connection


def crowd(address, count, data, options=NARROW):
    """Opens many connections, and sends the same bytes on each."""
    connections = []
    for _ in range(count):
        connections.append(connect(address, options))
        connections[-1].sendall(data)
    return connections


def receive(connection, method=None):
    response = http.client.HTTPResponse(connection, method=method)
    response.begin()
    return Response(response.status, response.headers, response.read())


def exchange(target, data):
    with connect(target.address) as connection:
        connection.sendall(data)
        return receive(connection)


def outcome(target, method, uri, headers=None, body=b"", **options):
    return exchange(target, Request(method, uri, headers, **options).with_body(body)).outcome
