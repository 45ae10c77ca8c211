"""Exports and objects as block devices of the VM's kernel."""

import os

import pytest
from harness import needs
from harness.vm import run_in_vm

pytestmark = [needs.current_spdk, pytest.mark.timeout(900)]


def run_with(driver):
    # scripts/rpc.py needs SPDK_DIR in the VM too.
    run_in_vm("block_devices", KANTELE_BLOCK_DRIVER=driver, SPDK_DIR=os.environ.get("SPDK_DIR", ""))


def test_nbd():
    run_with("nbd")


@pytest.mark.skipif("VM_KERNEL" not in os.environ, reason="needs VM_KERNEL to name a kernel with ublk_drv")
def test_ublk(launch):
    if "ublk_start_disk" not in launch().rpc("rpc_get_methods"):
        pytest.skip("needs an SPDK that was built with ublk")
    run_with("ublk")
