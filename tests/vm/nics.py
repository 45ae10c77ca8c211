"""What a real NIC needs of the target, as far as Soft-RoCE and the DC stand-in can show it."""

import json
import os
import select
import signal
import subprocess
import time
from pathlib import Path

import pytest
from harness import PROGRAMS, RpcError, call, delayed, malloc, s3_service, wait_until
from harness.neighbour import healthy_neighbour
from harness.stand_ins import DC, REFUSAL, Trace
from harness.target import MIB
from harness.tokens import DcWindow, RdmaWindow, confirmed, receive, request, send
from harness.window_cases import DATA, Service

WARM_INITIATORS = 64
SMALL_BENCH = ["bench", "s3", "bucket", "--size", "10k", "--objects", 1, "--threads", 1, "--verify", "--json"]


@pytest.fixture
def trace(folder):
    return Trace(folder / "trace")


@pytest.fixture
def serve(launch, trace):
    """Starts a target that has the stand-in, on these devices."""

    targets = []

    def start(*devices, bdevs=None, **variables):
        added = [call("s3_add_rdma_device", **device) for device in devices]
        entries = [*(bdevs or [malloc("Store")]), *s3_service("Store"), *added]
        targets.append(launch(*entries, env=os.environ | trace.variables | variables))
        return Service(targets[-1])

    yield start
    assert not any(REFUSAL in target.log for target in targets)


def shell(script):
    subprocess.run(["sh", "-ec", script], check=True)


def make_device(interface, address, mtu):
    """Soft-RoCE on an interface, under the same name."""
    shell(f"ip link set {interface} mtu {mtu} up; ip addr add {address} dev {interface}")
    shell(f"rdma link add {interface} type rxe netdev {interface}")


def add_unplugged_device(name, ip):
    """It reaches only itself."""
    shell(f"ip link add {name} type dummy")
    make_device(name, f"{ip}/32", 9000)


def add_cabled_devices(one, other):
    """Two devices that reach each other. Each is given as its name, its IP address and its interface's MTU."""
    shell(f"sysctl -qw net.ipv4.conf.all.accept_local=1; ip link add {one[0]} type veth peer name {other[0]}")
    for name, ip, mtu in (one, other):
        make_device(name, f"{ip}/24", mtu)


def made_initiators(trace):
    return len([call for call in trace.calls("create_qp") if call["kind"] == "initiator"])


def wait_for_initiators(trace):
    wait_until(lambda: made_initiators(trace) >= WARM_INITIATORS, "the initiators to be made")


def discovered(service):
    return request(service.address, "GET", "/.kantele/transports").headers


def device_status(service, name):
    return service.target.rpc("s3_get_stats")["rdma_devices"][name]


def test_initiators_are_ready_before_the_first_request_and_are_used_again(serve, trace, closing):
    service = serve({"device": "rxe0"})
    window = closing(DcWindow(4096))
    key = service.stored(b"data")
    wait_for_initiators(trace)
    for _ in range(20):
        assert confirmed(service("GET", key, window.token())) == (200, 4)
    # A sweep that finds one at work makes another.
    assert made_initiators(trace) <= WARM_INITIATORS + 1
    assert trace.calls("destroy_qp") == []
    assert [(call["kind"], call["is_relaxed"]) for call in trace.calls("register")] == [("host", True)]


def test_no_reactor_makes_or_destroys_a_queue_pair_or_asks_about_a_port(serve, trace, closing):
    add_unplugged_device("second", "192.0.2.70")
    service = serve({"device": "rxe0", "allow_rc_shim": True}, {"device": "second"})
    key = service.stored(b"data")
    for window in map(closing, [DcWindow(4096), RdmaWindow(4096), RdmaWindow(4096, service.address)]):
        assert confirmed(service("GET", key, window.token())) == (200, 4)
        window.key ^= 0x55
        assert service("GET", key, window.token()).code == "RDMATransferFailed"
    service.target.stop()

    calls = trace.calls("create_qp", "modify_qp", "destroy_qp", "create_ah", "query_port", "query_gid_table")
    assert {call["thread"] for call in calls} == {"rdma-make", "rdma-resolve", "rdma-destroy"}
    destroyed = [call["kind"] for call in calls if call["call"] == "destroy_qp"]
    assert destroyed[:3] == ["initiator", "rc", "rc"]


