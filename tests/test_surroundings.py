"""A log that nobody reads, few file descriptors, a clock that jumps, and no target at all."""

import contextlib
import email.utils
import fcntl
import http.client
import os
import resource
import socket
import subprocess
import time

import pytest
from harness import ROOT, call, export, malloc, needs, s3_service, wait_until
from harness.gusli import Client, as_nobody, config_line
from harness.monitoring import METRICS, fetch, metric
from harness.store import contents, fill
from harness.target import FakeClock


def knock(target, id):
    with pytest.raises(OSError):
        Client(config_line(target.gusli_socket, id=id))


def clock_of(target):
    """The target's time of day in seconds, from the Date header of a refusal."""
    with contextlib.closing(http.client.HTTPConnection(target.address, timeout=60)) as connection:
        connection.request("GET", "/")
        return email.utils.parsedate_to_datetime(connection.getresponse().headers["Date"]).timestamp()


def test_a_log_that_nobody_reads_holds_nothing_up(launch):
    reader, writer = os.pipe()
    fcntl.fcntl(writer, fcntl.F_SETPIPE_SZ, 4096)
    with open(reader, "rb", buffering=0) as log, open(writer, "wb") as stderr:
        target = launch(malloc("Ram"), export("Ram"), METRICS, stderr=stderr)
        for index in range(100):
            knock(target, f"{chr(97 + index // 10)}{chr(97 + index % 10)}")
        with Client(config_line(target.gusli_socket)) as client:
            client.round_trip()
        assert metric(target, "log_lines_dropped_total") > 50

        log.read(4096)
        knock(target, "last")
        assert b"lines of the log were lost, since nobody read it" in log.read(4096)
        target.stop()


def test_repeats_are_left_out_of_the_log(launch):
    target = launch(malloc("Ram"), export("Ram"), METRICS)
    for _ in range(300):
        knock(target, "12")
    logged = target.log.count("this socket has no export")
    assert 0 < logged < 100
    wait_until(lambda: metric(target, "log_lines_dropped_total") >= 300 - logged, "the count")


@pytest.mark.parametrize("is_privileged", [pytest.param(True, marks=needs.root), False])
def test_idle_strangers_shut_nobody_out(launch, folder, is_privileged):
    popen = {"preexec_fn": lambda: resource.setrlimit(resource.RLIMIT_NOFILE, (1024, 1024))}
    if os.geteuid() == 0 and not is_privileged:
        popen |= as_nobody(folder)
    target = launch(malloc("Ram0"), malloc("Ram1"), export("Ram1"), *s3_service("Ram0"), METRICS, **popen)
    known = target.s3()
    fill(known, {"key": b"data"})
    host, port = target.address.split(":")
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    with contextlib.ExitStack() as strangers:
        for _ in range(1200):
            strangers.enter_context(socket.create_connection((host, port)))
        assert contents(target.s3()) == contents(known) == {"key": b"data"}
        assert fetch(target, "/health") == (200, "ok\n")
        assert target.rpc("s3_get_store")["objects"] == 1
        if os.geteuid() != 0 or is_privileged:
            with Client(config_line(target.gusli_socket)) as client:
                client.round_trip()


@needs.plain_build
def test_a_clock_that_steps_ahead_aborts_no_fresh_upload(launch, folder):
    clock = FakeClock(folder)
    expiry = call("s3_set_options", upload_expiry_seconds=4)
    target = launch(malloc("Ram"), expiry, *s3_service("Ram"), env=clock.environment)
    s3 = target.s3()
    fill(s3, {})
    s3.create_multipart_upload(Bucket="bucket", Key="old")
    # Between the first sweep and the second, which judges the keys in their order.
    time.sleep(5)
    s3.create_multipart_upload(Bucket="bucket", Key="fresh")
    clock.set("+8d")
    assert clock_of(target) > time.time() + 7 * 24 * 3600, "the target does not see the faked clock"
    wait_until(lambda: 'the upload of "old"' in target.log, "the sweep")
    assert 'the upload of "fresh"' not in target.log.partition('the upload of "old"')[0]


def test_rpc_py_without_a_target_prints_one_line(folder):
    with socket.socket(socket.AF_UNIX) as dead:
        dead.bind(str(folder / "dead.sock"))
    for name in ("missing.sock", "dead.sock"):
        command = [ROOT / "scripts/rpc.py", "-s", folder / name, "s3_get_store"]
        done = subprocess.run(command, capture_output=True, text=True)
        (line,) = (done.stdout + done.stderr).splitlines()
        assert done.returncode == 1 and name in line and "running" in line
