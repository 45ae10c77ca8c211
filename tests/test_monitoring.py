"""Metrics, health, the access log and `top`."""

import fcntl
import http.client
import json
import os
import pty
import select
import socket
import struct
import subprocess
import termios

import pytest
from harness import PROGRAMS, ROOT, SECRET, RpcError, call, export, malloc, s3_service, wait_until
from harness.gusli import Client, config_line, sessions
from harness.monitoring import fetch
from harness.target import MIB
from harness.tokens import HEADER, SharedWindow
from harness.window_cases import Service
from prometheus_client.parser import text_string_to_metric_families

ODD_ID = 'a"b\\c'


@pytest.fixture
def target(launch):
    bdevs = [malloc("Ram0"), malloc("Ram1"), export("Ram1"), export("Ram1", id=ODD_ID)]
    more = [call("s3_add_shm_listener", socket="s3.sock"), call("metrics_add_listener", address="127.0.0.1:0")]
    return launch(*bdevs, *s3_service("Ram0"), *more, flags=["-m", "0x3"])


def test_metrics_count_what_was_done(target, folder):
    service, window = Service(target), SharedWindow(folder / "s3.sock", MIB)
    key = service.stored(bytes(1000))
    for headers in (window.token(), window.token(0, 999), {HEADER: "new"}):
        service("GET", key, headers)
    service("GET", "missing")
    with Client(config_line(target.gusli_socket)) as client:
        client.round_trip()
    families = list(text_string_to_metric_families(fetch(target, "/metrics")[1]))
    samples = {
        (sample.name[8:], *sample.labels.values()): sample.value for family in families for sample in family.samples
    }
    expected = {
        ("s3_requests_total", "GetObject"): 4,
        ("s3_errors_total", "GetObject", "client"): 1,
        ("s3_bytes_total", "PutObject", "received"): 1000,
        ("s3_latency_seconds_bucket", "GetObject", "+Inf"): 4,
        ("s3_transport_bytes_total", "shm", "sent"): 1000,
        ("s3_rdma_declines_total", "small_window"): 1,
        ("s3_rdma_declines_total", "unknown_scheme"): 1,
        ("gusli_bytes_total", "11", "write"): MIB,
        ("gusli_path_bytes_total", "11", "direct"): 2 * MIB,
        ("gusli_latency_seconds_count", "11", "read"): 1,
        ("gusli_operations_total", ODD_ID, "read"): 0,
        ("store_objects",): 1,
    }
    assert {name: samples[name] for name in expected} == expected
    assert samples["reactor_busy_seconds_total", "0"] > 0 and samples["reactor_busy_seconds_total", "1"] > 0
    reference = (ROOT / "docs/monitoring.md").read_text()
    assert [family.name for family in families if f"`{family.name[8:]}" not in reference] == []


def test_health_follows_the_store_and_bad_requests_fail_alone(target):
    host, port = target.rpc("metrics_get_listeners")[0]["address"].split(":")
    with socket.create_connection((host, port)) as silent, socket.create_connection((host, port)) as noisy:
        silent.sendall(b"GET /met")
        noisy.sendall(b"\xff" * 9000)
        assert fetch(target, "/health") == (200, "ok\n")
    assert [fetch(target, *request)[0] for request in (["/other"], ["/health", "PUT"])] == [404, 405]
    target.rpc("s3_close_store")
    assert (
        fetch(target, "/health") == (503, "no store is open\n")
        and "kantele_store_open 0" in fetch(target, "/metrics")[1]
    )


def test_the_access_log_has_a_line_for_each_request_and_no_secret(target, folder):
    s3, key, log = target.s3(), 'a\n"é', folder / "access.log"
    with pytest.raises(RpcError, match="cannot open the access log"):
        target.rpc("s3_set_options", access_log="missing/access.log")
    target.rpc("s3_set_options", access_log=str(log))
    s3.create_bucket(Bucket="bucket")
    request_id = s3.put_object(Bucket="bucket", Key=key, Body=b"123")["ResponseMetadata"]["RequestId"]
    log.rename(folder / "rotated.log")
    target.rpc("s3_set_options", access_log=str(log))
    url, connection = (
        s3.generate_presigned_url("get_object", {"Bucket": "bucket", "Key": "none"}),
        http.client.HTTPConnection(target.address),
    )
    connection.request("GET", url.partition(target.address)[2])
    connection.getresponse()
    target.stop()
    _, put = map(json.loads, (folder / "rotated.log").read_text().splitlines())
    expected = {"request_id": request_id, "operation": "PutObject", "user": "main", "key": key, "received_bytes": 3}
    assert expected.items() <= put.items() and json.loads(log.read_text())["error"] == "NoSuchKey"
    assert SECRET not in log.read_text() and url.rpartition("=")[2] not in log.read_text()


def test_top_shows_a_session_and_ends_it(target):
    terminal, program_side = pty.openpty()
    fcntl.ioctl(terminal, termios.TIOCSWINSZ, struct.pack("4H", 40, 120, 0, 0))
    command, shown = [PROGRAMS / "kantele-client", "top", "-s", target.rpc_socket, "--interval", "0.1"], bytearray()

    def expect(text):
        def has_appeared():
            shown.extend(os.read(terminal, 65536) if select.select([terminal], [], [], 0)[0] else b"")
            return text.encode() in shown

        wait_until(has_appeared, text)

    with Client(config_line(target.gusli_socket)) as client:
        client.round_trip()
        (session,) = sessions(target)
        rows = [line.split() for line in target.client(*command[1:]).splitlines()]
        assert [str(session["id"]), "11", "kantele", str(os.getpid()), str(os.getuid()), "1", "2.00", "MiB"] in rows
        top = subprocess.Popen(command, stdin=program_side, stdout=program_side, start_new_session=True)
        expect("SESSION")
        os.write(terminal, b"\x1b[Bky")
        expect(f"Session {session['id']} has ended")
        os.write(terminal, b"q")
        expect("\x1b[?1049l")
        assert top.wait(60) == 0 and sessions(target) == []
        with pytest.raises(RpcError, match="does not exist"):
            target.rpc("gusli_end_session", id=session["id"])
        client.round_trip(seed=1)
