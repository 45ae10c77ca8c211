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
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from harness import PROGRAMS, ROOT, SECRET, RpcError, call, delayed, export, malloc, s3_service, wait_until
from harness.gusli import Client, config_line, sessions
from harness.monitoring import METRICS, fetch, metric, wait_for_complaint, wait_for_health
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


def connect(target):
    host, port = target.rpc("metrics_get_listeners")[0]["address"].split(":")
    return socket.create_connection((host, port), timeout=60)


def exchange(target, request):
    """Sends a request, closes the sending side, and returns the lines of the response's head, and its body."""
    with connect(target) as connection:
        connection.sendall(request)
        connection.shutdown(socket.SHUT_WR)
        head, _, body = connection.makefile("rb").read().partition(b"\r\n\r\n")
    return head.decode().split("\r\n"), body


def closed_by_target(connections):
    """Those of some silent connections that the target has closed. It sends nothing else on them."""
    return select.select(connections, [], [], 0)[0]


def test_metrics_count_what_was_done(target, folder):
    service = Service(target)
    window = SharedWindow(folder / "s3.sock", MIB)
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
    assert 0 < samples["store_index_memory_bytes",] < samples["store_index_memory_limit_bytes",]
    assert samples["reactor_busy_seconds_total", "0"] > 0
    assert samples["reactor_busy_seconds_total", "1"] > 0
    reference = (ROOT / "docs/monitoring.md").read_text()
    assert [family.name for family in families if f"`{family.name[8:]}" not in reference] == []


def test_health_follows_the_store_and_bad_requests_fail_alone(target):
    with connect(target) as silent, connect(target) as noisy:
        silent.sendall(b"GET /met")
        noisy.sendall(b"\xff" * 9000)
        assert fetch(target, "/health") == (200, "ok\n")
    assert [fetch(target, *request)[0] for request in (["/other"], ["/health", "PUT"])] == [404, 405]
    target.rpc("s3_close_store")
    assert fetch(target, "/health") == (503, "no store is open\n")
    assert "kantele_store_open 0" in fetch(target, "/metrics")[1]


def test_a_scraper_gets_one_plain_answer_on_each_connection(launch):
    target = launch(METRICS)
    head, body = exchange(target, b"GET /health?verbose HTTP/1.1\r\n\r\n" * 2)
    assert head[0] == "HTTP/1.1 200 OK"
    content_type = "content-type: text/plain; version=0.0.4; charset=utf-8"
    assert sorted(head[1:]) == ["connection: close", "content-length: 3", content_type]
    assert body == b"ok\n"
    assert exchange(target, b"HEAD /health HTTP/1.1\r\n\r\n") == (head, b"")
    assert exchange(target, b"GET /health HTTP/1.0\r\n\r\n")[1] == b"ok\n"


def test_the_head_of_a_scrapers_request_has_8_kib(launch):
    target = launch(METRICS)
    many_headers = b"GET /health HTTP/1.1\r\n" + b"a: b\r\n" * 1300
    assert exchange(target, many_headers + b"\r\n")[1] == b"ok\n"
    endless = (many_headers + b"c: ").ljust(8192, b"d")
    assert exchange(target, endless)[0][0] == "HTTP/1.1 431 Request Header Fields Too Large"


def test_64_scrapers_are_served_at_a_time_and_each_has_5_seconds_to_ask(launch, closing):
    target = launch(METRICS)
    began = time.monotonic()
    silent = [closing(connect(target)) for _ in range(63)]
    assert fetch(target, "/health") == (200, "ok\n")
    assert closed_by_target(silent) == []

    silent.append(closing(connect(target)))
    assert fetch(target, "/health") == (200, "ok\n")
    assert closed_by_target(silent) != []
    assert time.monotonic() - began >= 5
    wait_until(lambda: len(closed_by_target(silent)) == 64, "the target to close every silent connection")


def test_health_answers_while_a_management_call_is_in_the_way(launch):
    target = launch(*delayed("Slow", 0), METRICS)
    target.delay_reads("Slow", 8_000_000)
    with ThreadPoolExecutor() as pool:
        opening = pool.submit(target.rpc, "s3_open_store", bdev_names=["Slow"], create_if_blank=True)
        wait_for_complaint(target, "a management call has been running for long")
        target.delay_reads("Slow", 0)
        opening.result()
    wait_for_health(target)


def test_an_access_log_that_is_16_mib_behind_drops_lines_and_holds_up_no_request(target, folder, closing):
    s3 = target.s3()
    s3.create_bucket(Bucket="bucket")
    # JSON spells each of these characters with 6 bytes.
    key = "\x01" * 1024
    url = s3.generate_presigned_url("head_object", {"Bucket": "bucket", "Key": key})
    path = url.partition(target.address)[2]
    connection = closing(http.client.HTTPConnection(target.address, timeout=60))

    def request(count):
        for _ in range(count):
            connection.request("HEAD", path)
            with connection.getresponse() as response:
                assert response.status == 404

    pipe = folder / "access.pipe"
    os.mkfifo(pipe)
    with open(os.open(pipe, os.O_RDONLY | os.O_NONBLOCK), "rb"):
        target.rpc("s3_set_options", access_log=str(pipe))
        request(14 * MIB // (6 * len(key)))
        assert metric(target, "s3_access_log_dropped_total") == 0
        request(4 * MIB // (6 * len(key)))
        assert metric(target, "s3_access_log_dropped_total") > 0


def test_the_access_log_has_a_line_for_each_request_and_no_secret(target, folder):
    s3 = target.s3()
    key = 'a\n"é'
    log = folder / "access.log"
    with pytest.raises(RpcError, match="cannot open the access log"):
        target.rpc("s3_set_options", access_log="missing/access.log")
    target.rpc("s3_set_options", access_log=str(log))
    s3.create_bucket(Bucket="bucket")
    request_id = s3.put_object(Bucket="bucket", Key=key, Body=b"123")["ResponseMetadata"]["RequestId"]
    log.rename(folder / "rotated.log")
    target.rpc("s3_set_options", access_log=str(log))
    url = s3.generate_presigned_url("get_object", {"Bucket": "bucket", "Key": "none"})
    connection = http.client.HTTPConnection(target.address)
    connection.request("GET", url.partition(target.address)[2])
    connection.getresponse()
    target.stop()
    _, put = map(json.loads, (folder / "rotated.log").read_text().splitlines())
    expected = {"request_id": request_id, "operation": "PutObject", "user": "main", "key": key, "received_bytes": 3}
    assert expected.items() <= put.items()
    assert json.loads(log.read_text())["error"] == "NoSuchKey"
    both_logs = (folder / "rotated.log").read_text() + log.read_text()
    signature = url.partition("X-Amz-Signature=")[2][:64]
    assert SECRET not in both_logs
    assert signature not in both_logs


def test_top_shows_a_session_and_ends_it(target):
    terminal, program_side = pty.openpty()
    fcntl.ioctl(terminal, termios.TIOCSWINSZ, struct.pack("4H", 40, 120, 0, 0))
    command = [PROGRAMS / "kantele-client", "top", "-s", target.rpc_socket, "--interval", "0.1"]
    shown = bytearray()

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
