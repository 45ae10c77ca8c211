"""Which bdevs make up a store, and which are refused."""

import itertools
import shutil
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from harness import RpcError, aio, call, malloc, random_bytes, s3_service, wait_until
from harness.store import SUPERBLOCK_COPIES, contents, digest, fill, read_at, refused, refused_open, write_at
from harness.target import MIB

OBJECTS = {str(size): random_bytes(size, seed=size) for size in (0, 1, 511, 4096, 4097, 65_537, 7 * MIB + 3)}


def create(target, *bdev_names):
    target.rpc("s3_open_store", bdev_names=bdev_names, create_if_blank=True)
    target.rpc("s3_close_store")


def holds_data(image, body):
    data = image.read_bytes()
    return any(body[start : start + 32] in data for start in range(0, len(body), MIB))


def crc32c(data):
    value = 0xFFFFFFFF
    for byte in data:
        value ^= byte
        for _ in range(8):
            value = value >> 1 ^ 0x82F63B78 * (value & 1)
    return value ^ 0xFFFFFFFF


def test_bdevs_of_both_block_sizes_are_striped_and_open_in_any_order(folder, launch):
    block_sizes = {"a": 512, "b": 4096, "c": 512}
    target = launch(*(aio(folder, name, 16, size) for name, size in block_sizes.items()), *s3_service(*block_sizes))
    s3 = target.s3()
    fill(s3, OBJECTS)
    assert all(holds_data(folder / f"{name}.img", OBJECTS[str(7 * MIB + 3)]) for name in block_sizes)
    for order in itertools.permutations(block_sizes):
        target.rpc("s3_close_store")
        target.rpc("s3_open_store", bdev_names=order)
        assert target.rpc("s3_get_store")["bdev_names"] == ["a", "b", "c"]
        assert contents(s3) == OBJECTS


def test_a_store_grows_while_it_takes_writes(folder, launch):
    target = launch(aio(folder, "old", 24), aio(folder, "new", 32, block_size=512), *s3_service("old"))
    s3 = target.s3()
    objects = dict(OBJECTS)
    large = random_bytes(20 * MIB)
    fill(s3, objects)
    assert refused(s3.put_object, Bucket="bucket", Key="large", Body=large)[1] == "StorageFull"
    capacity = target.rpc("s3_get_store")["capacity_bytes"]
    grown = threading.Event()

    def write():
        for number in itertools.takewhile(lambda _: not grown.is_set(), itertools.count()):
            key = f"meanwhile{number % 10}"
            body = random_bytes(5000, seed=number)
            s3.put_object(Bucket="bucket", Key=key, Body=body)
            objects[key] = body

    with ThreadPoolExecutor() as pool:
        writing = pool.submit(write)
        try:
            wait_until(lambda: "meanwhile0" in objects, "a write")
            target.rpc("s3_grow_store", bdev_name="new")
        finally:
            grown.set()
        writing.result()
    assert target.rpc("s3_get_store")["capacity_bytes"] == capacity + 32 * MIB - (128 << 10)
    s3.put_object(Bucket="bucket", Key="large", Body=large)
    saved = {entry["method"]: entry["params"] for entry in target.rpc("framework_get_config", name="s3")}
    assert saved["s3_open_store"]["bdev_names"] == ["old", "new"]
    with pytest.raises(RpcError, match='bdev "new" is in use'):
        target.rpc("s3_grow_store", bdev_name="new")

    target.kill()
    assert "device 1 of the store is missing" in target.refusal()
    target.entries[2] = call("s3_open_store", bdev_names=["new", "old"])
    assert contents(target.start().s3()) == objects | {"large": large}


