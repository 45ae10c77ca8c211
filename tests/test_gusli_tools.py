"""The examples, and the commands for Gusli."""

import errno
import json
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest
from harness import PROGRAMS, ROOT, aio, export, malloc, random_bytes, wait_until
from harness.gusli import READ, Client, config_line, counts
from harness.target import MIB

PATTERNS = ("randread", "randwrite", "randrw", "read", "write")
LINKING = {
    "shared": [f"-L{PROGRAMS}", f"-Wl,-rpath,{PROGRAMS}", "-lkantele_gusli"],
    "static": [PROGRAMS / "libkantele_gusli.a", "-lpthread", "-ldl", "-lm"],
}


def output(*command):
    done = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert done.returncode == 0, done.stderr
    return done.stdout


def bench(target, *options, **expected):
    return target.client("bench", "gusli", "--socket", target.gusli_socket, "--id", "11", *options, **expected)


@pytest.mark.parametrize("linking", LINKING)
def test_the_c_example(launch, folder, linking):
    target = launch(malloc("Ram"), export("Ram"))
    source = ROOT / "client/gusli"
    program = folder / "example"
    flags = ["-Wall", "-Wextra", "-Werror", f"-I{source}/include", "-o", program]
    output("cc", *flags, source / "examples/round_trip.c", *LINKING[linking])
    assert ("libkantele_gusli" in output("ldd", program)) == (linking == "shared")
    for line in (config_line(target.gusli_socket), f"11 F W N {folder}/local -"):
        assert "read back" in output(program, line, "11")
    assert (counts(target)["writes"], counts(target)["reads"]) == (1, 2)


def test_the_rust_example_against_the_ram_disk_example(folder):
    with subprocess.Popen([PROGRAMS / "examples/ram_disk", folder / "ram.sock"], stdout=subprocess.PIPE) as server:
        try:
            assert server.stdout.readline() == b"serving\n"
            assert "read back" in output(PROGRAMS / "examples/round_trip", config_line(folder / "ram.sock"))
        finally:
            server.kill()


def test_a_kernel_block_device(folder):
    image = folder / "loop.img"
    image.write_bytes(bytes(2 * MIB))
    attached = subprocess.run(["/sbin/losetup", "--find", "--show", image], capture_output=True, text=True)
    if attached.returncode:
        pytest.skip(attached.stderr)
    device = attached.stdout.strip()
    try:
        for by_threads in (False, True):
            with Client(f"loop K X D {device} -", stock=by_threads) as client:
                client.round_trip(offset=MIB, seed=by_threads)
                assert client.run(READ, (0, 512, 2 * MIB)) == -errno.EINVAL
            assert image.read_bytes()[MIB:] == random_bytes(MIB, by_threads)
    finally:
        output("/sbin/losetup", "--detach", device)


def test_bench_verifies_every_pattern(launch):
    target = launch(malloc("Ram", 16), export("Ram"))
    shapes = [["--depth", 8, "--threads", 2], ["--depth", 2, "--ranges", 50, "--size", "8k", "--stock"]]
    for pattern, shape in zip(PATTERNS * 2, shapes * 5, strict=True):
        result = json.loads(bench(target, "--pattern", pattern, *shape, "--seconds", 0.05, "--verify", "--json"))
        assert result["bytes"] == result["operations"] * (50 * 8192 if "--ranges" in shape else 4096) > 0
        assert 0 < result["latency_us"]["p50"] <= result["latency_us"]["p99"] <= result["latency_us"]["max"]
    before = counts(target)["reads"]
    assert json.loads(bench(target, "--seconds", 0.05, "--json"))["operations"] == counts(target)["reads"] - before
    assert "p99" in bench(target, "--seconds", 0)
    assert "block size" in bench(target, "--size", 100, status=1)


def test_bench_notices_a_device_that_loses_data(launch):
    target = launch(malloc("Ram", 4), export("Ram"))
    with ThreadPoolExecutor() as pool:
        running = pool.submit(bench, target, "--seconds", 200, "--verify", status=1)
        wait_until(lambda: counts(target)["reads"], "the first read")
        target.restart()
        assert "verification failed" in running.result()


def test_cp_to_and_from_an_export(launch, folder):
    target = launch(aio(folder, "Disk", 32), export("Disk", cookie="sesame"))
    long = random_bytes(20 * MIB + 4096)
    short = random_bytes(5000, seed=1)
    (folder / "long").write_bytes(long)
    (folder / "short").write_bytes(short)
    where = ["--socket", target.gusli_socket, "--cookie", "sesame"]
    target.client("cp", "long", "gusli://11", *where)
    target.client("cp", "short", "gusli://11", "--offset", "1m", "--stock", *where)
    target.client("cp", "gusli://11", "part", "--offset", "1m", "--length", 5000, *where)
    target.client("cp", "gusli://11", "whole", *where)
    assert (folder / "part").read_bytes() == short
    assert (folder / "whole").read_bytes() == (long[:MIB] + short + long[MIB + 5000 :]).ljust(32 * MIB, b"\0")
    assert "the export has" in target.client("cp", "long", "gusli://11", "--offset", "16m", *where, status=1)
    assert "cookie" in target.client("cp", "short", "gusli://11", *where[:2], status=1)
