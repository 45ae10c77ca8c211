"""Our client and the target by DC, on the stand-ins for a ConnectX and for CUDA."""

import json
import os
import signal
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from harness import PROGRAMS, Target, call, malloc, random_bytes, s3_service, wait_until
from harness.neighbour import healthy_neighbour, within
from harness.stand_ins import DC, GPU, REFUSAL, Trace
from harness.target import MIB
from harness.tokens import DcWindow, confirmed, receive, send
from harness.window_cases import DATA, Service, WindowCases, assert_stalled_clients_hold_up_nobody

LARGE = 24 * MIB
SIZE = 1_500_001
# The target gives a transfer up after 4 s without progress. The rest is for the emulator.
DEADLINE_SECONDS = 4 + 3


@pytest.fixture(scope="module")
def service(tmp_path_factory):
    """With one core, so that all clients share it."""
    entries = [malloc("Ram0", 400), *s3_service("Ram0"), call("s3_add_rdma_device", device="rxe0", allow_rc_shim=True)]
    target = Target(tmp_path_factory.mktemp("dc"), entries, env=os.environ | DC)
    yield Service(target.start())
    print(target.log)
    target.stop()
    assert REFUSAL not in target.log


@pytest.fixture
def shm_listener(service):
    """Only for the tests that ask, since our client prefers shared memory to DC."""
    service.target.rpc("s3_add_shm_listener", socket="s3.sock")
    yield
    service.target.rpc("s3_remove_shm_listener", socket="s3.sock")


@pytest.fixture
def new_window(closing):
    return lambda size=2 * MIB: closing(DcWindow(size))


@pytest.fixture
def window(new_window):
    return new_window()


def bench(service, *flags, bucket="bucket", variables=DC, status=0):
    work = ["--size", SIZE, "--threads", 1, "--objects", 1, "--verify", "--json"]
    output = service.target.client("bench", "s3", bucket, *work, *flags, variables=variables, status=status)
    return output if status else json.loads(output)


def failures(service):
    return service.target.rpc("s3_get_stats")["rdma_failures"]


class TestWindows(WindowCases):
    pass


def test_host_memory_goes_by_dc_unasked(service):
    data = random_bytes(6 * MIB + 5)
    target = service.target
    (target.folder / "up").write_bytes(data)
    assert "by dc" in target.client("cp", "up", "s3://bucket/copied", "--block", "5m", variables=DC)
    assert service("GET", "copied").body == data
    assert "by dc" in target.client("cp", "s3://bucket/copied", "down", "--block", "1000001", variables=DC)
    assert (target.folder / "down").read_bytes() == data


@pytest.mark.parametrize("way", ["dma-buf", "peermem"])
def test_the_nic_reaches_gpu_memory(service, folder, way):
    trace = Trace(folder / "trace")
    result = bench(service, "--gpu", 0, "--no-fallback", variables=GPU | trace.variables | {"CUDA_STAND_IN_REACH": way})
    assert (result["transport"], result["staged"], result["staging_reason"]) == ("dc", False, None)
    assert [(call["kind"], call["is_relaxed"]) for call in trace.calls("register")] == [(way, True)]


def test_gpu_memory_that_the_nic_cannot_reach_is_staged_with_both_reasons(service, folder):
    trace = Trace(folder / "trace")
    variables = GPU | trace.variables | {"CUDA_STAND_IN_REACH": "none"}
    result = bench(service, "--gpu", 0, "--no-fallback", variables=variables)
    assert (result["transport"], result["staged"], result["unchecked_bytes"]) == ("dc", True, 0)
    assert "NOT_SUPPORTED" in result["staging_reason"]
    assert "nvidia_peermem (Bad address" in result["staging_reason"]
    assert {call["kind"] for call in trace.calls("register")} == {"host"}


def test_managed_memory_is_staged_though_it_could_be_registered(service):
    variables = GPU | {"CUDA_STAND_IN_REACH": "peermem", "CUDA_STAND_IN_MANAGED": "1"}
    assert "managed memory" in bench(service, "--gpu", 0, "--no-fallback", variables=variables)["staging_reason"]


def test_doctor_tries_dc_with_both_kinds_of_memory_and_says_why_it_stages(service):
    lines = {" ".join(line.split()) for line in service.target.client("doctor", variables=GPU).splitlines()}
    assert {
        "ok RDMA device rxe0, port 1: RoCE, RC and DC",
        "ok MTU 4096",
        "ok the target's RDMA MTU: 4096",
        "ok round trip by dc, host memory",
        *(f"ok round trip by {dialect}, GPU 0" for dialect in ("dc", "rc", "shim")),
        "ok round trip by http, GPU 0 (staged through host memory): HTTP cannot reach GPU memory",
    } <= lines


@pytest.mark.parametrize(
    ("flags", "unchecked"),
    [
        ([], 0),
        (["--check", "ends"], SIZE - 16_384),
        (["--check", "off"], SIZE),
        (["--gpu", 0], SIZE - 16_384),
        (["--gpu", 0, "--check", "all"], 0),
    ],
)
def test_a_download_says_how_many_bytes_were_not_checked(service, flags, unchecked):
    assert bench(service, "--no-fallback", *flags, variables=GPU)["unchecked_bytes"] == unchecked


