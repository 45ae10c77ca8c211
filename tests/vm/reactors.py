"""More reactors than SPDK's buffer pools are sized for."""

import os

import pytest
from harness import Target, call, export, malloc, s3_service
from harness.examples import check_gusli

CORES = os.cpu_count()


@pytest.mark.parametrize("transports", [[], [call("nvmf_create_transport", trtype="TCP")]], ids=["alone", "nvmf"])
def test_a_reactor_on_each_core_starts_with_a_store_and_an_export(tmp_path, transports):
    entries = [malloc("Ram0", 32), malloc("Ram1", 32), *transports, export("Ram1"), *s3_service("Ram0")]
    target = Target(tmp_path, entries, ["-m", f"[0-{CORES - 1}]"]).start()
    assert len(target.rpc("framework_get_reactors")["reactors"]) == CORES > 32
    assert target.rpc("s3_get_store")["writable"]
    check_gusli(target)
    target.stop()
