"""S3 over Soft-RoCE."""

import http.client
import json
import os
import signal
import socket
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from harness import RpcError, Target, call, malloc, random_bytes, s3_service, wait_until
from harness.examples import check_s3, example
from harness.neighbour import within
from harness.target import MIB, PROGRAMS
from harness.tokens import DIAL_HEADER, HEADER, RdmaWindow, confirmed, receive, send
from harness.window_cases import DATA, Service, WindowCases, assert_stalled_clients_hold_up_nobody

LARGE = 24 * MIB
# The target gives a peer up after this long without progress.
DEADLINE_SECONDS = 4
# With room for the emulator, but not for the deadline to pass twice.
DEADLINE_SECONDS_MAX = 7.9


@pytest.fixture(scope="module")
def service(tmp_path_factory):
    device = call("s3_add_rdma_device", device="rxe0", allow_rc_shim=True)
    target = Target(tmp_path_factory.mktemp("rdma"), [malloc("Ram0", 400), *s3_service("Ram0"), device], ["-m", "0x3"])
    yield Service(target.start())
    print(target.log)
    target.stop()


@pytest.fixture(params=["rc", "shim"])
def new_window(request, service, closing):
    shim_address = service.address if request.param == "shim" else None
    return lambda size=2 * MIB: closing(RdmaWindow(size, shim_address))


@pytest.fixture
def window(new_window):
    return new_window()


@pytest.fixture(scope="module")
def large(service):
    return service.stored(b"\xff" * LARGE)


def queue_pair_owners():
    listed = json.loads(subprocess.check_output(["rdma", "-j", "resource", "show", "qp"]))
    return {(pair["ifname"], pair["lqpn"]): str(pair.get("pid")) for pair in listed}


def queue_pairs(target):
    listings = [queue_pair_owners()]

    # The kernel's listing skips live pairs while others are destroyed, so it counts only when it repeats.
    def repeats():
        listings.append(queue_pair_owners())
        return listings[-1] == listings[-2]

    wait_until(repeats, "the list of queue pairs to settle")
    threads = os.listdir(f"/proc/{target.process.pid}/task")
    return {pair for pair, owner in listings[-1].items() if owner in threads}


def wait_for_first_bytes(window):
    deadline = time.monotonic() + 60
    while not window.memory[0]:
        assert time.monotonic() < deadline, "the transfer did not begin"
        time.sleep(0.001)


class TestWindows(WindowCases):
    pass


@pytest.mark.parametrize("transport", ["rc", "shim"])
def test_our_client_copies_by_rdma_and_http_reads_the_same(service, transport):
    data = random_bytes(6 * MIB + 5)
    target = service.target
    flags = ["--transport", transport, "--no-fallback"]
    (target.folder / "up").write_bytes(data)
    assert f"by {transport}" in target.client("cp", "up", "s3://bucket/copied", "--block", "5m", *flags)
    assert service("GET", "copied").body == data
    target.client("cp", "s3://bucket/copied", "down", "--block", "1000001", *flags)
    assert (target.folder / "down").read_bytes() == data


def accept_token(listener):
    """Takes the next request, and returns its connection, unanswered, and its token."""
    connection, _ = listener.accept()
    connection.settimeout(60)
    with connection.makefile("rb") as head:
        head.readline()
        return connection, {DIAL_HEADER: http.client.parse_headers(head)[DIAL_HEADER]}


def test_our_client_revokes_its_key_after_an_unanswered_request(service):
    """The client talks to a server that never answers. The target then acts on its tokens, as a late server would."""
    key = service.stored(b"late")
    host = service.address.rpartition(":")[0]
    with socket.create_server((host, 0)) as listener:
        listener.settimeout(60)
        environment = service.target.environment() | {"AWS_ENDPOINT_URL": f"http://{host}:{listener.getsockname()[1]}"}
        command = [PROGRAMS / "kantele-client", "cp", f"s3://bucket/{key}", "late", "--transport", "rc"]
        client = subprocess.Popen(command, env=environment, cwd=service.target.folder)
        try:
            broken, revoked_token = accept_token(listener)
            broken.close()
            waiting, current_token = accept_token(listener)
            with waiting:
                assert confirmed(service("GET", key, current_token)) == (200, 4)
                assert service("GET", key, revoked_token).code == "RDMATransferFailed"
        finally:
            client.kill()
            client.wait()


