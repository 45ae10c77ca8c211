"""Every later version opens the stores of earlier ones. The images in data/ are never made again or edited."""

import hashlib
import json
import tarfile

from harness import ROOT, aio, call, s3_service
from harness.store import describe_store, scrub, superblock


def test_a_store_of_format_1_opens_with_everything_in_it(folder, launch):
    expected = json.loads((ROOT / "tests/data/store-v1.json").read_text())
    with tarfile.open(ROOT / "tests/data/store-v1.tar.xz") as archive:
        for name in ("disk0.img", "disk1.img"):
            (folder / name).write_bytes(archive.extractfile(name).read())
    state = superblock(folder / "disk0.img")
    assert state.version == 1 and state.checkpoint_address

    # Or else the open uploads would expire once the image is a week old.
    never_expire = call("s3_set_options", upload_expiry_seconds=2**32 - 1)
    disks = [aio(folder, "disk0"), aio(folder, "disk1", block_size=512)]
    target = launch(*disks, never_expire, call("s3_open_store", bdev_names=["disk1", "disk0"]), *s3_service()[1:])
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
