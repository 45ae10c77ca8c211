"""Stores on raid1: legs that are stale, and the runbook of docs/mirrors.md."""

import os
import time

import pytest
from harness import RpcError, aio, call, needs, random_bytes, s3_service, wait_until
from harness.examples import example, free_port
from harness.monitoring import METRICS, metric
from harness.store import Load, contents, fill, refused_open
from harness.target import MIB

pytestmark = needs.current_spdk

EARLY = {f"early{index}": random_bytes(100_000, index) for index in range(5)}
LATE = {f"late{index}": random_bytes(100_000, -index) for index in range(20)}
# Longer than a target lets a raid write to reserved legs just after it has attached them.
OPERATOR_SECONDS = 6
UUID_PREFIX = "6b616e74-656c-4500-8000-00000000000"


def warnings(target):
    return " ".join(target.rpc("s3_get_store")["warnings"])


def forgetful_mirror(folder, mib=64):
    legs = ["left", "right"]
    raid = call("bdev_raid_create", name="Mirror", raid_level="raid1", base_bdevs=legs)
    return [*(aio(folder, leg, mib) for leg in legs), raid]


def test_a_mirror_without_a_superblock_is_formatted_only_when_told(launch, folder):
    target = launch(*forgetful_mirror(folder), call("bdev_split_create", base_bdev="Mirror", split_count=2))
    complaint = 'raid1 "Mirror" has no superblock'
    assert complaint in refused_open(target, "Mirrorp0", create_if_blank=True)
    assert target.rpc_py("s3_open_store", "Mirrorp0", "--create-if-blank", "--allow-unsafe-mirror").returncode == 0
    with pytest.raises(RpcError, match=complaint):
        target.rpc("s3_grow_store", bdev_name="Mirrorp1")
    assert target.rpc_py("s3_grow_store", "Mirrorp1", "--allow-unsafe-mirror").returncode == 0

    target.restart().rpc("s3_open_store", bdev_names=["Mirrorp0", "Mirrorp1"])
    assert complaint in warnings(target) and complaint in target.log


@pytest.mark.parametrize(("stale", "good"), [("left", "right"), ("right", "left")])
def test_a_stale_leg_is_refused_and_the_one_to_keep_is_named(launch, folder, stale, good):
    target = launch(*forgetful_mirror(folder), *s3_service()[1:])
    target.rpc("s3_open_store", bdev_names=["Mirror"], create_if_blank=True, allow_unsafe_mirror=True)
    fill(target.s3(), EARLY)
    target.rpc("bdev_raid_remove_base_bdev", name=stale)
    assert 'raid1 "Mirror" is short of a leg' in warnings(target)
    target.rpc(METRICS["method"], **METRICS["params"])
    assert metric(target, "store_degraded_bdevs") == 1
    fill(target.s3(), LATE)
    target.kill()

    message = refused_open(target.start(), "Mirror")
    assert f'leg "{stale}" of the mirror' in message and f'keep leg "{good}"' in message
    target.rpc("bdev_raid_remove_base_bdev", name=stale)
    target.rpc("s3_open_store", bdev_names=["Mirror"])
    target.rpc("bdev_raid_add_base_bdev", raid_bdev="Mirror", base_bdev=stale)
    wait_until(lambda: "short of a leg" not in warnings(target), "the rebuild")
    target.rpc("bdev_raid_remove_base_bdev", name=good)
    assert contents(target.s3()) == EARLY | LATE


