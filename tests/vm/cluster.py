"""A token that is sent to the wrong target of a cluster moves its payload straight from the owner."""

import contextlib
import os

import pytest
from harness import call, random_bytes
from harness.cluster import Cluster
from harness.monitoring import requests_of
from harness.stand_ins import DC
from harness.target import MIB
from harness.tokens import DcWindow, RdmaWindow, confirmed, request

DATA = random_bytes(MIB + 5)


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    def extras(_name):
        return [call("s3_add_rdma_device", device="rxe0")]

    # The emulator can hold a process up for seconds, so the lease is long.
    options = {"extras": extras, "popen": {"env": os.environ | DC}, "lease_seconds": 60}
    with contextlib.closing(Cluster(tmp_path_factory.mktemp("cluster"), "ab", **options)) as running:
        assert request(running.targets[0].address, "PUT", "/bucket").status == 200
        yield running


def payload_bytes(target):
    """By transport."""
    transports = target.rpc("s3_get_stats")["transports"]
    return {name: traffic["received_bytes"] + traffic["sent_bytes"] for name, traffic in transports.items()}


@pytest.mark.parametrize(("dialect", "new_window"), [("rc", RdmaWindow), ("dc", DcWindow)])
def test_only_the_head_passes_through_the_front(cluster, closing, dialect, new_window):
    front, owner = cluster.targets
    path = f"/bucket/{next(cluster.keys_on('b', 'bucket'))}"
    window = closing(new_window(2 * MIB))
    at_front = payload_bytes(front)

    window.memory[: len(DATA)] = DATA
    stored = request(front.address, "PUT", path, window.token(0, len(DATA)))
    assert (confirmed(stored), stored.headers["x-kantele-forwarded"]) == ((200, len(DATA)), "true")
    window.memory[:] = bytes(window.size)
    assert confirmed(request(front.address, "GET", path, window.token())) == (200, len(DATA))
    assert window.memory[: len(DATA)] == DATA
    assert payload_bytes(front) == at_front
    assert payload_bytes(owner)[dialect] == 2 * len(DATA)


def test_our_client_moves_payloads_by_rdma_to_and_from_each_owner(cluster):
    front = cluster.targets[0]
    forwarded = requests_of(front, "Forwarded")
    flags = ["--size", "100k", "--objects", "8", "--threads", "1", "--verify", "--transport", "rdma", "--no-fallback"]
    gets = [requests_of(target, "GetObject") for target in cluster.targets]
    front.client("bench", "s3", "s3://bucket", *flags)
    assert all(requests_of(target, "GetObject") > count for target, count in zip(cluster.targets, gets, strict=True))
    assert requests_of(front, "Forwarded") == forwarded
