"""A store in a sparse file: when the host's file system is full, and when space is freed."""

import os
import subprocess

import pytest
from botocore.exceptions import ClientError
from harness import aio, call, needs, random_bytes, s3_service, wait_until
from harness.monitoring import METRICS, wait_for_complaint
from harness.store import NEVER_EXPIRE, contents, describe_store, fill, get, put_when_possible, refused, unpack_format
from harness.target import MIB

BODY = random_bytes(8 * MIB)


def used_bytes(path):
    return path.stat().st_blocks * 512


def run(*command):
    return subprocess.run(command, check=True, capture_output=True, text=True).stdout.strip()


@pytest.fixture
def host(folder):
    """A small ext4."""
    image = folder / "ext4"
    mount = folder / "host"
    mount.mkdir()
    run("mkfs.ext4", "-q", "-b", "4096", image, "600M")
    run("mount", "-o", "loop", image, mount)
    yield mount
    run("umount", "--lazy", mount)


def take_all_room(host):
    with (host / "ballast").open("ab", buffering=0) as ballast:
        for step in (64 * MIB, MIB, 4096):
            with pytest.raises(OSError, match="No space"):
                while True:
                    os.posix_fallocate(ballast.fileno(), os.fstat(ballast.fileno()).st_size, step)


def put_until_full(s3):
    keys = []
    with pytest.raises(ClientError):
        while True:
            s3.put_object(Bucket="bucket", Key=f"key{len(keys)}", Body=BODY)
            keys.append(f"key{len(keys)}")
    return keys


def require_full_host(s3, bucket="bucket"):
    status, _, message = refused(s3.put_object, Bucket=bucket, Key="more", Body=BODY * 4)
    assert status == 507 and "the host's file system is full" in message


@needs.root
def test_a_full_host_gives_507_and_deletes_and_restarts_work(host, launch):
    target = launch(aio(host, "disk", 16 << 10), *s3_service("disk"), METRICS)
    fill(target.s3(), {})
    keys = put_until_full(target.s3())
    require_full_host(target.s3())
    wait_for_complaint(target, """bdev "disk": the host's file system is full""")

    for end in (target.kill, target.stop):
        take_all_room(host)
        end()
        s3 = target.start().s3()
        require_full_host(s3)
        s3.delete_object(Bucket="bucket", Key=keys.pop())
    for key in keys[4:]:
        s3.delete_object(Bucket="bucket", Key=key)
    s3.put_object(Bucket="bucket", Key="more", Body=BODY * 4)
    assert contents(target.restart().s3()) == dict.fromkeys(keys[:4], BODY) | {"more": BODY * 4}


@needs.root
def test_a_store_of_format_1_starts_and_deletes_on_a_full_host(host, launch):
    expected = unpack_format(1, host)
    for image in host.glob("*.img"):
        run("fallocate", "--dig-holes", image)
    take_all_room(host)
    disks = [aio(host, "disk0"), aio(host, "disk1", block_size=512)]
    target = launch(*disks, NEVER_EXPIRE, call("s3_open_store", bdev_names=["disk0", "disk1"]), *s3_service()[1:])
    assert describe_store(target.s3()) == expected
    bucket = next(iter(expected))
    key, _ = expected[bucket]["objects"].popitem()
    target.s3().delete_object(Bucket=bucket, Key=key)
    target.kill()
    take_all_room(host)
    assert describe_store(target.start().s3()) == expected


@pytest.mark.parametrize("kind", ["file", pytest.param("block device", marks=needs.root)])
def test_freed_space_is_given_back_and_live_data_stays(launch, folder, request, kind):
    disk = aio(folder, "disk", 256)
    image = folder / "disk.img"
    if kind == "block device":
        disk["params"]["filename"] = loop = run("losetup", "--find", "--show", image)
        request.addfinalizer(lambda: run("losetup", "--detach", loop))
    target = launch(disk, *s3_service("disk"))
    assert ("this is a real drive" in target.log) == (needs.IS_FALLBACK and kind == "block device")
    s3 = target.s3()
    objects = {f"key{index}": random_bytes(8 * MIB + index, index) for index in range(12)}
    fill(s3, objects)
    assert used_bytes(image) > 96 * MIB
    for key in list(objects)[::2] + list(objects)[1::4]:
        s3.delete_object(Bucket="bucket", Key=key)
        del objects[key]
    wait_until(lambda: used_bytes(image) < 36 * MIB, "the file to shrink")
    target.kill()
    assert contents(target.start().s3()) == objects


def test_unmapping_can_be_turned_off_and_catches_up_after_a_restart(launch, folder):
    target = launch(aio(folder, "disk", 64), call("s3_set_options", unmap_freed_space=False), *s3_service("disk"))
    fill(target.s3(), {"kept": b"data", "freed": BODY * 4})
    target.s3().delete_object(Bucket="bucket", Key="freed")
    target.restart()
    put_when_possible(target.s3(), "small", b"data")
    assert used_bytes(folder / "disk.img") > 32 * MIB
    assert target.rpc_py("s3_set_options", "--unmap-freed-space", "true").returncode == 0
    wait_until(lambda: used_bytes(folder / "disk.img") < 10 * MIB, "the file to shrink")
    assert get(target.s3(), "kept") == b"data"