def test_slow_firmware_holds_up_neither_a_neighbour_nor_the_stop(serve, trace, closing):
    service = serve({"device": "rxe0"}, DC_STAND_IN_DESTROY_MS="500")
    key = service.stored(b"\xff" * 8 * MIB)
    broken = closing(DcWindow(8 * MIB))
    healthy = closing(DcWindow(MIB))
    abandoned = closing(DcWindow(8 * MIB))
    broken.key ^= 0x55
    with healthy_neighbour(service, healthy):
        connections = [send(service.address, "GET", f"/bucket/{key}", broken.token()) for _ in range(5)]
        assert {receive(connection).code for connection in connections} == {"RDMATransferFailed"}
        # Each answer has waited for its queue pair's end.
        assert len(trace.calls("destroy_qp")) == 5

    connection = send(service.address, "GET", f"/bucket/{key}", abandoned.token())
    wait_until(lambda: abandoned.memory[0], "the transfer to begin")
    connection.close()
    service.target.stop()


def test_buffers_are_not_reused_while_the_nic_may_still_fill_them(serve, trace, closing):
    """An abandoned upload's reads land late, while a download that would have been given its buffers waits."""
    service = serve({"device": "rxe0"}, DC_STAND_IN_DESTROY_MS="5000")
    key = service.stored(DATA[:MIB])
    uploader = closing(DcWindow(MIB))
    downloader = closing(DcWindow(MIB))
    uploader.memory[:] = b"\xee" * MIB
    wait_for_initiators(trace)

    def begin_while_stopped(window, method):
        paths = len(trace.calls("path"))
        window.process.send_signal(signal.SIGSTOP)
        connection = send(service.address, method, f"/bucket/{key}", window.token())
        wait_until(lambda: len(trace.calls("path")) > paths, "the requests to be posted")
        return connection

    space = service.free_bytes()
    begin_while_stopped(uploader, "PUT").close()
    service.wait_for_space(space)
    download = begin_while_stopped(downloader, "GET")
    time.sleep(0.2)
    uploader.process.send_signal(signal.SIGCONT)
    time.sleep(0.5)
    downloader.process.send_signal(signal.SIGCONT)
    assert confirmed(receive(download)) == (200, MIB)
    assert downloader.memory[:] == DATA[:MIB]


def test_nothing_keeps_a_gid_that_has_been_deleted(serve, trace, closing):
    add_unplugged_device("moving", "192.0.2.73")
    service = serve({"device": "moving"})
    key = service.stored(b"data")
    wait_for_initiators(trace)
    shell("ip addr del 192.0.2.73/32 dev moving; ip addr add 192.0.2.74/32 dev moving")
    wait_until(lambda: len(trace.calls("destroy_qp")) >= WARM_INITIATORS, "the old initiators to go")
    window = closing(DcWindow(4096, "moving", "192.0.2.74"))
    wait_until(lambda: service("GET", key, window.token()).status == 200, "the new address to be used")
    assert window.memory[:4] == b"data"


def test_transfers_to_one_peer_take_several_paths(serve, trace, closing):
    service = serve({"device": "rxe0"})
    window = closing(DcWindow(2 * MIB))
    key = service.stored(DATA)
    for _ in range(16):
        assert confirmed(service("GET", key, window.token())) == (200, len(DATA))
    # Each transfer has several requests, and keeps to its path.
    taken = [call["flow_label"] for call in trace.calls("path")]
    assert len(taken) <= 16
    assert len(trace.calls("create_ah")) == 8
    # This is how mlx5 makes a UDP source port of a label that is not 0.
    assert len({label & 0x3FFF ^ label >> 14 for label in taken if label}) == 8


