"""A client that misbehaves loses its own session, and nothing else."""

import contextlib
import errno
import fcntl
import os
import resource
import socket
import struct
from pathlib import Path

import pytest
from harness import aio, call, delayed, export, malloc, needs, random_bytes, wait_until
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
from harness.gusli_wire import BLOCK, Wire, hello, is_accepted, message, registration
from harness.target import MIB


@pytest.fixture
def target(launch):
    return launch(malloc("Ram"), export("Ram"))


def client_mappings(target):
    """The lines of the target's memory map that show memory of the tests' clients."""
    names = ("/dev/shm/kt.", "/dev/shm/kgs.", "memfd:kantele-gusli")
    lines = Path(f"/proc/{target.process.pid}/maps").read_text().splitlines()
    return [line for line in lines if any(name in line for name in names)]


@pytest.mark.parametrize("stock", [False, True])
def test_killed_with_io_in_flight(launch, stock):
    target = launch(malloc("Ram"), export("Ram"), *delayed("Slow", 500_000), export("Slow", id="slow"))

    def client(report):
        own = Client(config_line(target.gusli_socket, "slow"), stock=stock)
        for block in range(400):
            own.submit(WRITE if block % 2 else READ, (block * BLOCK, BLOCK, block * BLOCK))

        def has_started():
            # The client registers its memory, and submits, only while it is polled.
            own.poll(0)
            return counts(target, "slow")["bounced_bytes"] > 0

        wait_until(has_started, "the first I/O")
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
        # The target needs this lock only when the ring's count says that there is a submission.
        submitting.ring.bytes[wire.SUBMISSION_LOCK + 12] = 1
        completing.lock(wire.COMPLETION_LOCK)
        completing.submit("R", completing.buffer.address)
        with pytest.raises(OSError) as end:
            while True:
                deaf.socket.sendall(message(wire.LOG) * 64)
        assert end.value.errno in (errno.EPIPE, errno.ECONNRESET)
        assert submitting.receive() is None
        assert completing.receive() is None
    assert target.log.count("held a ring's lock") == 2
    assert "does not read its socket" in target.log
    assert 0 < target.log.count("says") <= 32


def submits_random_entries(client, seed):
    """Fills the ring with reads, writes and no-ops of random ranges. Each fails alone, but for the no-ops."""
    entries = bytearray(random_bytes(wire.SLOTS * wire.SUBMISSION_BYTES, seed))
    expected = []
    for slot in range(wire.SLOTS - 1):
        start = slot * wire.SUBMISSION_BYTES
        letter = "RW0"[slot % 3]
        entries[start + 28] = ord(letter)
        (size,) = struct.unpack_from("<Q", entries, start + 8)
        expected.append(min(size, 2**63 - 1) if letter == "0" else wire.BAD_PARAMETERS)
    _, tail, _ = client.lock(wire.SUBMISSION_LOCK)
    client.ring.bytes[wire.SUBMISSIONS : wire.SUBMISSION_LOCK] = entries
    client.unlock(wire.SUBMISSION_LOCK, head=511, tail=tail, count=511)
    assert [client.completion() for _ in expected] == expected
    assert client.round_trips()


def corrupts_its_cursors(client, seed):
    client.lock(wire.SUBMISSION_LOCK)
    client.ring.bytes[: wire.SUBMISSION_LOCK] = random_bytes(wire.SUBMISSION_LOCK, seed)
    client.unlock(wire.SUBMISSION_LOCK, head=1000 + seed, tail=seed, count=77)
    assert client.receive() is None


def sends_random_messages(client, seed):
    """Returns when the target has closed the connection, which it may do before it has read them all."""
    with contextlib.suppress(BrokenPipeError, ConnectionResetError):
        client.socket.sendall(random_bytes(100 * wire.MESSAGE_BYTES, seed))
        client.socket.shutdown(socket.SHUT_WR)
    replies = (wire.REGISTER + 1, wire.UNREGISTER + 1, wire.CLOSE + 1, wire.DIE + 1, wire.LOG + 1, wire.UNKNOWN_REPLY)
    for number, _ in iter(client.receive, None):
        assert number in replies


def test_random_bytes_in_rings_and_on_sockets(launch):
    target = launch(malloc("Ram"), export("Ram"), malloc("Scratch"), export("Scratch", id="12"))
    with healthy_client(target):
        for seed in range(20):
            with Wire(target.gusli_socket).open("12") as client:
                submits_random_entries(client, seed)
                corrupts_its_cursors(client, seed)
            with Wire(target.gusli_socket).open("12") as client:
                sends_random_messages(client, seed)
    assert target.log.count("the ring is corrupt") == 20


EXTENDED_RING = b"KANTRNG1".ljust(8 * BLOCK, b"\0")