@pytest.mark.parametrize(("every", "flags"), [(1, []), (4, []), (1, ["--gpu", 0]), (4, ["--gpu", 0, "--check", "all"])])
def test_bytes_that_are_confirmed_and_never_arrive_are_noticed(service, every, flags):
    lossy = GPU | {"DC_STAND_IN_LOSES_EVERY": str(every)}
    (reason,) = bench(service, *flags, variables=lossy)["fallbacks"]
    assert "did not arrive" in reason
    assert "did not arrive" in bench(service, *flags, "--no-fallback", variables=lossy, status=1)


def test_without_the_check_lost_bytes_pass(service):
    lossy = DC | {"DC_STAND_IN_LOSES_EVERY": "4"}
    assert "verification of" in bench(service, "--check", "off", variables=lossy, status=1)


def test_a_wrong_dc_key_fails_in_time_and_alone(service, window):
    key = service.stored(b"old")
    space = service.free_bytes()
    (service.target.folder / "up").write_bytes(DATA)
    command = ["cp", "up", f"s3://bucket/{key}", "--dc-key", "0x1234", "--no-fallback"]
    # The client tries three times.
    with healthy_neighbour(service, window), within(3 * DEADLINE_SECONDS):
        assert "DC key" in service.target.client(*command, variables=DC, status=1)
    assert service("GET", key).body == b"old"
    service.wait_for_space(space - 128 * 1024)


@pytest.mark.parametrize("method", ["PUT", "GET"])
@pytest.mark.parametrize("fault", ["wrong remote key", "dead", "stopped"])
def test_a_window_that_cannot_be_reached_fails_in_time_and_alone(service, window, new_window, fault, method):
    key = service.stored(DATA)
    broken = new_window()
    if fault == "wrong remote key":
        broken.key ^= 0x55
    elif fault == "dead":
        broken.close()
    else:
        broken.process.send_signal(signal.SIGSTOP)
    with healthy_neighbour(service, window), within(DEADLINE_SECONDS):
        connections = [send(service.address, method, f"/bucket/{key}", broken.token()) for _ in range(8)]
        assert {receive(connection).code for connection in connections} == {"RDMATransferFailed"}
    assert service("GET", key).body == DATA


@pytest.mark.parametrize("method", ["GET", "PUT"])
@pytest.mark.parametrize(("clients", "requests_each"), [(1, 64), (3, 24)])
@pytest.mark.usefixtures("shm_listener")
def test_clients_that_stall_on_the_wire_hold_up_nobody(service, window, new_window, method, clients, requests_each):
    """Each request could have 4 buffers on the wire, and together they could take the whole pool."""
    stalled = [new_window(4 * MIB) for _ in range(clients)]
    seconds = assert_stalled_clients_hold_up_nobody(service, method, stalled, window, requests_each)
    assert seconds < 2 * DEADLINE_SECONDS


def test_a_window_that_dies_in_mid_upload_fails_in_time_and_alone(service, window, new_window):
    key = service.stored(b"old")
    dying = new_window(4 * LARGE)
    with healthy_neighbour(service, window):
        space = service.free_bytes()
        connection = send(service.address, "PUT", f"/bucket/{key}", dying.token())
        wait_until(lambda: service.free_bytes() < space - LARGE, "the transfer to begin")
        dying.close()
        with within(DEADLINE_SECONDS):
            assert receive(connection).code == "RDMATransferFailed"
    service.wait_for_space(space)
    assert service("GET", key).body == b"old"


def test_our_client_killed_in_mid_upload_leaves_nothing_and_disturbs_nobody(service, window):
    target = service.target
    target.client("mb", "s3://killed")
    work = ["bench", "s3", "killed", "--write", "--size", "96m", "--block", "96m", "--threads", "1", "--no-checksum"]
    with healthy_neighbour(service, window):
        space = service.free_bytes()
        with subprocess.Popen([PROGRAMS / "kantele-client", *work], env=target.environment() | DC) as client:
            wait_until(lambda: service.free_bytes() < space - LARGE, "the transfer to begin")
            client.kill()
        with within(DEADLINE_SECONDS):
            service.wait_for_space(space)


def test_eight_clients_at_once_are_all_served_by_dc(service, window):
    def run(index):
        flags = ["--threads", 12, "--objects", 1, "--size", "300k", "--verify", "--no-fallback", "--json"]
        return json.loads(service.target.client("bench", "s3", f"eight-{index}", *flags, variables=DC))

    for index in range(8):
        service.target.client("mb", f"s3://eight-{index}")
    before = failures(service)
    # The neighbour queues with 96 others on an emulated core. Its bound is what MinIO's clients allow a request.
    with healthy_neighbour(service, window, latency_max_seconds=10), within(60), ThreadPoolExecutor(8) as pool:
        results = list(pool.map(run, range(8)))
    assert {(result["transport"], result["read"]["operations"]) for result in results} == {("dc", 12)}
    assert failures(service) == before


def test_nothing_is_written_after_an_error(service, new_window):
    key = service.stored(b"\xff" * LARGE)
    window = new_window(4 * MIB)
    assert service("GET", key, window.token(0, LARGE)).code == "RDMATransferFailed"
    window.memory[:] = bytes(window.size)
    time.sleep(0.5)
    assert window.memory[:] == bytes(window.size)
    assert confirmed(service("GET", key, window.token() | {"range": "bytes=0-2"})) == (206, 3)
