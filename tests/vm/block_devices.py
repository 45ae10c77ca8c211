"""What docs/block-devices.md says, with the driver that KANTELE_BLOCK_DRIVER names: nbd or ublk."""

import contextlib
import json
import os
import subprocess
from pathlib import Path

import pytest
from harness import RpcError, aio, export, random_bytes, s3_service, wait_until

IS_NBD = os.environ["KANTELE_BLOCK_DRIVER"] == "nbd"
DATA = random_bytes(300_000)


def run(*command):
    subprocess.run(command, env=os.environ | {"PATH": "/usr/sbin:/sbin:/usr/bin:/bin"}, check=True)


def attach(target, bdev_name, number):
    """Returns the path of the new block device."""
    if IS_NBD:
        return Path(target.rpc("nbd_start_disk", bdev_name=bdev_name, nbd_device=f"/dev/nbd{number}"))
    target.rpc("ublk_start_disk", bdev_name=bdev_name, ublk_id=number)
    device = Path(f"/dev/ublkb{number}")
    wait_until(device.exists, device)
    return device


@contextlib.contextmanager
def mounted(device, folder, options):
    place = folder / "mounted"
    place.mkdir(exist_ok=True)
    run("mount", "-o", options, device, place)
    try:
        yield place
    finally:
        run("umount", place)


def test_an_export_and_an_object_are_mounted_and_come_back_with_a_saved_config(launch, folder):
    run("modprobe", "-a", "ext4", "crc32c_generic", "nbd" if IS_NBD else "ublk_drv")
    bdevs = [aio(folder, "Export0", 16, block_size=512), aio(folder, "Store0", 128)]
    target = launch(*bdevs, export("Export0"), *s3_service("Store0"))
    if not IS_NBD:
        target.rpc("ublk_create_target")
    with pytest.raises(RpcError, match="not permitted"):
        attach(target, "Store0", 2)

    disk = attach(target, "Export0", 0)
    run("mkfs.ext4", "-q", "-b", "4096", disk)
    with mounted(disk, folder, "rw") as place:
        (place / "file").write_bytes(DATA)

    # The object is what Gusli reads from the export, so both have seen the kernel's writes.
    target.client("cp", "gusli://11", "disk.img", "--socket", target.gusli_socket)
    target.client("mb", "s3://images")
    target.client("cp", "disk.img", "s3://images/disk.img")
    target.rpc("bdev_object_create", name="Image0", bucket="images", key="disk.img")
    image = attach(target, "Image0", 1)
    with pytest.raises(subprocess.CalledProcessError):
        run("dd", "if=/dev/zero", f"of={image}", "bs=4k", "count=1", "oflag=direct")

    saved = json.loads(target.rpc_py("save_config").stdout)["subsystems"]
    names = [subsystem["subsystem"] for subsystem in saved]
    # Subsystems stop in the reverse order, so the kernel lets go of an object before its store closes.
    assert names.index("s3") < names.index(os.environ["KANTELE_BLOCK_DRIVER"])
    target.entries = [entry for subsystem in saved for entry in subsystem["config"] or []]
    target.restart()
    for device in (disk, image):
        wait_until(device.exists, device)
        run("blockdev", "--setro", device)
        with mounted(device, folder, "ro") as place:
            assert (place / "file").read_bytes() == DATA
