"""NVIDIA's own cuObject library, and the clients that are built on it. Every process here has the DC stand-in."""

import itertools
import json
import os
import subprocess
import sys

import pytest
from harness import ROOT, Target, call, malloc, random_bytes, s3_service
from harness.cuobject import CuObjectWindow
from harness.stand_ins import MULTI_STORAGE_CLIENT, REFUSAL
from harness.target import MIB
from harness.tokens import HEADER, confirmed, element
from harness.window_cases import DATA, Service, WindowCases, manifest


def documented_settings():
    """The first JSON of the manual, for this machine's address."""
    text = (ROOT / "docs/rdma.md").read_text().split("```json")[1].split("```")[0]
    return json.loads(text.replace("192.0.2.10", "192.0.2.1"))


@pytest.fixture(scope="module", autouse=True)
def settings(tmp_path_factory):
    folder = tmp_path_factory.mktemp("settings")
    (folder / "cuobj.json").write_text(json.dumps(documented_settings()))
    os.environ.update(CUFILE_ENV_PATH_JSON=str(folder / "cuobj.json"), CUFILE_LOGFILE_PATH=str(folder / "cufile.log"))


def entries():
    return [malloc("Ram0", 128), *s3_service("Ram0"), call("s3_add_rdma_device", device="rxe0", traffic_class=96)]


@pytest.fixture(scope="module")
def service(tmp_path_factory):
    target = Target(tmp_path_factory.mktemp("cuobject"), entries())
    yield Service(target.start())
    print(target.log)
    target.stop()
    assert REFUSAL not in target.log


@pytest.fixture
def window():
    window = CuObjectWindow(2 * MIB)
    yield window
    window.close()


def dc_bytes(target):
    """Received, and sent."""
    traffic = target.rpc("s3_get_stats")["transports"]["dc"]
    return traffic["received_bytes"], traffic["sent_bytes"]


class TestWindows(WindowCases):
    pass


@pytest.mark.parametrize(("offset", "size"), [(0, 1), (1, 4095), (4095, 4097), (65_537, 262_145), (13, len(DATA))])
def test_odd_sizes_go_both_ways_at_odd_offsets(service, window, offset, size):
    window.memory[offset : offset + size] = DATA[:size]
    assert confirmed(service("PUT", "odd", window.token(offset, size))) == (200, size)
    assert service("GET", "odd").body == DATA[:size]
    window.memory[:] = bytes(window.size)
    assert confirmed(service("GET", "odd", window.token(offset + 3, size))) == (200, size)
    assert window.memory[:] == (bytes(offset + 3) + DATA[:size]).ljust(window.size, b"\0")


def test_parts_come_from_one_registration(service):
    data = random_bytes(11 * MIB, 3)
    window = CuObjectWindow(11 * MIB)
    window.memory[:] = data
    upload = element(service("POST", "joined?uploads").body, "UploadId")
    cuts = [1, 5 * MIB + 4, 10 * MIB + 11, len(data) - 1]
    parts = [
        service("PUT", f"joined?partNumber={number}&uploadId={upload}", window.token(start, end - start))
        for number, (start, end) in enumerate(itertools.pairwise(cuts), 1)
    ]
    assert service("POST", f"joined?uploadId={upload}", body=manifest(parts)).status == 200
    assert service("GET", "joined").body == data[1:-1]
    window.close()


def test_the_suffix_of_older_sdks_names_the_window(service, window):
    token = {HEADER: f"{window.token()[HEADER]}:{window.address + 9:016x}:{4:016x}"}
    assert confirmed(service("GET", service.stored(b"data"), token)) == (200, 4)
    assert window.memory[:14] == bytes(9) + b"data\0"


def client_program(target, module, *arguments, **variables):
    environment = target.environment() | {"PYTHONPATH": f"{ROOT / 'tests'}"} | variables
    command = [sys.executable, "-m", f"harness.{module}", *map(str, arguments)]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    return subprocess.Popen(command, env=environment, cwd=target.folder, text=True, **pipes)


@pytest.mark.timeout(600)
def test_nixl_writes_and_reads_by_dc_and_sees_every_decline(launch, folder):
    target = launch(*entries())
    theirs = random_bytes(2 * MIB, 4)
    service = Service(target)
    assert service("PUT", "theirs", body=theirs).status == 200
    (folder / "up").write_bytes(DATA)

    with client_program(target, "nixl_rdma", "bucket", 4099, NIXL_TELEMETRY_ENABLE="n") as nixl:
        outcomes = []
        for line in nixl.stdout:
            if line.startswith("outcome of "):
                outcomes.append(line.removeprefix("outcome of ").strip())
            elif line == "waiting\n":
                target.rpc("s3_remove_rdma_device", device="rxe0")
                print(file=nixl.stdin, flush=True)
    assert outcomes[:3] == ["WRITE ours: DONE", "READ theirs: DONE", "READ absent: ERR"]
    assert outcomes[3:] == ["WRITE declined: ERR", "READ theirs: ERR"]
    assert nixl.returncode == 0
    assert service("GET", "ours").body == DATA
    assert service("HEAD", "declined").status == 404
    assert (folder / "down").read_bytes() == theirs[4099:][: len(DATA)]
    assert dc_bytes(target) == (len(DATA), len(DATA))


@pytest.mark.timeout(600)
def test_multi_storage_client_moves_objects_parts_and_ranges_by_dc(launch, folder):
    target = launch(*entries())
    joined = DATA * 6
    service = Service(target)
    (folder / "up").write_bytes(DATA)
    path = f"{ROOT / 'tests'}:{MULTI_STORAGE_CLIENT}"
    with client_program(target, "multi_storage_rdma", "bucket", PYTHONPATH=path, OTEL_SDK_DISABLED="true") as client:
        print(client.stdout.read())
    assert client.returncode == 0
    assert service("GET", "whole").body == (folder / "whole").read_bytes() == DATA
    assert service("GET", "parts").body == (folder / "parts").read_bytes() == joined
    assert service("HEAD", "parts").headers["etag"].endswith('-2"')
    assert (folder / "range").read_bytes() == joined[5 * MIB - 1001 :][:70_003]
    assert dc_bytes(target) == (7 * len(DATA), 7 * len(DATA) + 70_003)
