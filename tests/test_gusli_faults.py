"""A client that misbehaves loses its own session, and nothing else."""

import contextlib
import errno
import fcntl
import os
import resource
import socket
from pathlib import Path

import pytest
from harness import aio, call, delayed, export, malloc, random_bytes, wait_until
from harness import gusli_wire as wire
from harness.gusli import (
    READ,
    WRITE,
    Client,
    config_line,
    counts,
    healthy_client,
    other_process,
    sessions,
)
from harness.gusli_wire import BLOCK, Wire, hello, message, registration
from harness.target import MIB


@pytest.fixture
def target(launch):
    return launch(malloc("Ram"), export("Ram"))


def client_mappings(target):
    lines = Path(f"/proc/{target.process.pid}/maps").read_text().splitlines()
    return [
        line for line in lines if any(name in line for name in ("/dev/shm/kt.", "/dev/shm/kgs.", "memfd:kantele-gusli"))
    ]


@pytest.mark.parametrize("stock", [False, True])
def test_killed_with_io_in_flight(launch, stock):
    target = launch(malloc("Ram"), export("Ram"), *delayed("Slow", 500_000), export("Slow", id="slow"))

    def client(report):
        own = Client(config_line(target.gusli_socket, "slow"), stock=stock)
        for block in range(400):
            own.submit(block % 2, (block * BLOCK, BLOCK, block * BLOCK))
        wait_until(lambda: own.poll(0) or counts(target, "slow")["direct_bytes"] > 0, "the first I/O")
        report(None)

    with healthy_client(target), other_process(client):
        assert len(sessions(target)) == 2
    wait_until(lambda: client_mappings(target) == [], "the unmapping")
    with Client(config_line(target.gusli_socket), stock=True) as next_client:
        next_client.round_trip()


def test_holding_a_lock_or_never_reading(target):
    with healthy_client(target), contextlib.ExitStack() as stack:
        submitting, completing, deaf = (stack.enter_context(Wire(target.gusli_socket)).open() for _ in range(3))
        submitting.lock(wire.SUBMISSION_LOCK)
        submitting.ring.bytes[wire.SUBMISSION_LOCK + 12] = 1
        completing.lock(wire.COMPLETION_LOCK)
        completing.submit("R", completing.buffer.address)
        with pytest.raises(OSError) as end:
            while True:
                deaf.socket.sendall(message(wire.LOG) * 64)
        assert end.value.errno in (errno.EPIPE, errno.ECONNRESET)
        assert submitting.receive() is None and completing.receive() is None
    assert target.log.count("held a ring's lock") == 2 and "does not read its socket" in target.log
    assert target.log.count("says") <= 32


def test_random_bytes_in_rings_and_on_sockets(launch):
    target = launch(malloc("Ram"), export("Ram"), malloc("Scratch"), export("Scratch", id="12"))
    with healthy_client(target):
        for seed in range(20):
            with Wire(target.gusli_socket).open("12") as client:
                cursors = client.lock(wire.SUBMISSION_LOCK)
                entries = bytearray(random_bytes(512 * 56, seed))
                entries[28::56] = (b"RW0" * 171)[:512]
                client.ring.bytes[8 : wire.SUBMISSION_LOCK] = entries
                client.unlock(wire.SUBMISSION_LOCK, 511, cursors[1], 511)
                assert {client.completion() for _ in range(511)} >= {wire.BAD_PARAMETERS} and client.round_trips()

                client.lock(wire.SUBMISSION_LOCK)
                client.ring.bytes[: wire.SUBMISSION_LOCK] = random_bytes(wire.SUBMISSION_LOCK, seed)
                client.unlock(wire.SUBMISSION_LOCK, 1000 + seed, seed, 77)
                assert client.receive() is None
            with Wire(target.gusli_socket).open("12") as client, contextlib.suppress(ConnectionError):
                client.socket.sendall(random_bytes(6400, seed))
                client.socket.shutdown(socket.SHUT_WR)
                while client.receive():
                    pass
    assert target.log.count("the ring is corrupt") == 20


def extended_ring(client, contents):
    """Passes a ring of the extension, and returns its file."""
    assert client.ask(hello(offer=b"KNT1"))[58:60] == b"1K"
    file = os.memfd_create("ring", os.MFD_ALLOW_SEALING)
    os.write(file, contents)
    socket.send_fds(client.socket, [registration(wire.REGISTER, "ring", 0, len(contents), 0xFFFF)], [file])
    return open(file, "r+b", buffering=0)