def test_missing_foreign_duplicated_and_newer_devices_are_refused_by_name(folder, launch):
    target = launch(*(aio(folder, name, 16) for name in ("a0", "a1", "b0", "b1", "copy")))
    create(target, "a0", "a1")
    create(target, "b0", "b1")
    shutil.copyfile(folder / "a1.img", folder / "copy.img")
    for names, message in {
        ("a0",): 'device 1 of the store is missing: it is none of ["a0"]',
        ("a1",): 'device 0 of the store is missing: it is none of ["a1"]',
        ("a0", "absent"): 'bdev "absent" does not exist',
        ("a0", "b1"): 'bdev "b1" does not belong to the store on bdev "a0"',
        ("a0", "a1", "a1"): 'bdev "a1" is listed twice',
        ("a0", "a1", "copy"): 'bdevs "a1" and "copy" are the same device of the store',
        (): "between 1 and 64 bdevs",
    }.items():
        assert message in refused_open(target, *names, create_if_blank=True)

    for offset in SUPERBLOCK_COPIES:
        sector = bytearray(read_at(folder / "b1.img", offset, 508))
        sector[8] = 3
        write_at(folder / "b1.img", offset, sector + crc32c(sector).to_bytes(4, "little"))
    for mode in ("create_if_blank", "salvage"):
        assert 'bdev "b1" has store format 3' in refused_open(target, "b0", "b1", **{mode: True})
    target.rpc("s3_open_store", bdev_names=["a0", "a1"])


def test_only_a_blank_bdev_is_formatted_and_only_when_asked(folder, launch):
    offsets = {"start": 510, "middle": 9 * MIB + 7, "end": 16 * MIB - 1}
    disks = [aio(folder, name, 16) for name in ("blank", "other", *offsets)]
    for name, offset in offsets.items():
        write_at(folder / f"{name}.img", offset, b"\x55")
    target = launch(
        *disks, aio(folder, "tiny", 8), call("bdev_null_create", name="null", num_blocks=8192, block_size=4096)
    )
    assert 'bdev "blank" is blank; set create_if_blank' in refused_open(target, "blank")
    assert f'bdev "tiny" has {8 * MIB} bytes' in refused_open(target, "tiny", create_if_blank=True)
    assert 'bdev "null"' in refused_open(target, "null", create_if_blank=True)
    for name, offset in offsets.items():
        message = refused_open(target, "blank", name, create_if_blank=True)
        assert f'bdev "{name}" holds something other than a store (byte {offset} is not zero)' in message

    create(target, "other")
    target.rpc("s3_open_store", bdev_names=["blank"], create_if_blank=True)
    for name in ("other", *offsets):
        before = digest(folder / f"{name}.img")
        with pytest.raises(RpcError, match=f'bdev "{name}" holds something other'):
            target.rpc("s3_grow_store", bdev_name=name)
        assert digest(folder / f"{name}.img") == before
    assert target.rpc("s3_get_store")["bdev_names"] == ["blank"]


def test_a_store_that_another_process_has_open_is_refused(folder, launch):
    disk = aio(folder, "disk", 16)
    first = launch(disk, *s3_service("disk"), name="first")
    second = launch(disk, name="second")
    assert 'the file of bdev "disk" is in use' in refused_open(second, "disk")
    # Behind another bdev there is no file to lock, as with a namespace of NVMe-oF.
    second.rpc("bdev_error_create", base_name="disk")
    assert 'the store on bdev "EE_disk" is already open elsewhere' in refused_open(second, "EE_disk")
    first.kill()
    second.rpc("s3_open_store", bdev_names=["EE_disk"])


def test_the_operator_is_told_which_bdevs_cannot_promise_durability(folder, launch):
    with tempfile.TemporaryDirectory(dir="/dev/shm") as memory:
        stacked = call("bdev_error_create", base_name="disk")
        disks = [aio(folder, "file", 16), aio(folder, "disk", 16), stacked, malloc("ram", 16)]
        target = launch(*disks, aio(Path(memory), "tmpfs", 16), *s3_service("file", "EE_disk", "ram"))
        target.rpc("s3_grow_store", bdev_name="tmpfs")
        warnings = target.rpc("s3_get_store")["warnings"]
        reasons = {"EE_disk": "bdevs under it", "ram": "it is memory", "tmpfs": "file system in memory"}
        for warning, (name, reason) in zip(warnings, reasons.items(), strict=True):
            assert warning.startswith(f'bdev "{name}" cannot promise durability') and reason in warning
            assert warning in target.log
