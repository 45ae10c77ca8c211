"""Batches and the fence on the wire, written from docs/batches.md and docs/one-copy.md."""

import fcntl
import hashlib
import mmap
import os
import random
import re
import socket
import struct
import subprocess
import threading
from pathlib import Path

import pytest
from harness import SECRET, aio, call, delayed, malloc, random_bytes, s3_service, wait_until
from harness.target import MIB
from harness.tokens import HEADER, SharedWindow, receive, request, send

VALUE = random_bytes(MIB)


def text(value):
    return struct.pack("<H", len(value)) + value


def pieces(*spans):
    return struct.pack("<H", len(spans)) + b"".join(struct.pack("<HQQ", *span) for span in spans)


def get_entry(key, *spans):
    return text(key) + struct.pack("<Q", 0) + text(b"") + pieces(*spans)


def put_entry(key, *spans, checksum=None):
    return text(key) + (b"\0" if checksum is None else struct.pack("<BQ", 1, checksum)) + pieces(*spans)


def send_batch(target, kind, entries, windows=(), values=b"", user="main", **changes):
    tokens = [b"\0" + text(window.token()[HEADER].encode()) for window in windows]
    manifest = struct.pack("<H", len(tokens)) + b"".join([*tokens, *entries])
    query = {"kantele-batch": kind, "keys": len(entries), "manifest-bytes": len(manifest)}
    query["manifest-sha256"] = hashlib.sha256(manifest).hexdigest()
    query |= {name.replace("_", "-"): value for name, value in changes.items()}
    uri = "/bucket?" + "&".join(f"{name}={value}" for name, value in query.items())
    return send(target.address, "POST", uri, body=manifest + values, user=user)


def batch(*arguments, **options):
    """The response, with its `outcomes`: a byte count, None, or an error's code. `rest` is what follows them."""
    response = receive(send_batch(*arguments, **options))
    length = int(response.getheader("x-kantele-outcome-bytes", 0))
    unread, response.rest, response.outcomes = response.body[:length], response.body[length:], []

    def take(count):
        nonlocal unread
        taken, unread = unread[:count], unread[count:]
        return taken

    def take_text():
        return take(int.from_bytes(take(2), "little")).decode()

    while unread:
        match take(1):
            case b"\0":
                (_, moved), _, _ = struct.unpack("<QQ", take(16)), take_text(), take_text()
                response.outcomes.append(moved)
            case b"\1":
                response.outcomes.append(None)
            case _:
                _, code, _ = take(2), take_text(), take_text()
                response.outcomes.append(code)
    return response


class Pool(SharedWindow):
    """An unsealed memfd, handed over with a fence."""

    def __init__(self, target, size=MIB):
        super().__init__(target.folder / "s3.sock", size, seals=0)

    def hand_over(self):
        fence = os.memfd_create("fence", os.MFD_ALLOW_SEALING)
        os.ftruncate(fence, 8)
        fcntl.fcntl(fence, fcntl.F_ADD_SEALS, fcntl.F_SEAL_SHRINK)
        self.fence = memoryview(mmap.mmap(fence, 8)).cast("I")
        self.connection = socket.socket(socket.AF_UNIX)
        self.connection.connect(str(self.socket_path))
        socket.send_fds(self.connection, [b"KANTSHM2main".ljust(136, b"\0")], [self.file.fileno(), fence])
        os.close(fence)
        self.answer = self.connection.recv(256).decode().strip()


def start(launch, *bdevs, name="Disk"):
    bucket = call("s3_set_bucket", bucket="bucket", owner="main")
    target = launch(*bdevs, *s3_service(name), call("s3_add_shm_listener", socket="s3.sock"), bucket)
    assert request(target.address, "PUT", "/bucket/value", body=VALUE).status == 200
    return target


@pytest.fixture
def target(launch):
    return start(launch, malloc("Disk"))


def stored(target, key):
    response = request(target.address, "GET", f"/bucket/{key}")
    return response.code or response.body


