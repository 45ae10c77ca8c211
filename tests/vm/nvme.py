"""SPDK's own driver on the emulated drive, under the driver that VM_NVME names."""

import os

import pytest
from harness import Target, call
from harness.examples import check_gusli, check_s3, example
from harness.tokens import RdmaWindow, confirmed
from harness.window_cases import DATA, Service

HAS_IOMMU = os.environ["VM_NVME"] == "vfio"


@pytest.fixture(scope="module")
def target(tmp_path_factory):
    folder = tmp_path_factory.mktemp("nvme")
    target = Target(folder, [*example("nvme", folder), call("s3_add_rdma_device", device="rxe0")], ["-m", "0x3"])
    target.memory_flags = ["--iova-mode", "va"] if HAS_IOMMU else []
    yield target.start()
    target.stop()


@pytest.mark.parametrize("flags", [[], ["--stock"]])
def test_gusli_is_direct_only_behind_an_iommu(target, flags):
    direct, bounced = check_gusli(target, *flags)
    assert (direct > 0, bounced > 0) == (HAS_IOMMU, not HAS_IOMMU)


def test_s3_by_rdma_and_as_a_bdev_survives_a_restart(target):
    service, window = Service(target), RdmaWindow(len(DATA))
    window.memory[:] = DATA
    assert confirmed(service("PUT", "key", window.token()))
    window.memory[:] = bytes(len(DATA))
    service.address = target.restart().address
    assert confirmed(service("GET", "key", window.token())) and window.memory[:] == DATA
    window.close()
    target.rpc("bdev_object_create", name="Object", bucket="bucket", key="key")
    target.rpc("gusli_create_export", id="12", bdev_name="Object", socket="gusli.sock")
    target.client("cp", "gusli://12", "read", "--socket", "gusli.sock", "--length", len(DATA))
    assert (target.folder / "read").read_bytes() == DATA
    check_s3(target, "shm")