def test_service_level_and_partition_reach_both_ends(serve, trace, folder):
    target = serve({"device": "rxe0", "service_level": 3, "pkey_index": 2}).target
    clients = Trace(folder / "client's trace")
    flags = ["--service-level", 5, "--pkey-index", 2, "--no-fallback"]
    assert json.loads(target.client(*SMALL_BENCH, *flags, variables=clients.variables))["transport"] == "dc"
    assert {(call["service_level"], call["pkey_index"]) for call in trace.calls("path")} == {(3, 2)}
    assert [(call["service_level"], call["pkey_index"]) for call in clients.calls("target")] == [(5, 2)]

    (saved,) = (entry for entry in target.rpc("framework_get_config", name="s3") if "rdma_device" in entry["method"])
    target.rpc("s3_remove_rdma_device", device="rxe0")
    for wrong, message in [
        ({"service_level": 8}, "service level is 8.* at most 7"),
        ({"pkey_index": 128}, "pkey index is 128.* at most 127"),
        ({"gid_index": 99}, "no GID of index 99"),
    ]:
        with pytest.raises(RpcError, match=message):
            target.rpc("s3_add_rdma_device", device="rxe0", **wrong)
    target.rpc("s3_add_rdma_device", **saved["params"])
    assert target.rpc("s3_get_rdma_devices") == [saved["params"]]
    assert saved["params"].items() >= {"service_level": 3, "pkey_index": 2}.items()
    assert "at most 7" in target.client(*SMALL_BENCH, "--service-level", 8, "--no-fallback", variables=DC, status=1)


def test_the_mtu_is_shown_and_followed_and_our_client_avoids_dc_on_a_mismatch(serve):
    add_cabled_devices(("narrow", "198.51.100.1", 1500), ("wide", "198.51.100.2", 9000))
    service = serve({"device": "narrow"})
    target = service.target
    on_wide = ["--rdma-address", "198.51.100.2"]

    def bench(*flags):
        return json.loads(target.client(*SMALL_BENCH, *on_wide, *flags, variables=DC))

    assert discovered(service)["x-kantele-rdma-mtu"] == "1024"
    assert "with an MTU of 1024" in target.log
    assert bench()["transport"] == "rc"
    forced = bench("--transport", "dc")
    reason = "DC needs equal MTUs, but that of wide is 4096, and the target has 1024"
    assert (forced["transport"], forced["fallbacks"]) == ("http", [reason])
    doctor = [PROGRAMS / "kantele-client", "doctor", *on_wide]
    said = subprocess.run(doctor, env=target.environment() | DC, capture_output=True, text=True, timeout=120)
    assert said.returncode == 1
    assert "the target's RDMA MTU: 1024" in said.stdout
    assert reason in said.stdout
    assert "dc" not in target.rpc("s3_get_stats")["transports"]

    # The initiators that were made for the old MTU must go.
    shell("ip link set narrow mtu 9000")
    wait_until(lambda: discovered(service)["x-kantele-rdma-mtu"] == "4096", "the new MTU")
    assert "now has an MTU of 4096" in target.log
    assert device_status(service, "narrow")["mtu"] == 4096
    assert bench("--no-fallback")["transport"] == "dc"
    assert target.rpc("s3_get_stats")["rdma_failures"] == 0


def test_a_peer_that_one_rail_does_not_reach_is_served_by_the_other(serve, closing):
    # By their addresses, the target's two devices are equally near to the peer.
    add_cabled_devices(("right", "203.0.113.1", 9000), ("peer", "203.0.113.200", 9000))
    add_unplugged_device("wrong", "203.0.113.2")
    service = serve({"device": "wrong"}, {"device": "right"})
    key = service.stored(b"data")
    window = closing(DcWindow(4096, "peer", "203.0.113.200"))
    statuses = [service("GET", key, window.token()).status for _ in range(30)]
    assert sorted(statuses) == [200] * 29 + [500]


