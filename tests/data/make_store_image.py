"""Makes store-vN.tar.xz, and store-vN.json with what it holds. Run it once for each new format version:

cd tests && python -m data.make_store_image
"""

import base64
import hashlib
import json
import tarfile
import tempfile
from pathlib import Path

from harness import Target, aio, s3_service, wait_until
from harness.s3 import Bucket, rule
from harness.store import describe_store, scrub, superblock
from harness.target import MIB

# Of b"123456789", from the catalogue of CRCs. boto3 cannot compute these two by itself.
CHECK_VALUES = {"CRC32C": "e3069283", "CRC64NVME": "ae8b14860a799888"}


def pattern(name, size):
    """It compresses well, and yet no two blocks are alike."""
    return b"".join(f"{name} {at}".encode().ljust(4096, b".") for at in range(0, size, 4096))[:size]


def populate(s3, bucket):
    """Makes every kind of record and of metadata field, and returns the objects' bytes."""
    bodies = {}

    def put(key, body, **params):
        s3.put_object(Bucket=bucket, Key=key, Body=body, **params)
        bodies[key] = body

    def upload(key, sizes, **params):
        where = {"Bucket": bucket, "Key": key}
        where["UploadId"] = s3.create_multipart_upload(**where, ChecksumAlgorithm="CRC32", **params)["UploadId"]
        pieces, parts = [pattern(f"{bucket} {key} {size}", size) for size in sizes], []
        for number, piece in enumerate(pieces, 1):
            part = s3.upload_part(**where, PartNumber=number, Body=piece, ChecksumAlgorithm="CRC32")
            parts.append({"PartNumber": number, "ETag": part["ETag"], "ChecksumCRC32": part["ChecksumCRC32"]})
        return where, parts, b"".join(pieces)

    s3.create_bucket(Bucket=bucket)
    for size in (0, 1, 4096, 65_537, MIB, 2 * MIB + 1):
        put(f"size/{size}", pattern(f"{bucket} {size}", size))
    for algorithm in ("SHA1", "SHA256"):
        put(f"checksum/{algorithm}", pattern(algorithm, 100), ChecksumAlgorithm=algorithm)
    for algorithm, value in CHECK_VALUES.items():
        checksum = base64.b64encode(bytes.fromhex(value)).decode()
        put(f"checksum/{algorithm}", b"123456789", **{f"Checksum{algorithm}": checksum})
    headers = {"ContentType": "text/plain", "CacheControl": "no-cache", "Metadata": {"colour": "blue", "empty": ""}}
    put("described/kannel ä ☃", b"text", Tagging="a=1&b=two", **headers)
    put("retagged", b"text", Tagging="old=1")
    s3.put_object_tagging(Bucket=bucket, Key="retagged", Tagging={"TagSet": [{"Key": "new", "Value": "2"}]})
    put("overwritten", b"old")
    put("overwritten", b"new")
    s3.put_object(Bucket=bucket, Key="deleted", Body=b"gone")
    s3.delete_object(Bucket=bucket, Key="deleted")

    where, parts, bodies["multipart"] = upload("multipart", [5 * MIB + 1, 70_000], Metadata={"state": "completed"})
    s3.complete_multipart_upload(**where, MultipartUpload={"Parts": parts})
    s3.abort_multipart_upload(**upload("aborted", [100])[0])
    upload("open", [9000], Metadata={"state": "open"})

    for key in ("size/4096", f"size/{MIB}", "multipart"):
        s3.copy_object(Bucket=bucket, Key=f"copy of {key}", CopySource=f"{bucket}/{key}")
        bodies[f"copy of {key}"] = bodies[key]
    put("to be renamed", b"text")
    s3.rename_object(Bucket=bucket, Key="renamed", RenameSource="to be renamed")
    bodies["renamed"] = bodies.pop("to be renamed")
    Bucket(s3, bucket).set_rules(
        rule(
            ID="days", Filter={"And": {"Prefix": "none/", "Tags": [{"Key": "a", "Value": "1"}]}}, Expiration={"Days": 9}
        ),
        rule(ID="abort", Prefix="none/", AbortIncompleteMultipartUpload={"DaysAfterInitiation": 2}),
    )
    return bodies


def spill_the_log(target, s3):
    """Makes the index so large that the ring is emptied into a spill, writes until it has been, and cleans up."""
    keys = [f"{number:01024}" for number in range(1000)]
    for key in keys:
        s3.put_object(Bucket="logged", Key=key, Body=b"", Metadata={"filler": "." * 1000})
    wait_until(lambda: "spills" in target.rpc("s3_get_store")["features"], "a spill")
    s3.delete_objects(Bucket="logged", Delete={"Objects": [{"Key": key} for key in keys]})


def make(folder):
    disks = [aio(folder, "disk0", 24), aio(folder, "disk1", 16, block_size=512)]
    target = Target(folder, [*disks, *s3_service("disk0", "disk1")]).start()
    try:
        s3 = target.s3()
        bodies = {"checkpointed": populate(s3, "checkpointed")}
        target.rpc("s3_set_bucket", bucket="checkpointed", quota_bytes=2**30, cache=True)
        # It ends with a checkpoint.
        scrub(target)
        bodies["logged"] = populate(s3, "logged")
        target.rpc("s3_set_bucket", bucket="logged", quota_bytes=2**31)
        spill_the_log(target, s3)
        described = describe_store(s3)
    finally:
        target.kill()
    for bucket, objects in bodies.items():
        found = {key: fields["sha256"] for key, fields in described[bucket]["objects"].items()}
        assert found == {key: hashlib.sha256(body).hexdigest() for key, body in objects.items()}

    stem = Path(__file__).with_name(f"store-v{superblock(folder / 'disk0.img').version}")
    with tarfile.open(f"{stem}.tar.xz", "x:xz") as archive:
        for name in ("disk0.img", "disk1.img"):
            archive.add(folder / name, name)
    Path(f"{stem}.json").write_text(json.dumps(described, indent=1) + "\n")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory(dir="/var/tmp") as path:
        make(Path(path))
