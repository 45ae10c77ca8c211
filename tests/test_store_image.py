"""Every later version opens the stores of earlier ones. The images in data/ are never made again or edited."""

import hashlib

from harness import aio, call, s3_service
from harness.shelves import Shelf
from harness.store import NEVER_EXPIRE, describe_store, scrub, superblock, unpack_format_1


def test_a_store_of_format_1_opens_with_everything_in_it(folder, launch):
    expected = unpack_format_1(folder)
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
    expected = unpack_format_1(folder)
    shelves = [Shelf(launch, folder, name) for name in ("disk0", "disk1")]
    store = call("s3_open_store", bdev_names=["disk0n1", "disk1n1"])
    target = launch(*(shelf.attach for shelf in shelves), NEVER_EXPIRE, store, *s3_service()[1:])
    assert describe_store(target.s3()) == expected
    target.kill()
    assert describe_store(target.start().s3()) == expected
