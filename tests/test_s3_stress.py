"""Many connections and large bodies, in bounded memory."""

import hashlib
import resource
import socket
import ssl
import struct
from pathlib import Path

import pytest
from harness import aio, call, needs, random_bytes, s3_service, wait_until
from harness.raw_s3 import NARROW, Request, connect, crowd, outcome, receive
from harness.s3 import PART, Bucket, add_tls_listener, error_code, free_bytes, peak_mib
from harness.store import refused
from harness.target import MIB

RESET_ON_CLOSE = (socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))


@pytest.fixture
def start(folder, launch):
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)

    def start(*flags, **options):
        # No connection times out, however slow the machine.
        options = call("s3_set_options", idle_timeout_seconds=3600, **options)
        target = launch(aio(folder, "Disk", 6000), options, *s3_service("Disk"), flags=flags)
        return target, Bucket(target.s3())

    return start


def open_files(target):
    return len(list(Path(f"/proc/{target.process.pid}/fd").iterdir()))


@needs.plain_build
def test_5000_slow_and_vanishing_clients_starve_nobody_and_stay_within_the_budget(start):
    target, bucket = start(connection_memory_mib=1600)
    bucket.put("large", PART)
    address = target.address
    before = peak_mib(target)
    files = open_files(target)
    space = free_bytes(target)
    get = Request("GET", f"/{bucket.name}/large").head()
    put = Request("PUT", f"/{bucket.name}/slow").head(MIB)

    for data in [get, put + PART[:100_000], get[:50]]:
        for connection in crowd(address, 200, data, [*NARROW, RESET_ON_CLOSE]):
            connection.close()
    readers = crowd(address, 2000, get)
    writers = crowd(address, 2000, put + PART[:100_000])
    idle = crowd(address, 500, b"") + crowd(address, 500, get[:50])
    assert all(reader.recv(12, socket.MSG_PEEK | socket.MSG_WAITALL) == b"HTTP/1.1 200" for reader in readers)
    assert outcome(target, "PUT", f"/{bucket.name}/quick", body=PART) == 200
    assert bucket.get("quick") == PART
    bucket.delete_object(Key="quick")
    assert open_files(target) > 5000

    for reader, writer in zip(readers[::200], writers[::200], strict=True):
        assert receive(reader).body == PART
        writer.sendall(PART[100_000:MIB])
        assert receive(writer).status == 200
        assert bucket.get("slow") == PART[:MIB]
    print(f"5,000 connections took {peak_mib(target) - before:.0f} MiB")
    assert peak_mib(target) - before < 1600

    bucket.delete_object(Key="slow")
    for connection in readers + writers + idle:
        connection.close()
    wait_until(lambda: open_files(target) <= files and free_bytes(target) == space, "sockets and space to be let go")


@needs.plain_build
def test_connections_beyond_the_budget_are_told_to_slow_down_and_cost_nothing(start):
    target, bucket = start(connection_memory_mib=64)
    bucket.put("large", PART)
    address = target.address
    before = peak_mib(target)
    readers = crowd(address, 5000, Request("GET", f"/{bucket.name}/large").head())
    statuses = [reader.recv(12, socket.MSG_PEEK | socket.MSG_WAITALL)[-3:] for reader in readers]
    assert set(statuses) == {b"200", b"503"}
    assert error_code(target.s3().list_buckets) == "SlowDown"
    assert "connection_memory_mib" in refused(target.s3().list_buckets)[2]
    assert bucket.get("large") == PART, "a connection that was there is still served"
    print(f"{statuses.count(b'200')} connections were admitted, and took {peak_mib(target) - before:.0f} MiB")
    assert peak_mib(target) - before < 64
    for reader in readers:
        reader.close()
    wait_until(lambda: outcome(target, "GET", "/") == 200, "room for a connection")


def test_more_slow_tls_readers_than_io_buffers_starve_nobody_on_two_cores(start):
    target, bucket = start("-m", "0x3")
    bucket.put("large", PART)
    endpoint, certificate = add_tls_listener(target)
    context = ssl.create_default_context(cafile=certificate)
    readers = []
    for _ in range(600):
        reader = context.wrap_socket(connect(endpoint.removeprefix("https://"), NARROW), server_hostname="127.0.0.1")
        reader.sendall(Request("GET", f"/{bucket.name}/large").head())
        readers.append(reader)
    assert bucket.get("large") == PART
    assert all(receive(reader).body == PART for reader in readers[::99])
    for reader in readers:
        reader.close()


def test_more_copies_than_io_buffers_all_finish(start):
    target, bucket = start()
    bucket.put("source", PART[:MIB])
    copy = Request("PUT", f"/{bucket.name}/copy", {"x-amz-copy-source": f"{bucket.name}/source"}).with_body()
    connections = crowd(target.address, 400, copy[:-1])
    for connection in connections:
        connection.sendall(copy[-1:])
    assert {receive(connection).status for connection in connections} == {200}
    assert bucket.get("copy") == PART[:MIB]


@needs.plain_build
def test_a_signed_put_of_5_gib_takes_no_more_memory_than_one_of_50_mib(start):
    target, bucket = start(etag="fast")
    block = random_bytes(MIB)

    def sha256(mib):
        digest = hashlib.sha256()
        for _ in range(mib):
            digest.update(block)
        return digest.hexdigest()

    def peak_after_put(mib, digest):
        with connect(target.address) as connection:
            connection.sendall(Request("PUT", f"/{bucket.name}/key", payload=digest).head(mib * MIB))
            for _ in range(mib):
                connection.sendall(block)
            assert receive(connection).status == 200
        assert bucket.get("key", Range=f"bytes={(mib - 1) * MIB}-") == block
        return peak_mib(target)

    small, large = (peak_after_put(mib, sha256(mib)) for mib in (50, 5120))
    print(f"the peak was {small:.1f} MiB after 50 MiB, and {large:.1f} MiB after 5 GiB")
    # An upload keeps four bytes of checksum for each 64 KiB until it ends.
    assert large - small < 2
