"""The wire protocol, and who may use it."""

import os
import socket
import struct

import pytest
from harness import RpcError, export, malloc, wait_until
from harness import gusli_wire as wire
from harness.gusli import NOBODY, as_nobody, become, counts, other_process, sessions
from harness.gusli_wire import (
    BAD_PARAMETERS,
    BLOCK,
    PERMANENT,
    Memory,
    Wire,
    hello,
    message,
    registration,
    scatter_list,
)
from harness.target import MIB

as_root = pytest.mark.skipif(os.geteuid() != 0, reason="only root can change its user")


@pytest.fixture
def target(launch):
    return launch(malloc("Ram"), export("Ram", tcp_address="127.0.6.2", udp_address="127.0.6.2"))


def is_refused(address, *greeting):
    """Whether the target closes the connection on a hello with this id and cookie."""
    with Wire(address) as client:
        client.socket.sendall(hello(*greeting))
        return client.receive() is None


def runs_a_whole_session(target, client):
    client.open()
    name, descriptor, block_size, blocks, in_flight_max, flags = struct.unpack_from("<32siIQHH", client.description, 8)
    assert name.rstrip(b"\0") == b"Ram"
    assert descriptor > 0
    assert (block_size, blocks, in_flight_max, flags) == (BLOCK, 16384, 511, 0)

    assert client.round_trips()
    assert client.round_trips(offset=64 * MIB - BLOCK)
    assert client.run("0", client.buffer.address) == BLOCK
    (session,) = sessions(target)
    assert (session["pid"], session["client"], session["buffers"]) == (os.getpid(), "by-hand", 1)

    unknown_number = 33
    client.socket.sendall(message(unknown_number))
    assert client.receive()[0] == wire.UNKNOWN_REPLY

    client.ask(registration(wire.UNREGISTER, **client.buffer.registration))
    assert client.run("R", client.buffer.address) == BAD_PARAMETERS
    assert client.ask(message(wire.CLOSE, b"11\0"))[8:28] == b"11" + bytes(18)
    assert sessions(target) == []


def test_every_message_on_every_kind_of_socket(target):
    for address in (target.gusli_socket, "t127.0.6.2", "u127.0.6.2"):
        with Wire(address) as client:
            client.ask(message(wire.LOG, b"\n" + b"x" * 55))
            # After a close, the socket may say hello again.
            for _ in range(2):
                runs_a_whole_session(target, client)
            client.open().ask(message(wire.DIE))
            assert client.receive() is None
        for last_word in (message(wire.REBOOT), hello()):
            with Wire(address) as client:
                client.open().socket.sendall(last_word)
                assert client.receive() is None
    assert '"\\nxxx' in target.log


def test_messages_may_come_in_pieces_or_together(target):
    with Wire(target.gusli_socket) as client:
        for byte in message(wire.LOG):
            client.socket.sendall(bytes([byte]))
        client.socket.sendall(hello() + message(wire.SUBMITTED) * 40 + message(wire.LOG) + message(wire.CLOSE))
        replies = [client.receive()[0] for _ in range(4)]
        assert replies == [request + 1 for request in (wire.LOG, wire.HELLO, wire.LOG, wire.CLOSE)]


def test_a_udp_session_ends_with_its_process(target):
    def client(report):
        with Wire("u127.0.6.2") as own:
            own.ask(hello())
            report(None)

    with other_process(client):
        assert len(sessions(target)) == 1
    wait_until(lambda: sessions(target) == [], "the session's end")


def write_list(client, contents):
    """Runs a write of a scatter list, which it puts at the start of the client's buffer."""
    client.buffer.bytes[: len(contents)] = contents
    return client.run("W", client.buffer.address, len(contents), scatter=True)


def test_bad_requests_fail_alone(target):
    with Wire(target.gusli_socket).open() as client:
        start = client.buffer.address
        end = start + client.buffer.size
        good = (start, BLOCK, 0)
        bad_ranges = {
            "empty": (start, 0, 0),
            "part of a block": (start, 512, 0),
            "not aligned on the device": (start, BLOCK, 512),
            "past the device": (start, BLOCK, 64 * MIB),
            "in no buffer": (0, BLOCK, 0),
            "an offset that wraps": (start, 2 * BLOCK, 2**64 - BLOCK),
            "a length that wraps": (start, 2**64 - BLOCK, BLOCK),
            "over the buffer's end": (end - BLOCK, 2 * BLOCK, 0),
            "over the buffer's start": (start - BLOCK, 2 * BLOCK, 0),
            "in the ring": (client.ring.address, BLOCK, 0),
        }
        for what, bad in bad_ranges.items():
            assert client.run("W", *bad) == BAD_PARAMETERS, what
            assert write_list(client, scatter_list([good, bad])) == BAD_PARAMETERS, what
        for lie in [{"magic": 0}, {"count": 0}, {"count": 3}, {"count": 2**32 - 1}]:
            assert write_list(client, scatter_list([good, good], **lie)) == BAD_PARAMETERS, lie
        # Stock Gusli has no flush and no unmap.
        for letter in "FUx":
            assert client.run(letter, start) == BAD_PARAMETERS, letter
        assert counts(target)["direct_bytes"] == 0
        assert client.round_trips()
        assert write_list(client, scatter_list([good, good])) == 2 * BLOCK


