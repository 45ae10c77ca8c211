"""Signed requests that carry tokens, and the memory that the tokens name. Only the standard library is imported."""

import fcntl
import http.client
import mmap
import os
import re
import socket
import subprocess
import tempfile

from .raw_s3 import UNSIGNED, Request
from .stand_ins import DC
from .target import PROGRAMS

HEADER = "x-amz-rdma-token"
DIAL_HEADER = "x-amz-rc-rdma-token"
NIXL_HEADER = "x-rdma-info"


def send(address, method, target, headers=(), body=b"", unsigned=(), user="main"):
    """Returns the connection, on which the response is still to be read."""
    payload = dict(headers).get("x-amz-content-sha256", UNSIGNED)
    signed = Request(method, target, dict(headers), payload, user=user).headers
    connection = http.client.HTTPConnection(address, timeout=120)
    connection.request(method, target, body, signed | dict(unsigned))
    return connection


def receive(connection):
    """The response, with its `body` and the `code` of its error."""
    response = connection.getresponse()
    response.body = response.read()
    response.code = element(response.body, "Code") if response.status >= 400 else None
    connection.close()
    return response


def request(*arguments, **options):
    return receive(send(*arguments, **options))


def element(document, name):
    found = re.search(f"<{name}>(.*?)</{name}>".encode(), document)
    return found and found[1].decode()


class SharedWindow:
    """A memfd that has been handed to the target."""

    def __init__(self, socket_path, size, user="main", seals=fcntl.F_SEAL_SHRINK):
        self.size = size
        self.socket_path = socket_path
        self.user = user
        self.file = os.fdopen(os.memfd_create("window", os.MFD_ALLOW_SEALING), "rb")
        os.ftruncate(self.file.fileno(), size)
        fcntl.fcntl(self.file, fcntl.F_ADD_SEALS, seals)
        self.memory = mmap.mmap(self.file.fileno(), size)
        self.hand_over()

    def hand_over(self):
        self.connection = socket.socket(socket.AF_UNIX)
        self.connection.connect(str(self.socket_path))
        greeting = (b"KANTSHM1" + self.user.encode()).ljust(136, b"\0")
        socket.send_fds(self.connection, [greeting], [self.file.fileno()])
        self.answer = self.connection.recv(256).decode().strip()

    def hand_over_anew(self):
        """Takes the memory back first, as kantele-client does after a decline."""
        self.connection.shutdown(socket.SHUT_WR)
        assert self.connection.recv(1) == b""
        self.connection.close()
        self.hand_over()

    def token(self, offset=0, size=None):
        return {HEADER: f"shm:{self.answer}:{offset:016x}:{self.size if size is None else size:016x}"}

    def close(self):
        self.connection.close()
        self.file.close()


class ProcessWindow:
    """Memory that another process has registered."""

    def __init__(self, size, device, ip, *dialect, variables=None):
        with tempfile.NamedTemporaryFile(dir="/dev/shm") as file:
            file.truncate(size)
            self.size = size
            self.memory = mmap.mmap(file.fileno(), size)
            command = [PROGRAMS / "examples/window", device, ip, file.name, *dialect]
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
            self.process = subprocess.Popen(command, env=os.environ | (variables or {}), text=True, **pipes)
            self.whole_token, self.record = self.process.stdout.readline().split()

    def close(self):
        self.process.kill()
        self.process.wait()


class DcWindow(ProcessWindow):
    """Its process has the DC stand-in, and its tokens are cuObject's."""

    def __init__(self, size, device="rxe0", ip="192.0.2.1"):
        super().__init__(size, device, ip, "dc", variables=DC)
        address, _, key, self.peer = self.whole_token.split(":", 3)
        self.key = int(key, 16)
        self.address = int(address, 16)

    def token(self, offset=0, size=None):
        size = self.size if size is None else size
        return {HEADER: f"{self.address + offset:016x}:{size:08x}:{self.key:08x}:{self.peer}"}


class RdmaWindow(ProcessWindow):
    """Its tokens are hipobj-rc-v3's, or with `shim_address` the shim's."""

    def __init__(self, size, shim_address=None, device="rxe0", ip="192.0.2.1"):
        super().__init__(size, device, ip)
        *self.listener, key, address, _ = self.whole_token.split(":")
        self.key = int(key, 16)
        self.address = int(address, 16)
        self.session = None
        if shim_address:
            paired = self.connect(shim_address)
            self.session = paired.headers["x-amz-rdma-session"]
            self.peer_record = paired.headers["x-amz-rdma-reply"].removeprefix("200:")
            print(self.peer_record, paired.headers["x-amz-rdma-psn"], file=self.process.stdin, flush=True)
            assert self.process.stdout.readline() == "paired\n"

    def connect(self, address):
        """Unsigned, as the shim sends it."""
        connection = http.client.HTTPConnection(address, timeout=120)
        connection.request("POST", "/.s3rdma-rc/connect", headers={HEADER: self.record, "x-amz-rdma-psn": "000001"})
        return receive(connection)

    def token(self, offset=0, size=None):
        address = self.address + offset
        size = self.size if size is None else size
        if self.session:
            return {HEADER: f"rc:{self.session}:{address:016x}:{size:08x}:{self.key:08x}"}
        return {DIAL_HEADER: f"{':'.join(self.listener)}:{self.key:08x}:{address:016x}:{size:016x}"}


def confirmed(response):
    """The status and the byte count of a response that says that the payload went by token, and else None."""
    assert response.status < 300, response.body
    if dialled := response.headers["x-amz-rc-rdma-reply"]:
        status, count = dialled.split(":")
        result = int(status), int(count, 16)
    elif response.headers["x-amz-rdma-reply"] not in (None, "501"):
        assert response.headers["x-amz-rdma-bytes"] == response.headers["x-amz-rdma-bytes-transferred"]
        result = int(response.headers["x-amz-rdma-reply"]), int(response.headers["x-amz-rdma-bytes"])
    else:
        return None
    assert (response.status, response.body, response.headers["content-length"]) == (result[0], b"", "0")
    return result