def test_values_travel_in_the_bodies(target):
    # This is the published check value of CRC64NVME.
    entries = [put_entry(key, (0, 0, 9), checksum=0xAE8B14860A799888) for key in (b"good", b"spoilt", b"\xff", b"last")]
    response = batch(target, "put", entries, values=b"123456789" + b"123456780" + b"123456789" * 2)
    assert response.outcomes == [9, "BadDigest", "InvalidArgument", 9]

    response = batch(target, "get", [get_entry(key, (0, 0, 2), (0, 0, 3)) for key in (b"good", b"spoilt", b"value")])
    assert response.outcomes == [5, None, 5]
    assert response.rest == b"12345" + VALUE[:5] + b"\0\0"


def test_a_batch_that_is_malformed_or_past_a_limit_does_nothing(target):
    entry = put_entry(b"new", (0, 0, 1))
    refusals = [
        ([entry], {"keys": 10_001}, "keys may be 10000"),
        ([entry], {"manifest_bytes": 16 * MIB + 1}, "may be 16777216"),
        ([entry], {"manifest_sha256": "0" * 64}, "does not match"),
        ([entry], {"kantele_batch": "swap"}, "must be lookup"),
        ([entry], {"keys": 2}, "middle of a field"),
        ([entry, entry], {"keys": 1}, "after its last key"),
        ([entry, put_entry(b"more", *[(0, 0, 0)] * 1025)], {}, "more than 1024 pieces"),
        ([entry, entry], {}, "shorter than the batch says"),
        ([entry, put_entry(b"huge", (0, 0, 2**64 - 1), (0, 0, 2))], {}, "shorter than the batch says"),
        ([put_entry(b"new")], {}, "longer than the batch says"),
    ]
    for entries, changes, words in refusals:
        response = batch(target, "put", entries, values=b"x", **changes)
        assert response.status == 400
        assert words in response.body.decode().replace("&apos;", "'")
    assert stored(target, "new") == "NoSuchKey"


def test_signed_batches_of_any_numbers_get_an_answer(target, closing):
    pool = closing(Pool(target))
    generator = random.Random(16)
    numbers = [*[0, 1, 4096, 65_536, 70_000] * 4, MIB - 1, MIB, MIB + 1, 2**32, 2**63, 2**64 - 1]

    def any_entry(kind):
        key = generator.choice([b"value", b"value", b"other", b"", b"\xff", b"k" * 1025])
        spans = [
            (generator.choice([0, 0, 0, 1]), *generator.choices(numbers, k=2)) for _ in range(generator.randint(0, 3))
        ]
        if kind == "get":
            return text(key) + struct.pack("<Q", generator.choice(numbers)) + text(b"") + pieces(*spans)
        return put_entry(key, *spans, checksum=generator.choice([None, 0])) if kind == "put" else text(key)

    served = 0
    for _ in range(500):
        kind = generator.choice(["get", "get", "put", "put", "lookup"])
        entries = [any_entry(kind) for _ in range(generator.randint(0, 4))]
        response = batch(target, kind, entries, generator.choice([[], [pool], [pool]]))
        assert response.status in (200, 400)
        if response.status == 200:
            assert len(response.outcomes) == len(entries)
            served += any(isinstance(outcome, int) and outcome > 0 for outcome in response.outcomes)
    assert served > 10, "too few batches got as far as moving bytes"
    assert pool.fence[1] == 0


def test_a_batch_needs_the_access_of_its_kind_and_its_own_memory(target, closing):
    target.rpc("s3_add_user", name="guest", access_key="guest", secret_key=SECRET)
    entries = {
        "lookup": text(b"value"),
        "get": get_entry(b"value"),
        "put": put_entry(b"value"),
        "delete": text(b"value"),
    }

    def statuses():
        return [batch(target, kind, [entry], user="guest").status for kind, entry in entries.items()]

    assert statuses() == [403] * 4
    target.rpc("s3_add_grant", user="guest", bucket="bucket", access="read")
    assert statuses() == [200, 200, 403, 403]
    pool = closing(Pool(target))
    response = batch(target, "get", [get_entry(b"value", (0, 0, MIB))], [pool], user="guest")
    assert (response.status, response.getheader("x-kantele-rdma-declined")[:10]) == (501, "no_session")
    assert stored(target, "value") == VALUE


