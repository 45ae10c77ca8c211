"""Every later version opens the stores of earlier ones. The images in data/ are never made again or edited."""

import hashlib
import re
import subprocess

import pytest
from harness import PROGRAMS, aio, call, s3_service
from harness.s3 import Bucket
from harness.shelves import Shelf
from harness.store import BLOCK, NEVER_EXPIRE, describe_store, digest, flip, read_at, scrub, superblock, unpack_format


def test_a_store_of_format_1_opens_with_everything_in_it(folder, launch):
    expected = unpack_format(1, folder)
    state = superblock(folder / "disk0.img")
    assert state.version == 1 and state.checkpoint_address

    disks = [aio(folder, "disk0"), aio(folder, "disk1", block_size=512)]
    target = launch(*disks, NEVER_EXPIRE, call("s3_open_store", bdev_names=["disk1", "disk0"]), *s3_service()[1:])
    assert describe_store(target.s3()) == expected
    assert scrub(target)["damaged"] == []

    # Opening has rewritten some of it.
    s3 = target.restart().s3()
    assert describe_store(s3) == expected
    for bucket, contents in expected.items():
        (upload,) = contents["uploads"]
        (part,) = upload["parts"]
        where = {"Bucket": bucket, "Key": upload["Key"]}
        listed = [{name: part[name] for name in ("PartNumber", "ETag", "ChecksumCRC32")}]
        s3.complete_multipart_upload(**where, UploadId=upload["UploadId"], MultipartUpload={"Parts": listed})
        completed = s3.get_object(**where)
        assert hashlib.md5(completed["Body"].read()).hexdigest() == part["ETag"].strip('"')
        assert completed["Metadata"] == {"state": "open"}


def test_a_store_of_format_1_opens_on_a_shelf_that_it_has_never_reserved(folder, launch):
    expected = unpack_format(1, folder)
    shelves = [Shelf(launch, folder, name) for name in ("disk0", "disk1")]
    store = call("s3_open_store", bdev_names=["disk0n1", "disk1n1"])
    target = launch(*(shelf.attach for shelf in shelves), NEVER_EXPIRE, store, *s3_service()[1:])
    assert describe_store(target.s3()) == expected
    target.kill()
    assert describe_store(target.start().s3()) == expected


def open_image(launch, folder):
    disks = [aio(folder, "disk0"), aio(folder, "disk1", block_size=512)]
    return launch(*disks, NEVER_EXPIRE, call("s3_open_store", bdev_names=["disk0", "disk1"]), *s3_service()[1:])


def test_a_store_of_format_1_moves_to_format_2_only_when_it_needs_to(folder, launch):
    expected = unpack_format(1, folder)
    target = open_image(launch, folder)
    bucket = Bucket(target.s3())
    bucket.put("key", b"data")
    scrub(target)
    assert target.rpc("s3_get_store")["format"] == superblock(folder / "disk0.img").version == 1

    bucket.rename_object(Key="renamed", RenameSource="key")
    assert "moved to format 2, for the feature links" in target.log
    target.kill()
    assert superblock(folder / "disk0.img").version == 2
    bucket = Bucket(target.start().s3(), bucket.name)
    assert bucket.get("renamed") == b"data"
    bucket.delete_object(Key="renamed")
    bucket.delete_bucket()
    assert describe_store(bucket.s3) == expected


def test_a_store_of_format_2_opens_with_everything_in_it(folder, launch):
    expected = unpack_format(2, folder)
    target = open_image(launch, folder)
    assert target.rpc("s3_get_store")["features"] == ["spills", "links", "bucket_settings"]
    for _ in range(2):
        s3 = target.s3()
        assert describe_store(s3) == expected
        settings = [(bucket["quota_bytes"], bucket["cache"]) for bucket in target.rpc("s3_get_buckets")]
        assert settings == [(2**30, True), (2**31, False)]
        for bucket in expected:
            assert [rule["ID"] for rule in s3.get_bucket_lifecycle_configuration(Bucket=bucket)["Rules"]] == [
                "days",
                "abort",
            ]
        # It ends with a checkpoint, which the next start reads.
        assert scrub(target)["damaged"] == []
        target.restart()


def inspect(*paths):
    return subprocess.run([PROGRAMS / "kantele", "--inspect", *paths], capture_output=True, text=True)


@pytest.mark.parametrize("version", [1, 2])
def test_a_store_can_be_printed_and_is_left_as_it_is(folder, version):
    expected = unpack_format(version, folder)
    paths = [folder / "disk1.img", folder / "disk0.img"]
    before = [digest(path) for path in paths]
    done = inspect(*paths)
    assert (done.returncode, done.stderr) == (0, "")
    assert [digest(path) for path in paths] == before

    superblocks, _, rest = done.stdout.partition("\nlog\n")
    log, _, index = rest.partition("\nindex of ")
    assert superblocks.count("superblock of") == 2 and f"format {version}" in superblocks
    assert 'remove object "deleted"' in log and ("spilled log" in log) == (version == 2)
    keys = [key for bucket in expected.values() for key in bucket["objects"]]
    assert re.findall(r'^  object "(.*)" bucket=', index, re.MULTILINE) == keys


def test_printing_says_what_is_wrong_with_a_store(folder):
    unpack_format(1, folder)
    first, second, blank = (folder / name for name in ("disk0.img", "disk1.img", "blank.img"))
    blank.write_bytes(bytes(16 << 20))
    assert "it holds no store" in inspect(blank).stderr
    assert "cannot open" in inspect(folder / "absent").stderr
    alone = inspect(first)
    assert "superblock of" in alone.stdout and "device 1 of the store is missing" in alone.stderr

    device, block = divmod(superblock(first).checkpoint_address, 1 << 48)
    frame_address = int.from_bytes(read_at([first, second][device], block * BLOCK + 24, 8), "little")
    device, block = divmod(frame_address, 1 << 48)
    flip([first, second][device], block * BLOCK)
    damaged = inspect(first, second)
    assert damaged.returncode == 1 and "a frame fails its checksum" in damaged.stderr
    assert 'bucket "logged"' in damaged.stdout
