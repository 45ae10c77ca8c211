"""SPDK's own driver on the emulated drive, under the driver that VM_NVME names."""

import ctypes
import os
import re
import resource
from pathlib import Path

import pytest
from harness import Target, call, random_bytes, wait_until
from harness.examples import check_gusli, check_s3, example
from harness.gusli import counts
from harness.gusli_wire import BLOCK, Wire
from harness.target import MIB
from harness.tokens import RdmaWindow, confirmed
from harness.window_cases import DATA, Service

HAS_IOMMU = os.environ["VM_NVME"] == "vfio"
DRIVE_BLOCK = 512


def obey_memlock_limit():
    drop_capability = 24
    ipc_lock = 14
    assert ctypes.CDLL(None).prctl(drop_capability, ipc_lock, 0, 0, 0) == 0


def pinned_bytes(target):
    return int(re.search(r"VmLck:\s*(\d+)", Path(f"/proc/{target.process.pid}/status").read_text())[1]) * 1024


def write_and_read_back(target, buffer_bytes, seed):
    """One client's visit, at both ends of its buffer. Returns once the target has let go of that memory."""
    address_spaces = Path(f"/proc/{target.process.pid}/maps")
    with Wire(target.gusli_socket).open() as client:
        # A buffer is announced in the drive's blocks.
        buffer = client.register(client.allocate(buffer_bytes), size=buffer_bytes * BLOCK // DRIVE_BLOCK)
        for source, destination in [(0, buffer_bytes - BLOCK), (buffer_bytes - BLOCK, 0)]:
            buffer.bytes[source : source + BLOCK] = data = random_bytes(BLOCK, seed + source)
            assert client.run("W", buffer.address + source) == BLOCK
            assert client.run("R", buffer.address + destination) == BLOCK
            assert buffer.bytes[destination : destination + BLOCK] == data
    wait_until(lambda: buffer.name not in address_spaces.read_text(), "the buffer's release")


@pytest.fixture(scope="module")
def target(tmp_path_factory):
    folder = tmp_path_factory.mktemp("nvme")
    entries = [*example("nvme", folder), call("s3_add_rdma_device", device="rxe0")]
    target = Target(folder, entries, ["-m", "0x3"], preexec_fn=obey_memlock_limit)
    target.memory_flags = ["--iova-mode", "va"] if HAS_IOMMU else []
    yield target.start()
    target.stop()


@pytest.mark.parametrize("flags", [[], ["--stock"]])
def test_gusli_is_direct_only_behind_an_iommu(target, flags):
    direct, bounced = check_gusli(target, *flags)
    assert (direct > 0, bounced > 0) == (HAS_IOMMU, not HAS_IOMMU)


@pytest.mark.parametrize("buffer_bytes", [5 * MIB, 4 * MIB, 2 * MIB + BLOCK, MIB])
def test_a_client_never_gets_the_mapping_of_the_one_before(target, buffer_bytes):
    for seed in range(3):
        write_and_read_back(target, buffer_bytes, seed)
    assert "left a client's memory in the IOMMU" not in target.log


def test_memory_that_the_iommu_refuses_is_bounced(target):
    limits = resource.prlimit(target.process.pid, resource.RLIMIT_MEMLOCK)
    direct_bytes = counts(target)["direct_bytes"]
    resource.prlimit(target.process.pid, resource.RLIMIT_MEMLOCK, (pinned_bytes(target) + MIB, limits[1]))
    try:
        write_and_read_back(target, 4 * MIB, seed=3)
    finally:
        resource.prlimit(target.process.pid, resource.RLIMIT_MEMLOCK, limits)
    assert counts(target)["direct_bytes"] == direct_bytes


def test_s3_by_rdma_and_as_a_bdev_survives_a_restart(target):
    service = Service(target)
    window = RdmaWindow(len(DATA))
    window.memory[:] = DATA
    assert confirmed(service("PUT", "key", window.token()))
    window.memory[:] = bytes(len(DATA))
    service.address = target.restart().address
    assert confirmed(service("GET", "key", window.token()))
    assert window.memory[:] == DATA
    window.close()
    target.rpc("bdev_object_create", name="Object", bucket="bucket", key="key")
    target.rpc("gusli_create_export", id="12", bdev_name="Object", socket="gusli.sock")
    target.client("cp", "gusli://12", "read", "--socket", "gusli.sock", "--length", len(DATA))
    assert (target.folder / "read").read_bytes() == DATA
    check_s3(target, "shm")