def test_cookies_ids_and_read_only(launch, folder):
    exports = [export("Ram", cookie="sesame"), export("Ram", id="ro", read_only=True), export("Ram", "far", "far.sock")]
    target = launch(malloc("Ram"), *exports)
    for greeting in [("11", b""), ("11", b"sesam"), ("11", b"sesame!"), ("12", b"sesame"), ("far",), ("",)]:
        assert is_refused(target.gusli_socket, *greeting), greeting
    assert "cookie" in target.log
    assert "sesame" not in target.log
    assert not is_refused(folder / "far.sock", "far")
    with Wire(target.gusli_socket).open("11", b"sesame") as writer, Wire(target.gusli_socket).open("ro") as reader:
        assert writer.round_trips()
        assert [reader.run(letter, reader.buffer.address) for letter in "WR"] == [PERMANENT, BLOCK]
        assert reader.buffer.bytes[:BLOCK] == writer.buffer.bytes[:BLOCK]


@as_root
def test_users_and_socket_permissions(launch, folder):
    folder.chmod(0o755)
    only_nobody = export("Ram", allowed_uids=[NOBODY], socket_mode="666", tcp_address="127.0.6.2")
    target = launch(malloc("Ram"), only_nobody, export("Ram", "own", "own.sock", socket_mode="600"))

    def client(report):
        become(NOBODY)
        with socket.socket(socket.AF_UNIX) as plain:
            error = plain.connect_ex(str(folder / "own.sock"))
        report([os.strerror(error), is_refused(target.gusli_socket), is_refused("t127.0.6.2")])

    with other_process(client) as outcome:
        assert outcome == ["Permission denied", False, False]
    assert is_refused(target.gusli_socket)
    assert is_refused("t127.0.6.2")


def test_a_client_reaches_only_memory_that_it_maps(target):
    name = f"/kt.{os.getpid()}.victim"

    def victim(report):
        memory = Memory(BLOCK, name)
        memory.bytes[:] = b"s" * BLOCK
        report(None)

    with other_process(victim), Wire(target.gusli_socket).open() as client:
        lies = [{"name": name}, {"name": "/../../etc/passwd"}, {"name": ""}, {"size": 2 * BLOCK}, {"address": 1 << 30}]
        for lie in lies:
            address = client.register(client.allocate(BLOCK), **lie).registration["address"]
            assert [client.run(letter, address) for letter in "RW"] == [PERMANENT] * 2, lie
        assert client.round_trips()
        assert client.allocate(BLOCK, name).bytes[:] == b"s" * BLOCK


def test_two_processes_with_one_file_both_lose_it(target):
    with Wire(target.gusli_socket).open() as first:
        shared = first.register(first.allocate(BLOCK))
        assert first.run("R", shared.address) == BLOCK

        def second(report):
            with Wire(target.gusli_socket).open() as own:
                same_file = own.register(own.allocate(BLOCK, shared.name))
                outcome = (own.run("R", same_file.address), own.round_trips())
            report(outcome)

        with other_process(second) as outcome:
            assert outcome == (PERMANENT, True)
        assert first.run("R", shared.address) == PERMANENT
        assert first.round_trips()


@as_root
def test_without_privilege_a_name_that_was_taken_over_fails(launch, folder):
    target = launch(malloc("Ram"), export("Ram"), **as_nobody(folder))

    def client(report):
        become(NOBODY)
        with Wire(target.gusli_socket).open() as own:
            lost = own.allocate(BLOCK)
            lost.path.unlink()
            own.allocate(BLOCK, lost.name)
            own.register(lost)
            outcome = (own.run("R", lost.address), own.round_trips())
        report(outcome)

    with other_process(client) as outcome:
        assert outcome == (PERMANENT, True)
        assert "taken over its name" in target.log
    with Wire(target.gusli_socket) as stranger:
        stranger.ask(hello())
        stranger.socket.sendall(stranger.new_ring())
        assert stranger.receive() is None
        assert "memory map cannot be read" in target.log


def test_bad_exports_are_refused_with_their_cause(target, folder):
    (folder / "plain").write_text("kept")
    cases = {
        "already exists": {"id": "11"},
        "printable": {"id": "x" * 17},
        "cookie is empty": {"cookie": ""},
        "loopback": {"tcp_address": "192.0.2.1"},
        "octal": {"socket_mode": "rw"},
        "not a socket": {"socket": "plain"},
        "No such file": {"socket": "missing/g.sock"},
        "does not exist": {"bdev_name": "Missing"},
    }
    for cause, change in cases.items():
        with pytest.raises(RpcError, match=cause):
            target.rpc("gusli_create_export", **{"id": "12", "bdev_name": "Ram", "socket": "new.sock"} | change)
    assert len(target.rpc("gusli_get_exports")) == 1
    assert not (folder / "new.sock").exists()
    assert (folder / "plain").read_text() == "kept"


def test_a_long_request_does_not_hold_up_another_session(target):
    with Wire(target.gusli_socket).open(size=18 * MIB) as greedy, Wire(target.gusli_socket).open() as modest:
        start = greedy.buffer.address
        longest_list = scatter_list([(start + 2 * MIB, 16 * MIB, 32 * MIB)] * 65_536)
        greedy.buffer.bytes[: len(longest_list)] = longest_list
        greedy.submit("R", start, len(longest_list), scatter=True)
        wait_until(lambda: counts(target)["direct_bytes"], "the start of a read of 1 TiB")
        assert all(modest.round_trips() for _ in range(20))
        assert counts(target)["reads"] == 20
    wait_until(lambda: sessions(target) == [], "the rest to be cancelled")