def extended_ring(client, contents):
    """Says hello with the extension's offer, passes a ring, and returns the ring's file."""
    assert client.ask(hello(offer=b"KNT1"))[58:60] == b"1K"
    file = os.memfd_create("ring", os.MFD_ALLOW_SEALING)
    os.write(file, contents)
    socket.send_fds(client.socket, [registration(wire.REGISTER, "ring", 0, len(contents), wire.RING_INDEX)], [file])
    return open(file, "r+b", buffering=0)


def test_bad_rings_of_the_extension(target):
    too_short = EXTENDED_RING[:BLOCK]
    zeros = bytes(len(EXTENDED_RING))
    random_counts = EXTENDED_RING[:8] + random_bytes(len(EXTENDED_RING))
    # A ring's counts are looked at only after its registration has been answered.
    cases = [
        (too_short, [], "it has 4096 bytes"),
        (zeros, [], "does not start with the magic number"),
        (random_counts, [wire.REGISTER + 1], "its cursor has run ahead"),
    ]
    with healthy_client(target):
        for contents, replies, cause in cases:
            with Wire(target.gusli_socket) as client, extended_ring(client, contents):
                assert [number for number, _ in iter(client.receive, None)] == replies
            wait_until(lambda cause=cause: cause in target.log, cause)


def test_bad_files_of_the_extension(target):
    pipe, other_end = os.pipe()
    huge = os.memfd_create("huge", os.MFD_ALLOW_SEALING)
    os.truncate(huge, 1 << 44)
    fcntl.fcntl(huge, fcntl.F_ADD_SEALS, fcntl.F_SEAL_SHRINK)
    huge_pages = os.memfd_create("pages", os.MFD_HUGETLB)
    os.truncate(huge_pages, 4 * MIB)

    with healthy_client(target), Wire(target.gusli_socket) as client, extended_ring(client, EXTENDED_RING) as ring:
        assert client.receive()[0] == wire.REGISTER + 1
        cases = [
            ("pipe", pipe, BLOCK, "it is not a file in ordinary pages"),
            ("short", ring.fileno(), MIB, "it has 32768 bytes"),
            # This is one block short of 16 TiB, and with the rings is over a process's share.
            ("huge", huge, (1 << 44) - BLOCK, "the limit on mapped bytes"),
            # The kernel would round this mapping up to whole huge pages.
            ("pages", huge_pages, 2 * MIB + BLOCK, "it is not a file in ordinary pages"),
        ]
        for name, file, size, cause in cases:
            socket.send_fds(client.socket, [registration(wire.REGISTER, name, BLOCK, size, 1)], [file])
            _, reply = client.receive()
            assert not is_accepted(reply)
            assert f'"{name}" will fail: {cause}' in target.log
        ring.truncate(0)
        assert client.receive() is None
    for file in (pipe, other_end, huge, huge_pages):
        os.close(file)


def shrinks_its_files(target):
    for letter in "RW":
        with Wire(target.gusli_socket).open() as client:
            assert client.round_trips()
            os.truncate(client.buffer.path, 0)
            assert client.run(letter, client.buffer.address, 16 * BLOCK) == wire.PERMANENT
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
    _, files_max = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (files_max, files_max))

    def greedy(report):
        held = [Wire(target.gusli_socket) for _ in range(1025)]
        held[-2].ask(message(wire.LOG))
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


@needs.plain_build
def test_a_thousand_sessions_leak_nothing(target):
    process = Path(f"/proc/{target.process.pid}")

    def footprint_after(rounds):
        """Runs two sessions a round: one that closes, and one that hangs up with a read in flight."""
        for index in range(rounds):
            with Client(config_line(target.gusli_socket), size=16 * BLOCK, stock=index % 2) as client:
                for block in range(16):
                    client.submit(WRITE if block % 2 else READ, (block * BLOCK, BLOCK, 0), (0, BLOCK, BLOCK))
                assert client.statuses() == [0] * 16
            with Wire(target.gusli_socket).open() as abrupt:
                abrupt.submit("R", abrupt.buffer.address)
        wait_until(lambda: sessions(target) == [] and client_mappings(target) == [], "the last unmapping")
        status = dict(line.split(":") for line in (process / "status").read_text().splitlines())
        return {
            "descriptors": len(list((process / "fd").iterdir())),
            "mappings": len((process / "maps").read_text().splitlines()),
            "anonymous_kib": int(status["RssAnon"].split()[0]),
        }

    before = footprint_after(50)
    after = footprint_after(500)
    # The RPC server may not have closed its last connection yet.
    assert after["descriptors"] <= before["descriptors"] + 1
    assert after["mappings"] <= before["mappings"] + 2
    assert after["anonymous_kib"] < before["anonymous_kib"] + 256