def test_doctor_makes_a_round_trip_in_each_dialect(service):
    lines = [" ".join(line.split()) for line in service.target.client("doctor").splitlines()]
    assert "ok RDMA device rxe0, port 1: RoCE, RC only" in lines
    assert {f"ok round trip by {name}, host memory" for name in ("http", "rc", "shim")} <= set(lines)


def test_dc_on_another_nic_is_reported_or_forbidden(service):
    bench = ["bench", "s3", "bucket", "--size", "1k", "--objects", 1, "--threads", 1, "--transport", "dc", "--json"]
    assert "ConnectX" in json.loads(service.target.client(*bench))["fallbacks"][0]
    assert "ConnectX" in service.target.client(*bench, "--no-fallback", status=1)


def test_eight_client_processes_are_queued_and_never_declined(service):
    def run(index):
        service.target.client("mb", f"s3://eight-{index}")
        flags = ["--threads", 12, "--objects", 1, "--size", "300k", "--verify", "--no-fallback", "--json"]
        return json.loads(service.target.client("bench", "s3", f"eight-{index}", *flags))

    with ThreadPoolExecutor(8) as pool:
        results = list(pool.map(run, range(8)))
    assert {(result["transport"], result["read"]["operations"]) for result in results} == {("rc", 12)}


def test_a_connection_is_used_again_but_not_for_the_next_process(service):
    key = service.stored(b"data")
    before = queue_pairs(service.target)
    for _ in range(2):
        window = RdmaWindow(4096)
        used = []
        for _ in range(3):
            assert confirmed(service("GET", key, window.token())) == (200, 4)
            used.append(queue_pairs(service.target) - before)
        assert len(used[0]) == 1
        assert used == [used[0]] * 3
        window.close()
        wait_until(lambda: queue_pairs(service.target) <= before, "the connection to go")


def test_each_pairing_has_a_fresh_queue_pair_and_ends_with_its_disconnect(service):
    key = service.stored(b"data")
    window = RdmaWindow(4096, service.address)
    assert window.connect(service.address).headers["x-amz-rdma-reply"][4:] != window.peer_record
    response = service("GET", key, window.token() | {"x-amz-rdma-agent": "cuobj"})
    assert confirmed(response)
    assert response.headers["x-amz-rdma-agent"] == "cuobj"
    receive(send(service.address, "POST", "/.s3rdma-rc/disconnect", {"x-amz-rdma-session": window.session}))
    assert service("GET", key, window.token()).headers["x-amz-rdma-reply"] == "501"
    window.close()


def test_a_token_that_names_another_host_is_declined(service):
    token = {DIAL_HEADER: f"{'0' * 20}ffffc0000263:4705:00000001:{1:016x}:{4:016x}"}
    response = service("GET", service.stored(b"data"), token)
    assert response.body == b"data"
    assert "allowed_subnets" in response.headers["x-kantele-rdma-declined"]
    assert "names 192.0.2.99," in response.headers["x-kantele-rdma-declined"]
    assert service("PUT", "never", token).status == 501
    assert service("HEAD", "never").status == 404


def test_a_dc_token_is_declined_by_a_nic_without_dc(service):
    response = service("PUT", "never", {HEADER: f"{1:016x}:00000004:00000001:0000:00011a:1:{'0' * 20}ffffc0000201"})
    assert (response.status, response.headers["x-amz-rdma-reply"], response.headers["etag"]) == (200, "501", None)


@pytest.mark.parametrize("fault", ["wrong key", "dead peer", "killed in mid-transfer", "hang-up"])
def test_a_failed_upload_stores_nothing_leaks_nothing_and_disturbs_nobody(service, new_window, fault):
    target = service.target
    key = service.stored(b"old")
    shared = service.stored(DATA)
    healthy = new_window()
    assert confirmed(service("GET", shared, healthy.token()))
    space = service.free_bytes()
    pairs = queue_pairs(target)
    window = new_window(4 * LARGE)
    window.key ^= 0x55 * (fault == "wrong key")
    if fault == "dead peer":
        window.close()
    connection = send(service.address, "PUT", f"/bucket/{key}", window.token())
    if fault in ("killed in mid-transfer", "hang-up"):
        wait_until(lambda: service.free_bytes() < space - LARGE, "the transfer to begin")
        (connection if fault == "hang-up" else window).close()
    with within(DEADLINE_SECONDS_MAX):
        healthy.memory[: len(DATA)] = bytes(len(DATA))
        assert confirmed(service("GET", shared, healthy.token()))
        assert healthy.memory[: len(DATA)] == DATA
        if fault != "hang-up":
            assert receive(connection).code == "RDMATransferFailed"
    service.wait_for_space(space)
    wait_until(lambda: queue_pairs(target) <= pairs, "the queue pair to go")
    assert service("GET", key).body == b"old"


