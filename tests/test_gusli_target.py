"""Exports on real bdevs, and our client through the target's life."""

import errno
import json
import os
import signal
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from harness import Target, aio, call, delayed, export, malloc, random_bytes, wait_until
from harness.gusli import (
    ABANDONED,
    DONE,
    FLUSH,
    READ,
    RELEASED,
    UNMAP,
    WRITE,
    Client,
    config_line,
    counts,
    sessions,
)
from harness.gusli_wire import BLOCK
from harness.target import MIB


def scatter_round_trip(client, block=BLOCK, count=10_000):
    """Writes blocks all over the device in one request, and reads them back in another."""
    size = count * block
    data = random_bytes(size)
    client.bytes[:size] = data
    # A prime that does not divide the count gives each block a place of its own.
    ranges = [(index * block, block, index * 7919 % count * block) for index in range(count)]
    assert client.run(WRITE, *ranges) == 0
    client.bytes[:size] = bytes(size)
    assert client.run(READ, *ranges) == 0
    assert client.bytes[:size].tobytes() == data


def test_each_bdev_takes_its_path_with_requests_of_any_size(launch, folder):
    bdevs = [
        malloc("Ram"),
        aio(folder, "File"),
        malloc("Whole", 128),
        malloc("A"),
        malloc("B"),
        malloc("Tiny", 64, 512),
        call("bdev_split_create", base_bdev="Whole", split_count=2),
        call("bdev_raid_create", name="Raid", raid_level="0", strip_size_kb=16, base_bdevs=["A", "B"]),
    ]
    paths = {"Ram": "direct", "Tiny": "direct", "File": "direct", "Wholep1": "direct", "Raid": "bounced"}
    target = launch(*bdevs, *(export(name, id=name) for name in paths), flags=["-s", "1024"])
    for name, path in paths.items():
        for stock in (False, True):
            with Client(config_line(target.gusli_socket, name), 41 * MIB, stock) as client:
                client.round_trip(offset=3 * BLOCK)
                scatter_round_trip(client)
        moved = counts(target, name)
        assert moved[f"{path}_bytes"] == moved["direct_bytes"] + moved["bounced_bytes"] == 82 * MIB + 40_000 * BLOCK
        assert (moved["reads"], moved["writes"], moved["errors"]) == (4, 4, 0)
    assert 'lose completed writes to Gusli export "Raid"' in target.log
    assert 'writes to Gusli export "Ram"' not in target.log


def test_a_file_that_nobody_uses_keeps_no_aio_context(launch, folder):
    target = launch(aio(folder, "File"), export("File"))
    maps = Path(f"/proc/{target.process.pid}/maps")
    for _ in range(20):
        with Client(config_line(target.gusli_socket)) as client:
            client.round_trip()
            assert "[aio]" in maps.read_text()
    wait_until(lambda: "[aio]" not in maps.read_text(), "the contexts to be destroyed")


