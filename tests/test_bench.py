"""The benchmarks' own machinery: turns, figures, and the load's signatures."""

import json
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest
from harness import PROGRAMS, ROOT, SECRET, malloc, s3_service, wait_until

sys.path.append(str(ROOT))

from bench.report import Report, write_table_and_chart
from bench.results import LatencyRow, Role, Row, Series, ours
from bench.settings import Settings
from bench.turns import Contestant, rates


def is_frozen(process):
    return "(stopped)" in Path(f"/proc/{process.pid}/status").read_text()


def test_only_the_server_whose_turn_it_is_runs():
    servers = [subprocess.Popen(["sleep", "600"]) for _ in range(3)]
    order = []

    def contestant(own):
        def measure():
            wait_until(lambda: all(is_frozen(server) != (server is own) for server in servers), "the others to freeze")
            order.append(own)
            return len(order)

        return Contestant("sleep", measure, own.pid)

    try:
        measured = rates(Settings(seconds=1, repeats=2, has_peers=False), *map(contestant, servers))
        assert [series.rounds for series in measured] == [[1, 4], [2, 5], [3, 6]]
        assert not any(map(is_frozen, servers))
    finally:
        for server in servers:
            server.kill()
            server.wait()


def test_parts_that_ran_apart_make_one_table_and_one_chart(tmp_path):
    references = [Series("A & B", [10, 40, 5], Role.PEER), Series("wire", [40, 80, 120], Role.LIMIT, True)]
    Report("second", rows=[Row("Outdated", "/s", ours(1))]).save(tmp_path)
    Report("second", latencies=[LatencyRow.of("Waits", "alone", [[1, 9], [2, 3], [4, 5]])]).save(tmp_path)
    Report("first", rows=[Row("Reads", "/s", ours(20, 40, 60), references, is_charted=True)]).save(tmp_path)
    write_table_and_chart(tmp_path, ["first", "never run", "second"])

    table = (tmp_path / "results.md").read_text()
    # The ratio of the medians would be 4.
    assert "| Reads | 40 /s | A & B: 10 /s | 2 (1 to 12) |" in table
    assert "|  |  | wire: 80 /s, bound by the load | 0.5 (0.5 to 0.5) |" in table
    assert "| Waits | alone | 6 | 3 | 9 | 9 | 9 | 5 |" in table
    assert "Outdated" not in table

    chart = ElementTree.parse(tmp_path / "results.svg")
    assert {"Reads", "A & B", "40 /s", "10 /s", "80 /s"} <= {text.text for text in chart.iterfind("{*}text")}
    own, peer, limit = (float(bar.get("width")) for bar in chart.findall("{*}rect")[-3:])
    assert (own / limit, peer / limit) == pytest.approx((0.5, 0.125))


def test_the_target_takes_the_signatures_of_the_load_and_stores_each_put(launch):
    target = launch(malloc("Ram"), *s3_service("Ram"))

    def load(work, *flags, secret=SECRET):
        where = ["--address", target.address, "--prefix", "/bench/", "--access-key", "main", "--secret-key", secret]
        command = [PROGRAMS / "kantele-load", "http", work, *where, "--requests-max", "500", "--seconds", "60", *flags]
        return subprocess.run(command, capture_output=True, text=True)

    target.client("mb", "bench")
    answered = [json.loads(load(work).stdout)["http_requests"] for work in ("fill", "get", "put")]
    assert answered == [256, 500, 500]
    assert target.rpc("s3_get_store")["objects"] == 256 + 500
    assert "403" in load("get", secret="wrong").stderr
    assert "length is not 4095" in load("get", "--size", "4095").stderr