def test_a_leg_that_missed_only_the_last_parts_of_a_large_object_is_refused(launch, folder):
    names = ["first", "Mirror"]
    target = launch(aio(folder, "first", 16), *forgetful_mirror(folder, mib=2048), *s3_service()[1:])
    target.rpc("s3_open_store", bdev_names=names, create_if_blank=True, allow_unsafe_mirror=True)
    s3, where, parts = target.s3(), {"Bucket": "bucket", "Key": "large"}, []
    fill(s3, {"part": random_bytes(5 * MIB)})
    where["UploadId"] = s3.create_multipart_upload(**where)["UploadId"]
    for number in range(1, 281):
        if number == 270:
            target.rpc("bdev_raid_remove_base_bdev", name="left")
        copied = s3.upload_part_copy(**where, PartNumber=number, CopySource="bucket/part")
        parts.append({"PartNumber": number, "ETag": copied["CopyPartResult"]["ETag"]})
    s3.complete_multipart_upload(**where, MultipartUpload={"Parts": parts})
    target.kill()
    with pytest.raises(RpcError, match='keep leg "right"'):
        target.start().rpc("s3_open_store", bdev_names=names)


def test_a_leg_that_cannot_be_read_is_named_and_does_not_stop_a_salvage(launch, folder):
    raid = call("bdev_raid_create", name="Mirror", raid_level="raid1", base_bdevs=["EE_left", "right"])
    target = launch(*forgetful_mirror(folder)[:2], call("bdev_error_create", base_name="left"), raid, *s3_service()[1:])
    target.rpc("s3_open_store", bdev_names=["Mirror"], create_if_blank=True, allow_unsafe_mirror=True)
    fill(target.s3(), EARLY)
    target.rpc("s3_close_store")
    target.rpc("bdev_error_inject_error", name="EE_left", io_type="read", error_type="failure", num=1_000_000)
    assert 'could not read from bdev "EE_left"' in refused_open(target, "Mirror")
    target.rpc("s3_open_store", bdev_names=["Mirror"], salvage=True)
    assert contents(target.s3()) == EARLY


def test_legs_that_a_kill_has_left_unequal_open(launch, folder, closing):
    target = launch(*forgetful_mirror(folder), *s3_service()[1:])
    target.rpc("s3_open_store", bdev_names=["Mirror"], create_if_blank=True, allow_unsafe_mirror=True)
    target.entries.append(call("s3_open_store", bdev_names=["Mirror"]))
    fill(target.s3(), {})
    for number in range(3):
        load = closing(Load(target.s3(), f"round{number}"))
        load.wait_for_more()
        target.kill()
        load.close()
        load.check(target.start().s3())


class Example:
    """configs/mirror-store.json over two of configs/mirror-shelf.json, made as the manual says."""

    def __init__(self, launch, folder):
        self.launch, self.folder, self.port = launch, folder, free_port()
        self.shelves = {number: self.new_shelf(number, uuid=number) for number in (1, 2)}
        entries = example("mirror-store", folder, **{"4420": self.port})
        self.target = launch(*entries, flags=["--json-ignore-init-errors"])
        self.run("bdev_raid_create -n Mirror -r raid1 -s -b", "Shelf1n1 Shelf2n1")
        self.run("s3_open_store Mirror --create-if-blank")
        fill(self.target.s3(), EARLY)
        self.target.flags = []

    def new_shelf(self, number, uuid):
        image = self.folder / f"shelf{number}.img"
        image.write_bytes(b"")
        os.truncate(image, 64 * MIB)
        (self.folder / f"shelf{number}.reservations").unlink(missing_ok=True)
        own = {"shelf1": f"shelf{number}", "127.0.0.1": f"127.0.0.{number}", "store.img": image.name}
        own |= {"4420": self.port, f"{UUID_PREFIX}1": f"{UUID_PREFIX}{uuid}"}
        return self.launch(*example("mirror-shelf", self.folder, **own), name=f"shelf{number}", flags=["-m", "0x2"])

    def run(self, command, *more):
        done = self.target.rpc_py(*command.split(), *more)
        assert done.returncode == 0, done.stdout + done.stderr

    def attach(self, number):
        where = f"-t tcp -f ipv4 -a 127.0.0.{number} -s {self.port} -n nqn.2016-06.io.spdk:shelf{number}"
        self.run(f"bdev_nvme_attach_controller -b Shelf{number} {where}")

    def wait_for_loss(self, number):
        wait_until(lambda: "short of a leg" in warnings(self.target), "the leg's loss")
        wait_until(lambda: f"Shelf{number}'" not in str(self.target.rpc("bdev_nvme_get_controllers")), "its removal")

    def require_all_on(self, number, load):
        """Once the mirror is whole, the other leg can go."""
        wait_until(lambda: "short of a leg" not in warnings(self.target), "the rebuild")
        load.wait_for_more()
        load.close()
        self.target.restart()
        self.shelves[3 - number].kill()
        self.wait_for_loss(3 - number)
        load.check(self.target.s3())
        assert contents(self.target.s3()).items() >= EARLY.items()