def test_a_piece_outside_its_memory_fails_its_key_alone(target, closing):
    pool = closing(Pool(target))
    spans = [(0, MIB - 1, 2), (1, 0, 2), (0, 2**64 - 1, 2), (0, 7, 2)]
    expected = ["InvalidRDMAToken"] * 3 + [2]
    assert batch(target, "get", [get_entry(b"value", span) for span in spans], [pool]).outcomes == expected
    assert batch(target, "put", [put_entry(b"new", span) for span in spans], [pool]).outcomes == expected
    assert stored(target, "new") == VALUE[:2]


def test_a_closed_fence_keeps_the_target_out(target, closing):
    pool = closing(Pool(target))
    pool.fence[0] = 1
    assert batch(target, "get", [get_entry(b"value", (0, 0, MIB))], [pool]).status == 501
    assert pool.memory[:] == bytes(MIB)
    assert pool.fence[1] == 0


def test_an_upload_stores_nothing_once_its_fence_has_been_closed(launch, closing):
    target = start(launch, *delayed("Disk", 30_000))
    pool = closing(Pool(target, 32 * MIB))
    connection = send_batch(target, "put", [put_entry(b"value", (0, 0, 32 * MIB))], [pool])
    wait_until(lambda: pool.fence[1] == 1, "the transfer to begin")
    pool.fence[0] = 1
    assert receive(connection).code == "RDMATransferFailed"
    assert pool.fence[1] == 0
    assert stored(target, "value") == VALUE


@pytest.mark.parametrize("kind", ["get", "put"])
@pytest.mark.parametrize("bdev", ["malloc", "aio"])
def test_a_pool_that_shrinks_ends_its_own_transfers_and_nothing_else(launch, folder, closing, bdev, kind):
    target = start(launch, malloc("Disk") if bdev == "malloc" else aio(folder, "Disk", 64))
    shrunk, healthy = closing(Pool(target)), closing(Pool(target))
    entry = (get_entry if kind == "get" else put_entry)(b"value", (0, 0, MIB))
    os.ftruncate(shrunk.file.fileno(), MIB // 2)
    response = batch(target, kind, [entry], [shrunk])
    assert (response.code, b"has shrunk" in response.body) == ("RDMATransferFailed", True)
    os.ftruncate(shrunk.file.fileno(), MIB)
    assert batch(target, kind, [entry], [shrunk]).status == 501

    assert batch(target, "get", [get_entry(b"value", (0, 0, MIB))], [healthy]).outcomes == [MIB]
    assert healthy.memory[:] == VALUE
    # A newer SPDK logs the kernel's EFAULT itself. Kantele must not blame the device for it.
    own_errors = [line for line in target.log.splitlines() if "ERROR" in line and "bdev_aio.c" not in line]
    assert "Disk" not in "".join(own_errors)


def test_the_device_reads_straight_into_a_fenced_pool(launch, folder, closing):
    target = start(launch, aio(folder, "Disk", 64))
    pool = closing(Pool(target))
    trace = folder / "trace"
    command = ["strace", "-o", trace, "-e", "trace=io_submit", "-p", str(target.process.pid)]
    with subprocess.Popen(command, stderr=subprocess.PIPE) as tracer:
        tracer.stderr.readline()
        assert request(target.address, "GET", "/bucket/value", pool.token()).status == 200
        tracer.terminate()
    assert pool.memory[:] == VALUE
    maps = Path(f"/proc/{target.process.pid}/maps").read_text()
    start_address = int(re.search(r"^(\w+)-.*memfd:window", maps, re.MULTILINE)[1], 16)
    addresses = {int(address, 16) - start_address for address in re.findall(r"iov_base=(0x\w+)", trace.read_text())}
    assert set(range(0, MIB, MIB // 4)) <= addresses


def test_a_client_that_scribbles_on_its_window_cannot_evict_what_it_reads(target, closing):
    target.rpc("s3_set_bucket", bucket="bucket", cache=True)
    pool = closing(Pool(target))
    is_over = threading.Event()

    def scribble():
        while not is_over.is_set():
            pool.memory[:] = bytes(MIB)

    scribbler = threading.Thread(target=scribble)
    scribbler.start()
    try:
        assert batch(target, "get", [get_entry(b"value", (0, 0, MIB))] * 500, [pool]).outcomes == [MIB] * 500
    finally:
        is_over.set()
        scribbler.join()
    assert stored(target, "value") == VALUE