def test_a_ram_disk_that_is_made_while_serving_reads_as_zeros(launch):
    target = launch()
    size = 8 * MIB
    for _ in range(3):
        # Each gets the memory of the one before.
        target.rpc("bdev_malloc_create", **malloc("Ram", size // MIB)["params"])
        target.rpc("gusli_create_export", **export("Ram")["params"])
        with Client(config_line(target.gusli_socket), size) as client:
            client.bytes[:size] = random_bytes(size)
            assert client.run(READ, (0, size, 0)) == 0
            assert client.bytes[:size].tobytes() == bytes(size)
            client.bytes[:size] = random_bytes(size)
            assert client.run(WRITE, (0, size, 0)) == 0
        target.rpc("gusli_delete_export", id="11")
        target.rpc("bdev_malloc_delete", name="Ram")


def test_unaligned_memory_is_bounced_and_unmap_reaches_the_bdev(launch, folder):
    target = launch(aio(folder, "File"), export("File"), malloc("Ram"), export("Ram", id="ram"))
    data = random_bytes(BLOCK)
    for id in ("11", "ram"):
        with Client(config_line(target.gusli_socket, id)) as client:
            client.bytes[1 : BLOCK + 1] = data
            assert client.run(WRITE, (1, BLOCK, 0)) == 0
            assert client.run(READ, (MIB + 3, BLOCK, 0)) == 0
            assert client.bytes[MIB + 3 :][:BLOCK] == data
            assert client.run(UNMAP, (0, BLOCK, 0)) == 0
            assert client.run(READ, (0, BLOCK, 0)) == 0
            assert client.bytes[:BLOCK] == bytes(BLOCK)
    assert counts(target)["bounced_bytes"] == 2 * BLOCK


@pytest.mark.parametrize("write_back", [False, True])
def test_a_write_is_on_the_disk_when_it_completes(launch, folder, write_back):
    target = launch(aio(folder, "File"), export("File", write_back=write_back))
    trace = folder / "trace"
    command = ["strace", "-f", "-o", trace, "-e", "trace=fsync,fdatasync", "-p", str(target.process.pid)]

    def flushing_threads():
        return [int(line.split()[0]) for line in trace.read_text().splitlines() if "sync(" in line]

    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as tracer:
        try:
            assert "attached" in tracer.stderr.readline()
            with Client(config_line(target.gusli_socket)) as client:
                for done in range(1, 4):
                    assert client.run(WRITE, (0, BLOCK, 0)) == 0
                    assert len(flushing_threads()) == (0 if write_back else done)
                assert client.run(FLUSH) == 0
                assert len(flushing_threads()) == (1 if write_back else 4)
        finally:
            tracer.terminate()
    assert target.process.pid not in flushing_threads()


@pytest.mark.parametrize("address", ["extended", "stock", "t127.0.6.3", "u127.0.6.3"])
def test_our_client_rides_out_a_restart_and_a_kill(launch, folder, address):
    addresses = {"tcp_address": "127.0.6.3", "udp_address": "127.0.6.3"}
    target = launch(aio(folder, "File"), export("File", **addresses))
    line = config_line(address if "." in address else target.gusli_socket)
    with Client(line, 8 * MIB, stock=address == "stock") as client:
        for seed, end in enumerate([Target.stop, Target.kill]):
            client.round_trip()
            data = random_bytes(8 * MIB, seed + 1)
            client.bytes[:] = data
            # The first requests wait in the ring, and the target gets to some of them.
            target.process.send_signal(signal.SIGSTOP)
            for at in range(0, 8 * MIB, BLOCK):
                client.submit(WRITE, (at, BLOCK, at), timeout_ms=0)
            target.process.send_signal(signal.SIGCONT)
            end(target)
            target.start()
            assert client.statuses() == [0] * 2048
            assert client.bytes.tobytes() == data
            with (folder / "File.img").open("rb") as file:
                assert file.read(8 * MIB) == data


def test_cancel_and_time_out_in_c(launch):
    target = launch(malloc("Ram"), export("Ram"))
    with Client(config_line(target.gusli_socket)) as client:
        client.round_trip()
        target.process.send_signal(signal.SIGSTOP)
        os.waitpid(target.process.pid, os.WUNTRACED)
        try:
            client.submit(READ, (0, BLOCK, 0), context=1)
            client.submit(READ, (BLOCK, BLOCK, 0), context=2, timeout_ms=20)
            assert client.poll() == [(2, -errno.ETIMEDOUT, ABANDONED)]
            client.cancel(1)
            assert client.poll(0) == [(1, -errno.ECANCELED, ABANDONED)]
            assert client.poll(0) == []
            with pytest.raises(TimeoutError):
                Client(config_line(target.gusli_socket), open_timeout_ms=20)
        finally:
            target.process.send_signal(signal.SIGCONT)
        assert sorted(client.events()) == [(1, 0, RELEASED), (2, 0, RELEASED)]
        assert client.run(READ, (client.size, BLOCK, 0)) == -errno.EINVAL


@pytest.mark.parametrize("load", [0, 400])
def test_deleting_the_bdev_under_an_export(launch, load):
    """What the bdev has already is carried out. Everything else fails, and never reaches the bdev."""
    target = launch(*delayed("Slow", 3_000_000), export("Slow"), malloc("Ram"), export("Ram", id="12"))
    # The bdev is bounced, so it gets as many requests as a session has bounce buffers.
    started = min(load, 64)
    data = random_bytes(2 * MIB)
    with Client(config_line(target.gusli_socket), reconnect_timeout_ms=50) as client:
        assert client.run(READ, (0, BLOCK, 0)) == 0
        client.bytes[:] = data
        for block in range(load):
            operation = WRITE if block % 2 else READ
            client.submit(operation, (block * BLOCK, BLOCK, block * BLOCK), context=block)
        wait_until(lambda: counts(target)["bounced_bytes"] == (1 + started) * BLOCK, "the first requests' start")
        target.rpc("bdev_delay_delete", name="Slow")
        expected = [(block, 0 if block < started else -errno.ENOTCONN, DONE) for block in range(load)]
        assert sorted(client.events()) == expected
        assert client.run(READ, (0, BLOCK, 0)) == -errno.ENOTCONN

    target.rpc("gusli_create_export", **export("SlowBase", id="base")["params"])
    with Client(config_line(target.gusli_socket, "base")) as base:
        assert base.run(READ, (0, 2 * MIB, 0)) == 0
        for block in range(load):
            span = slice(block * BLOCK, (block + 1) * BLOCK)
            was_written = block % 2 == 1 and block < started
            assert base.bytes[span] == (data[span] if was_written else bytes(BLOCK)), block
    with pytest.raises(ConnectionRefusedError):
        Client(config_line(target.gusli_socket))
    with Client(config_line(target.gusli_socket, "12")) as other:
        other.round_trip()


def test_a_failing_bdev_fails_one_request(launch):
    target = launch(malloc("Ram"), call("bdev_error_create", base_name="Ram"), export("EE_Ram"))
    with Client(config_line(target.gusli_socket)) as client:
        target.rpc("bdev_error_inject_error", name="EE_Ram", io_type="write", error_type="failure", num=1)
        assert client.run(WRITE, (0, MIB, 0)) == -errno.EIO
        client.round_trip()
    assert counts(target)["errors"] == 1


def test_two_busy_reactors_share_a_tiny_pool(launch):
    cores = sorted(os.sched_getaffinity(0))[:2]
    if len(cores) < 2:
        pytest.skip("it needs two cores")
    tiny = call("bdev_set_options", bdev_io_pool_size=16, bdev_io_cache_size=2)
    target = launch(tiny, malloc("Ram", 128), export("Ram"), flags=["-m", hex(sum(1 << core for core in cores))])

    def work(place):
        with Client(config_line(target.gusli_socket), 8 * MIB) as client:
            wait_until(lambda: len(sessions(target)) == 2 or counts(target)["reads"], "the other client")
            for _ in range(5):
                data = random_bytes(8 * MIB, place)
                client.bytes[:] = data
                ranges = [(at, BLOCK, place * 8 * MIB + at) for at in range(0, 8 * MIB, BLOCK)]
                assert client.run(WRITE, *ranges) == 0
                client.bytes[:] = bytes(8 * MIB)
                assert client.run(READ, *ranges) == 0
                assert client.bytes.tobytes() == data

    with ThreadPoolExecutor() as pool:
        list(pool.map(work, range(2)))


def test_exports_by_rpc_py_and_from_a_saved_config(launch, folder):
    target = launch(aio(folder, "File"))
    target.rpc("gusli_create_export", id="all", bdev_name="File", socket="all.sock", cookie="c", socket_mode="660")
    target.rpc("gusli_create_export", id="11", bdev_name="File", socket="gusli.sock", write_back=True)
    target.rpc("gusli_create_export", id="ro", bdev_name="File", socket="gusli.sock", read_only=True, allowed_uids=[7])
    before = target.rpc("gusli_get_exports")
    saved = target.rpc_py("save_config", check=True).stdout
    target.stop()
    target.config.write_text(json.dumps(json.loads(saved)))
    target.spawn()
    assert target.wait_for_start().rpc("gusli_get_exports") == before

    with Client(config_line(target.gusli_socket)) as client:
        client.round_trip()
        for id in ("11", "ro"):
            assert target.gusli_socket.exists()
            target.rpc_py("gusli_delete_export", id, check=True)
        assert sessions(target) == []
        assert not target.gusli_socket.exists()
        target.rpc_py("gusli_create_export", "11", "File", target.gusli_socket, check=True)
        client.round_trip(seed=1)
