"""Real verbs and a real NVMe driver."""

import pytest
from harness.vm import run_in_vm

pytestmark = pytest.mark.timeout(900)


def test_rdma():
    run_in_vm("rdma")


@pytest.mark.parametrize("driver", ["vfio", "uio"])
def test_nvme(driver):
    run_in_vm("nvme", VM_NVME=driver, VM_HUGEPAGES="500")