def test_a_deep_queue_hides_a_slow_drive_from_a_peer_that_answers(serve, closing):
    bdevs = delayed("Store", 1, mib=128)
    service = serve({"device": "rxe0"}, bdevs=bdevs)
    window = closing(DcWindow(24 * MIB))
    target = service.target
    data = DATA * 22
    key = service.stored(data)
    target.delay_reads("Store", 500_000)
    target.rpc("bdev_set_qd_sampling_period", name="Store", period=100_000)

    def queue_depth():
        return target.iostat("Store")["queue_depth"]

    def download():
        """Returns the response, and the most reads that the drive had at once."""
        connection = send(service.address, "GET", f"/bucket/{key}", window.token())
        depths = []
        while not select.select([connection.sock], [], [], 0.02)[0]:
            depths.append(queue_depth())
        # Until its first sample, SPDK gives the largest number that there is.
        return receive(connection), max(depth for depth in depths if depth < 1 << 32)

    response, depth = download()
    assert confirmed(response) == (200, len(data))
    assert window.memory[: len(data)] == data
    assert depth >= 64

    window.close()
    wait_until(lambda: not queue_depth(), "a new sample")
    response, depth = download()
    # Samples that overlap count a read twice.
    assert response.code == "RDMATransferFailed"
    assert depth <= 2 * 4


def test_a_core_that_is_far_from_the_nic_is_warned_of(serve):
    """A software device has no place in the machine, so sysfs is given one for a moment."""
    service = serve()
    place = Path("/sys/class/infiniband/rxe0").resolve()
    warnings = {}
    for node in (-1, 0, 1):
        shell(f"mkdir -p /run/real; mount --bind {place} /run/real; mount -t tmpfs place {place}")
        try:
            shell(f"cd {place}; ln -s /run/real/* .; mkdir device")
            (place / "device/numa_node").write_text(f"{node}\n")
            (place / "device/local_cpulist").write_text("16-31\n")
            service.target.rpc("s3_add_rdma_device", device="rxe0")
        finally:
            shell(f"umount {place}; umount /run/real")
        warnings[node] = device_status(service, "rxe0")["warnings"]
        service.target.rpc("s3_remove_rdma_device", device="rxe0")
    assert warnings == {-1: [], 0: [], 1: ["S3 core 0 is not on its NUMA node 1, which has cores 16-31"]}
    assert warnings[1][0] in service.target.log


@pytest.mark.parametrize(("tool", "ip"), [("rdma", "192.0.2.71"), ("ip", "192.0.2.72")])
def test_a_device_that_vanishes_is_an_error_and_can_come_back(serve, closing, tool, ip):
    name = f"gone-{tool}"
    add_unplugged_device(name, ip)
    service = serve({"device": name})
    target = service.target
    key = service.stored(b"data")
    window = closing(DcWindow(4096, name, ip))
    assert confirmed(service("GET", key, window.token())) == (200, 4)
    window.close()

    # Soft-RoCE keeps the command waiting until the target has let go.
    deletion = subprocess.Popen([tool, "link", "delete", name])
    wait_until(lambda: device_status(service, name)["state"] == "vanished", "the device to vanish")
    declined = service("GET", key, window.token())
    assert declined.body == b"data"
    assert declined.headers["x-kantele-rdma-declined"].startswith("no_device")
    assert f'"{name}" has vanished' in target.log
    assert discovered(service)["x-kantele-rdma-dialects"] == ""
    # Adding a device makes the connection manager scan again, and close what nobody holds.
    target.rpc("s3_add_rdma_device", device="rxe0")
    target.rpc("s3_remove_rdma_device", device=name)
    assert deletion.wait(60) == 0
    target.rpc("s3_remove_rdma_device", device="rxe0")

    shell(f"ip link delete {name} || true")
    add_unplugged_device(name, ip)
    target.rpc("s3_add_rdma_device", device=name)
    assert confirmed(service("GET", key, closing(DcWindow(4096, name, ip)).token())) == (200, 4)
