"""The wire protocol, and who may use it."""

import os
import socket
import struct

import pytest
from harness import RpcError, export, malloc, wait_until
from harness import gusli_wire as wire
from harness.gusli import NOBODY, as_nobody, become, counts, other_process, sessions
from harness.gusli_wire import BAD_PARAMETERS, BLOCK, PERMANENT, Memory, Wire, hello, message, registration
from harness.target import MIB

as_root = pytest.mark.skipif(os.geteuid() != 0, reason="only root can change its user")


@pytest.fixture
def target(launch):
    return launch(malloc("Ram"), export("Ram", tcp_address="127.0.6.2", udp_address="127.0.6.2"))


def is_refused(address, *greeting):
    with Wire(address) as client:
        client.socket.sendall(hello(*greeting))
        return client.receive() is None


def test_every_message_on_every_kind_of_socket(target):
    for address in (target.gusli_socket, "t127.0.6.2", "u127.0.6.2"):
        with Wire(address) as client:
            client.ask(message(wire.LOG, b"\n" + b"x" * 55))
            for _ in range(2):
                name, descriptor, *shape = struct.unpack_from("<32siIQHH", client.open().description, 8)
                assert (name.rstrip(b"\0"), shape) == (b"Ram", [BLOCK, 16384, 511, 0]) and descriptor > 0
                assert client.round_trips() and client.round_trips(64 * MIB - BLOCK)
                assert client.run("0", client.buffer.address) == BLOCK
                (session,) = sessions(target)
                assert (session["pid"], session["client"], session["buffers"]) == (os.getpid(), "by-hand", 1)
                client.socket.sendall(message(33))
                assert client.receive()[0] == wire.UNKNOWN_REPLY
                client.ask(registration(wire.UNREGISTER, **client.buffer.registration))
                assert client.run("R", client.buffer.address) == BAD_PARAMETERS
                assert client.ask(message(wire.CLOSE, b"11\0"))[8:28] == b"11" + bytes(18)
                assert sessions(target) == []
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
        assert [client.receive()[0] for _ in range(4)] == [11, 1, 11, 7]


def test_a_udp_session_ends_with_its_process(target):
    def client(report):
        with Wire("u127.0.6.2") as own:
            own.ask(hello())
            report(None)

    with other_process(client):
        assert len(sessions(target)) == 1
    wait_until(lambda: sessions(target) == [], "the session's end")


def test_bad_requests_fail_alone(target):
    with Wire(target.gusli_socket).open() as client:
        start, end = client.buffer.address, client.buffer.address + client.buffer.size
        bad = [(start, 0, 0), (start, 512, 0), (start, BLOCK, 512), (start, BLOCK, 64 * MIB), (0, BLOCK, 0)]
        bad += [(start, 2 * BLOCK, 2**64 - BLOCK), (start, 2**64 - BLOCK, BLOCK), (end - BLOCK, 2 * BLOCK, 0)]
        bad += [(start - BLOCK, 2 * BLOCK, 0), (client.ring.address, BLOCK, 0)]
        for entry in bad:
            assert client.run("W", *entry) == BAD_PARAMETERS, entry
            struct.pack_into("<II6Q", client.buffer.bytes, 0, 2, 0x6F696D6D, start, BLOCK, 0, *entry)
            assert client.run("W", start, 56, scatter=True) == BAD_PARAMETERS, entry
        for header in [(2, 0), (0, 0x6F696D6D), (3, 0x6F696D6D), (2**32 - 1, 0x6F696D6D)]:
            struct.pack_into("<II6Q", client.buffer.bytes, 0, *header, *(start, BLOCK, 0) * 2)
            assert client.run("W", start, 56, scatter=True) == BAD_PARAMETERS, header
        assert [client.run(letter, start) for letter in "FUx"] == [BAD_PARAMETERS] * 3
        assert counts(target)["direct_bytes"] == 0 and client.round_trips()


def test_cookies_ids_and_read_only(launch, folder):
    exports = [export("Ram", cookie="sesame"), export("Ram", id="ro", read_only=True), export("Ram", "far", "far.sock")]
    target = launch(malloc("Ram"), *exports)
    for greeting in [("11", b""), ("11", b"sesam"), ("11", b"sesame!"), ("12", b"sesame"), ("far",), ("",)]:
        assert is_refused(target.gusli_socket, *greeting), greeting
    assert "cookie" in target.log and "sesame" not in target.log and not is_refused(folder / "far.sock", "far")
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
    assert is_refused(target.gusli_socket) and is_refused("t127.0.6.2")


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
                outcome = own.run("R", own.register(own.allocate(BLOCK, shared.name)).address), own.round_trips()
            report(outcome)

        with other_process(second) as outcome:
            assert outcome == (PERMANENT, True)
        assert first.run("R", shared.address) == PERMANENT and first.round_trips()


@as_root
def test_without_privilege_a_name_that_was_taken_over_fails(launch, folder):
    target = launch(malloc("Ram"), export("Ram"), **as_nobody(folder))

    def client(report):
        become(NOBODY)
        with Wire(target.gusli_socket).open() as own:
            lost = own.allocate(BLOCK)
            lost.path.unlink()
            own.allocate(BLOCK, lost.name)
            outcome = own.run("R", own.register(lost).address), own.round_trips()
        report(outcome)

    with other_process(client) as outcome:
        assert outcome == (PERMANENT, True) and "taken over its name" in target.log
    with Wire(target.gusli_socket) as stranger:
        stranger.ask(hello())
        stranger.socket.sendall(stranger.new_ring())
        assert stranger.receive() is None and "memory map cannot be read" in target.log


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
    assert len(target.rpc("gusli_get_exports")) == 1 and not (folder / "new.sock").exists()
    assert (folder / "plain").read_text() == "kept"


def test_a_long_request_does_not_hold_up_another_session(target):
    with Wire(target.gusli_socket).open(size=18 * MIB) as greedy, Wire(target.gusli_socket).open() as modest:
        start, count = greedy.buffer.address, 65_536
        ranges = struct.pack("<3Q", start + 2 * MIB, 16 * MIB, 32 * MIB) * count
        greedy.buffer.bytes[: 8 + 24 * count] = struct.pack("<II", count, 0x6F696D6D) + ranges
        greedy.submit("R", start, 8 + 24 * count, scatter=True)
        wait_until(lambda: counts(target)["direct_bytes"], "the start of a read of 1 TiB")
        assert all(modest.round_trips() for _ in range(20))
        assert counts(target)["reads"] == 20
    wait_until(lambda: sessions(target) == [], "the rest to be cancelled")