@pytest.mark.parametrize("mishap", ["killed", "frozen"])
def test_a_leg_is_lost_under_load_and_comes_back(launch, folder, closing, mishap):
    site = Example(launch, folder)
    load = closing(Load(site.target.s3(), "key", sizes=[9000]))
    load.wait_for_more()
    if mishap == "killed":
        site.shelves[1].kill()
        site.wait_for_loss(1)
        load.wait_for_more()
        site.shelves[1].start()
    else:
        with site.shelves[1].frozen():
            site.wait_for_loss(1)
            load.wait_for_more()
    site.attach(1)
    site.require_all_on(1, load)
    assert load.failures == 0


def test_a_healthy_leg_is_taken_out_and_rebuilt_under_load_again_and_again(launch, folder, closing):
    site = Example(launch, folder)
    load = closing(Load(site.target.s3(), "key", sizes=[100], pause=0))
    for leg in ["Shelf1n1", "Shelf2n1"] * 3:
        load.wait_for_more()
        site.target.rpc("bdev_raid_remove_base_bdev", name=leg)
        site.target.rpc("bdev_raid_add_base_bdev", raid_bdev="Mirror", base_bdev=leg)
        wait_until(lambda: "short of a leg" not in warnings(site.target), "the rebuild")
    load.check(site.target.s3())
    assert load.failures == 0


def test_a_stale_leg_that_is_back_at_a_restart_is_not_believed(launch, folder, closing):
    site = Example(launch, folder)
    site.shelves[1].kill()
    site.wait_for_loss(1)
    fill(site.target.s3(), LATE)
    site.target.kill()
    site.shelves[1].start()
    assert contents(site.target.start().s3()) == EARLY | LATE
    time.sleep(OPERATOR_SECONDS)
    site.run("bdev_raid_add_base_bdev Mirror Shelf1n1")
    site.require_all_on(1, closing(Load(site.target.s3(), "key", sizes=[9000])))


def test_a_leg_that_died_while_the_target_was_down_is_replaced(launch, folder, closing):
    site = Example(launch, folder)
    site.target.kill()
    site.shelves[2].kill()
    site.target.flags = ["--json-ignore-init-errors"]
    site.target.start()
    site.run(f"bdev_null_create StandIn 64 4096 -u {UUID_PREFIX}2")
    time.sleep(OPERATOR_SECONDS)
    site.run("bdev_raid_add_base_bdev Mirror StandIn")
    time.sleep(OPERATOR_SECONDS)
    site.run("bdev_raid_remove_base_bdev StandIn")
    with pytest.raises(RpcError, match="takes no flushes, and passes none on; restart the target"):
        site.target.rpc("s3_open_store", bdev_names=["Mirror"])
    assert "it has no flush" not in warnings(site.target.restart())
    load = closing(Load(site.target.s3(), "key", sizes=[9000]))
    load.wait_for_more()

    site.shelves[2] = site.new_shelf(2, uuid=3)
    site.attach(2)
    site.run("bdev_raid_add_base_bdev Mirror Shelf2n1")
    site.target.flags = []
    site.require_all_on(2, load)