def test_bad_rings_and_files_of_the_extension(target):
    good = b"KANTRNG1".ljust(8 * BLOCK, b"\0")
    with healthy_client(target):
        for contents in (good[:BLOCK], bytes(len(good)), good[:8] + random_bytes(len(good))):
            with Wire(target.gusli_socket) as client, extended_ring(client, contents):
                while client.receive():
                    pass
        with Wire(target.gusli_socket) as client, extended_ring(client, good) as ring:
            assert client.receive()[0] == wire.REGISTER + 1
            reader, writer = os.pipe()
            huge = os.memfd_create("huge", os.MFD_ALLOW_SEALING)
            os.truncate(huge, 1 << 44)
            fcntl.fcntl(huge, fcntl.F_ADD_SEALS, fcntl.F_SEAL_SHRINK)
            # The last is one block short of 16 TiB, and with the rings is over a process's share.
            for file, size in [(reader, BLOCK), (ring.fileno(), MIB), (huge, (1 << 44) - BLOCK)]:
                socket.send_fds(client.socket, [registration(wire.REGISTER, "data", BLOCK, size, 1)], [file])
                assert client.receive()[1][40:44] != bytes(4)
            # The kernel would round this mapping up to whole huge pages.
            huge_pages = os.memfd_create("pages", os.MFD_HUGETLB)
            os.truncate(huge_pages, 4 * MIB)
            socket.send_fds(
                client.socket, [registration(wire.REGISTER, "pages", BLOCK, 2 * MIB + BLOCK, 1)], [huge_pages]
            )
            assert client.receive()[1][40:44] != bytes(4) and '"pages" will fail: it is not a file in ord' in target.log
            for file in (reader, writer, huge, huge_pages):
                os.close(file)
            ring.truncate(0)
            assert client.receive() is None


def shrinks_its_files(target):
    for letter in "RW":
        with Wire(target.gusli_socket).open() as client:
            assert client.round_trips()
            os.truncate(client.buffer.path, 0)
            assert client.run(letter, client.buffer.address, 16 * BLOCK) in (wire.PERMANENT, None)
            assert client.receive() is None
    with Wire(target.gusli_socket).open() as client:
        os.truncate(client.ring.path, 0)
        assert client.receive() is None


@pytest.mark.parametrize("kind", ["malloc", "aio"])
def test_shrinking_a_file(launch, folder, kind):
    target = launch(malloc("Disk") if kind == "malloc" else aio(folder, "Disk"), export("Disk"))
    with healthy_client(target):
        shrinks_its_files(target)


def test_shrinking_a_file_over_nvme_tcp(launch):
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = {"trtype": "tcp", "adrfam": "ipv4", "traddr": "127.0.0.1", "trsvcid": str(free.getsockname()[1])}
    nqn = "nqn.2016-06.io.spdk:gusli"
    launch(
        malloc("Ram"),
        call("nvmf_create_transport", trtype="tcp"),
        call("nvmf_create_subsystem", nqn=nqn, allow_any_host=True),
        call("nvmf_subsystem_add_ns", nqn=nqn, namespace={"bdev_name": "Ram"}),
        call("nvmf_subsystem_add_listener", nqn=nqn, listen_address=address),
        name="remote",
    )
    target = launch(call("bdev_nvme_attach_controller", name="Far", subnqn=nqn, **address), export("Farn1"))
    for stock, path in [(False, "direct_bytes"), (True, "bounced_bytes")]:
        with Client(config_line(target.gusli_socket), stock=stock) as client:
            client.round_trip()
        assert counts(target)[path] == 2 * MIB
    with healthy_client(target):
        shrinks_its_files(target)


def test_one_process_cannot_take_every_connection(target):
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)

    def greedy(report):
        held = [Wire(target.gusli_socket) for _ in range(1025)]
        report(held[-1].receive())

    with other_process(greedy) as last, Client(config_line(target.gusli_socket)) as client:
        assert last is None
        client.round_trip()


def test_a_client_that_stalls_in_its_turn_only_delays_the_next(target):
    def stalling(report):
        client = Wire(target.gusli_socket)
        report(client.ask(hello()))

    with other_process(stalling), Wire(target.gusli_socket).open() as client:
        assert client.round_trips()


def test_a_thousand_sessions_leak_nothing(target):
    process = Path(f"/proc/{target.process.pid}")

    def footprint_after(rounds):
        for index in range(rounds):
            with Client(config_line(target.gusli_socket), size=16 * BLOCK, stock=index % 2) as client:
                for block in range(16):
                    client.submit(WRITE if block % 2 else READ, (block * BLOCK, BLOCK, 0), (0, BLOCK, BLOCK))
                assert client.statuses() == [0] * 16
            with Wire(target.gusli_socket).open() as abrupt:
                abrupt.submit("R", abrupt.buffer.address)
        wait_until(lambda: sessions(target) == [] and client_mappings(target) == [], "the last unmapping")
        status = dict(line.split(":") for line in (process / "status").read_text().splitlines())
        descriptors = list((process / "fd").iterdir())
        return len(descriptors), len((process / "maps").read_text().splitlines()), int(status["RssAnon"].split()[0])

    before, after = footprint_after(50), footprint_after(500)
    # The RPC server may not have closed its last connection yet.
    assert after[0] <= before[0] + 1 and after[1] <= before[1] + 2 and after[2] - before[2] < 256, (before, after)
