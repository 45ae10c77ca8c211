"""More reactors than SPDK's buffer pools are sized for. They are real, and share the cores that the machine has."""

import ctypes
import os
import subprocess
from pathlib import Path

import pytest
from harness import ROOT, call, export, malloc, needs, s3_service
from harness.gusli import Client, config_line
from harness.store import contents, fill

pytestmark = [needs.root, needs.current_spdk]

CLONE_NEWNS = 0x20000
CORES = 40
NQN = "nqn.2016-06.io.spdk:shelf"
SHELF = [
    malloc("Ram2", 16),
    call("nvmf_create_transport", trtype="TCP"),
    call("nvmf_create_subsystem", nqn=NQN),
    call("nvmf_subsystem_add_ns", nqn=NQN, namespace={"bdev_name": "Ram2"}),
]


def show_many_cores():
    """To the calling process alone."""
    cores = Path("/sys/devices/system/cpu")
    assert ctypes.CDLL(None).unshare(CLONE_NEWNS) == 0
    subprocess.run(["mount", "--make-rprivate", "/"], check=True)
    subprocess.run(["mount", "-t", "tmpfs", "cores", cores], check=True)
    (cores / "online").write_text(f"0-{CORES - 1}\n")
    for core in range(CORES):
        topology = cores / f"cpu{core}/topology"
        topology.mkdir(parents=True)
        (topology / "core_id").write_text(f"{core}\n")


@pytest.mark.parametrize("shelf", [[], SHELF], ids=["alone", "beside a shelf"])
def test_40_reactors_start_and_serve(launch, folder, shelf):
    library = folder / "any_core.so"
    subprocess.run(["gcc", "-shared", "-fPIC", "-o", library, ROOT / "tests/stand_ins/any_core.c"], check=True)
    entries = [malloc("Ram0", 32), malloc("Ram1", 16), *shelf, export("Ram1"), *s3_service("Ram0")]
    popen = {"preexec_fn": show_many_cores, "env": os.environ | {"LD_PRELOAD": library}}
    target = launch(*entries, flags=["-m", f"[0-{CORES - 1}]"], **popen)
    assert len(target.rpc("framework_get_reactors")["reactors"]) == CORES
    fill(target.s3(), {"key": b"data"})
    assert contents(target.s3()) == {"key": b"data"}
    with Client(config_line(target.gusli_socket)) as client:
        client.round_trip()
    # A stop has all reactors use one of DPDK's rings at once, which takes minutes when they are preempted in it.
    target.kill()
