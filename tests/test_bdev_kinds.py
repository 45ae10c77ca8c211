"""What the bdevs and modules of current SPDK do that those of 20.07 do not."""

import uuid
from pathlib import Path

import pytest
from harness import RpcError, aio, call, export, malloc, needs, s3_service, wait_until
from harness.gusli import Client, config_line
from harness.shelves import Shelf

RAID5F = call("bdev_raid_create", name="Odd", raid_level="raid5f", strip_size_kb=64, base_bdevs=["A", "B", "C"])
ZONED = call("bdev_zone_block_create", name="Odd", base_bdev="A", zone_capacity=1024, optimal_open_zones=1)
SEPARATE_METADATA = call("bdev_malloc_create", name="Odd", num_blocks=8192, block_size=4096, md_size=8)


@needs.current_spdk
@pytest.mark.parametrize(
    ("odd", "complaint"), [(RAID5F, "units of 32 blocks"), (ZONED, "zoned"), (SEPARATE_METADATA, "metadata")]
)
def test_a_bdev_that_cannot_take_every_write_is_refused_by_name(launch, odd, complaint):
    target = launch(*(malloc(name, 32) for name in "ABC"))
    try:
        target.rpc(odd["method"], **odd["params"])
    except RpcError:
        if odd is not RAID5F:
            raise
        pytest.skip("this SPDK was built without raid5f")
    for use in (s3_service("Odd")[0], export("Odd")):
        with pytest.raises(RpcError, match=f'bdev "Odd" .*{complaint}'):
            target.rpc(use["method"], **use["params"])


@needs.current_spdk
def test_flushes_go_to_nvme_unless_they_are_turned_off(launch, folder):
    def sends_flushes(target):
        entries = target.rpc("framework_get_config", name="bdev")
        return next(entry for entry in entries if entry["method"] == "bdev_nvme_set_options")["params"]["enable_flush"]

    shelf = Shelf(launch, folder)
    target = launch()
    assert target.rpc_py("bdev_nvme_set_options", "--keep-alive-timeout-ms", "9000").returncode == 0
    assert sends_flushes(target)
    target.stop()

    target = launch(call("bdev_nvme_set_options", enable_flush=False), shelf.attach, *s3_service("Shelfn1"))
    assert "SPDK sends it no flushes" in target.rpc("s3_get_store")["warnings"][0]


@needs.current_spdk
def test_the_modules_of_the_installed_spdk_are_linked(launch):
    methods = set(launch().rpc("rpc_get_methods"))
    assert methods >= {"keyring_file_add_key", "nbd_start_disk", "accel_error_inject_error", "bdev_passthru_create"}


@needs.current_spdk
def test_reactors_do_not_sleep_during_a_rebuild(launch):
    def sleeps():
        statuses = (path.read_text() for path in Path(f"/proc/{target.process.pid}/task").glob("*/status"))
        reactors = (status for status in statuses if status.startswith("Name:\treactor_1"))
        return sum(int(status.split("\nvoluntary_ctxt_switches:")[1].split()[0]) for status in reactors)

    def is_rebuilding():
        return "process" in target.rpc("bdev_raid_get_bdevs", category="all")[0]

    raid = call("bdev_raid_create", name="Mirror", raid_level="raid1", base_bdevs=["A", "B"])
    slowly = call("bdev_raid_set_options", process_max_bandwidth_mb_sec=32)
    target = launch(slowly, malloc("A"), malloc("B"), raid, flags=["-m", "0x3"])
    target.rpc("bdev_raid_remove_base_bdev", name="B")
    target.rpc("bdev_raid_add_base_bdev", raid_bdev="Mirror", base_bdev="B")
    wait_until(is_rebuilding, "the rebuild")
    before = sleeps()
    wait_until(lambda: not is_rebuilding(), "its end")
    # Each of its 64 MiB would have woken the reactor.
    assert sleeps() - before < 32
    wait_until(lambda: sleeps() - before > 32, "sleep to resume")


def serve(way, bdev):
    if way == "export":
        return [export(bdev)]
    if way == "split":
        return [call("bdev_split_create", base_bdev=bdev, split_count=2), export(f"{bdev}p0")]
    nqn = "nqn.2016-06.io.spdk:shelf"
    return [
        call("nvmf_create_transport", trtype="TCP"),
        call("nvmf_create_subsystem", nqn=nqn),
        call("nvmf_subsystem_add_ns", nqn=nqn, namespace={"bdev_name": bdev}),
    ]


@pytest.mark.parametrize("way", ["export", "split", "nvmf"])
@pytest.mark.parametrize("superblock", ["lvol", pytest.param("raid", marks=needs.current_spdk)])
def test_a_superblock_that_a_client_wrote_does_not_block_the_next_start(launch, folder, superblock, way):
    disk = aio(folder, "disk", 64)
    if not needs.IS_FALLBACK:
        disk["params"]["uuid"] = str(uuid.uuid4())
    writer = launch(disk, malloc("Ram"))
    if superblock == "lvol":
        writer.rpc("bdev_lvol_create_lvstore", bdev_name="disk", lvs_name="theirs")
    else:
        writer.rpc("bdev_raid_create", name="Theirs", raid_level="raid1", base_bdevs=["disk", "Ram"], superblock=True)
    writer.stop()

    target = launch(disk, *serve(way, "disk"))
    assert target.rpc("bdev_lvol_get_lvstores") == target.rpc("bdev_raid_get_bdevs", category="all") == []
    if way != "nvmf":
        with Client(config_line(target.gusli_socket)) as client:
            client.round_trip()