def test_a_peer_that_never_accepts_fails_at_the_deadline(service, closing):
    window = closing(RdmaWindow(4096))
    window.process.send_signal(signal.SIGSTOP)
    began = time.monotonic()
    assert service("PUT", "never", window.token()).code == "RDMATransferFailed"
    assert DEADLINE_SECONDS <= time.monotonic() - began < DEADLINE_SECONDS_MAX


@pytest.mark.parametrize("method", ["GET", "PUT"])
def test_a_stopped_client_holds_up_nobody_and_its_waiting_requests_fail_with_the_first(launch, closing, method):
    transports = [call("s3_add_rdma_device", device="rxe0"), call("s3_add_shm_listener", socket="s3.sock")]
    service = Service(launch(malloc("Ram0"), *s3_service("Ram0"), *transports))
    stopped = closing(RdmaWindow(2 * MIB))
    healthy = closing(RdmaWindow(MIB))
    # 64 requests connect at once, and the others wait for them.
    seconds = assert_stalled_clients_hold_up_nobody(service, method, [stopped], healthy, requests_each=70)
    assert DEADLINE_SECONDS - 0.5 < seconds < DEADLINE_SECONDS_MAX


@pytest.mark.parametrize("ending", ["error", "hang-up"])
def test_nothing_is_written_after_the_end(service, new_window, large, ending):
    pairs = queue_pairs(service.target)
    window = new_window(LARGE if ending == "hang-up" else 4 * MIB)
    connection = send(service.address, "GET", f"/bucket/{large}", window.token(0, LARGE))
    if ending == "error":
        assert receive(connection).code == "RDMATransferFailed"
    else:
        wait_for_first_bytes(window)
        connection.close()
        wait_until(lambda: queue_pairs(service.target) <= pairs, "the queue pair to go")
    window.memory[:] = bytes(window.size)
    time.sleep(0.5)
    assert window.memory[:] == bytes(window.size)


def test_the_nearest_device_sends_routable_packets_of_its_traffic_class(service):
    script = "sysctl -qw net.ipv4.conf.all.accept_local=1; ip link add veth1 type veth peer name veth2"
    for end in (1, 2):
        script += f"; ip link set veth{end} up; ip addr add 198.51.100.{end}/24 dev veth{end}"
        script += f"; rdma link add rxe{end} type rxe netdev veth{end}"
    subprocess.run(["sh", "-ec", script], check=True)
    service.target.rpc("s3_add_rdma_device", device="rxe1", traffic_class=96, allow_rc_shim=True)
    key = service.stored(b"routed")
    window = RdmaWindow(4096, service.address, "rxe2", "198.51.100.2")
    with socket.socket(socket.AF_PACKET, socket.SOCK_DGRAM, socket.htons(0x0800)) as capture:
        capture.settimeout(30)
        assert confirmed(service("GET", key, window.token()))
        assert window.memory[:6] == b"routed"
        packet = next(packet for packet in iter(lambda: capture.recv(2000), b"") if b"routed" in packet)
    traffic_class = packet[1]
    hop_limit = packet[8]
    source = packet[12:16]
    port = int.from_bytes(packet[22:24])
    assert (traffic_class, hop_limit, socket.inet_ntoa(source), port) == (96, 64, "198.51.100.1", 4791)
    window.close()


def test_devices_are_named_when_wrong(service):
    with pytest.raises(RpcError, match=r"no RDMA device \"mlx5_0\"; this machine has .*rxe0"):
        service.target.rpc("s3_add_rdma_device", device="mlx5_0")
    with pytest.raises(RpcError, match="already been added"):
        service.target.rpc("s3_add_rdma_device", device="rxe0")


def test_the_shim_is_off_by_default_and_a_stop_drains_transfers(launch):
    target = launch(malloc("Ram0"), *s3_service("Ram0"), call("s3_add_rdma_device", device="rxe0"))
    service = Service(target)
    window = RdmaWindow(8 * MIB)
    assert window.connect(service.address).status == 501
    connection = send(service.address, "GET", "/bucket/" + service.stored(b"\xff" * window.size), window.token())
    wait_for_first_bytes(window)
    target.stop()
    assert confirmed(receive(connection)) == (200, window.size)
    assert window.memory[:] == b"\xff" * window.size
    window.close()


def test_the_example_config_serves_rdma(launch, folder):
    check_s3(launch(*example("rdma", folder)), "rc")
