"""Real verbs, stand-ins for DC and CUDA on top of them, and a real NVMe driver."""

import os

import pytest
from harness import stand_ins
from harness.vm import run_in_vm

pytestmark = pytest.mark.timeout(900)


def test_rdma():
    run_in_vm("rdma", "cgroup")


def test_python_by_rdma():
    stand_ins.build()
    run_in_vm("batches", inside=stand_ins.GPU)


def test_dc():
    stand_ins.build()
    run_in_vm("stand_ins", "dc", "cluster")


def test_readiness_for_real_nics():
    stand_ins.build()
    run_in_vm("nics")


def test_nvidias_clients():
    if reason := stand_ins.why_cuobject_is_missing():
        give_up = pytest.fail if os.environ.get("CI") else pytest.skip
        give_up(f"NVIDIA's cuObject library comes from conda-forge, and {reason}")
    stand_ins.build("cuobject")
    run_in_vm("cuobject", inside=stand_ins.DC | {"LD_LIBRARY_PATH": stand_ins.CUOBJECT / "lib"})


@pytest.mark.parametrize("driver", ["vfio", "uio"])
def test_nvme(driver):
    run_in_vm("nvme", VM_NVME=driver, VM_HUGEPAGES="500")
