"""Looking at a store's files from outside, by the byte layouts of docs/store-format.md."""

import hashlib
import itertools
import json
import os
import struct
import tarfile
import threading
from typing import NamedTuple

import pytest
from botocore.exceptions import ClientError, ConnectionError, HTTPClientError

from .target import ROOT, RpcError, call, random_bytes, wait_until

BLOCK = 4096
SUPERBLOCK_COPIES = (0, 16 * BLOCK)
LOG_START = 32 * BLOCK
# Or else the open uploads of a saved image would expire once it is a week old.
NEVER_EXPIRE = call("s3_set_options", upload_expiry_seconds=2**32 - 1)


class Superblock(NamedTuple):
    """The fields of a superblock that tests look at."""

    version: int
    log_blocks: int
    first_sequence: int
    checkpoint_address: int


def read_at(path, offset, count):
    with path.open("rb") as file:
        return os.pread(file.fileno(), count, offset)


def write_at(path, offset, data):
    with path.open("r+b") as file:
        os.pwrite(file.fileno(), data, offset)
        os.fdatasync(file.fileno())


def flip(path, offset):
    """Damages one bit of the byte at the offset."""
    (byte,) = read_at(path, offset, 1)
    write_at(path, offset, bytes([byte ^ 1]))


def digest(path):
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").digest()


def superblock(path):
    """Reads the first copy of the superblock."""
    layout = struct.Struct("<8xI40xIQ8xQ")
    return Superblock(*layout.unpack(read_at(path, 0, layout.size)))


def unpack_format(version, folder):
    """Makes disk0.img and disk1.img, and returns what `describe_store` must find on them."""
    with tarfile.open(ROOT / f"tests/data/store-v{version}.tar.xz") as archive:
        for name in ("disk0.img", "disk1.img"):
            (folder / name).write_bytes(archive.extractfile(name).read())
    return json.loads((ROOT / f"tests/data/store-v{version}.json").read_text())


def refused(request, /, **params):
    """The HTTP status, code and message of an S3 request that must fail."""
    with pytest.raises(ClientError) as caught:
        request(**params)
    response = caught.value.response
    return response["ResponseMetadata"]["HTTPStatusCode"], response["Error"]["Code"], response["Error"]["Message"]


def refused_open(target, *bdev_names, **params):
    """The message of an open that must fail, and must leave every file as it is."""
    before = {path: digest(path) for path in target.folder.glob("*.img")}
    with pytest.raises(RpcError) as caught:
        target.rpc("s3_open_store", bdev_names=bdev_names, **params)
    assert {path: digest(path) for path in before} == before
    return str(caught.value)


def fill(s3, objects):
    """Makes the bucket "bucket", which the functions below use too, with these bodies by their keys."""
    s3.create_bucket(Bucket="bucket")
    for key, body in objects.items():
        s3.put_object(Bucket="bucket", Key=key, Body=body)


def get(s3, key, **params):
    return s3.get_object(Bucket="bucket", Key=key, **params)["Body"].read()


def try_put(s3, key, body, bucket="bucket"):
    """Returns whether the PUT was acknowledged. A refusal must be the server's fault."""
    try:
        s3.put_object(Bucket=bucket, Key=key, Body=body)
    except ClientError as refusal:
        assert refusal.response["ResponseMetadata"]["HTTPStatusCode"] >= 500, refusal
        return False
    except (ConnectionError, HTTPClientError):
        return False
    return True


def put_when_possible(s3, key, body, bucket="bucket"):
    wait_until(lambda: try_put(s3, key, body, bucket), "writes to resume")


class Load:
    """Uploads in the background, on three threads, and goes on after failures. An object's key seeds its bytes."""

    def __init__(self, s3, prefix, sizes=(100, 9000, 300_001), pause=0.02):
        # The size of each acknowledged object, by its key.
        self.sizes = {}
        self.failures = 0
        self.stopping = threading.Event()
        self.threads = []
        for index in range(3):
            thread = threading.Thread(target=self.upload, args=(s3, f"{prefix}{index}-", sizes, pause))
            thread.start()
            self.threads.append(thread)

    def upload(self, s3, prefix, sizes, pause):
        for number, size in enumerate(itertools.cycle(sizes)):
            if self.stopping.wait(pause):
                return
            key = f"{prefix}{number}"
            if try_put(s3, key, random_bytes(size, key)):
                self.sizes[key] = size
            else:
                self.failures += 1

    def wait_for_more(self):
        """Waits until a dozen more uploads have been acknowledged."""
        goal = len(self.sizes) + 12
        wait_until(lambda: len(self.sizes) >= goal, "some uploads")

    def close(self):
        self.stopping.set()
        for thread in self.threads:
            thread.join()

    def check(self, s3):
        """Stops the load, and checks that every acknowledged object is whole."""
        self.close()
        for key, size in self.sizes.items():
            assert get(s3, key) == random_bytes(size, key), key


def contents(s3):
    """The bytes of every object, by its key."""
    bodies = {}
    for page in s3.get_paginator("list_objects_v2").paginate(Bucket="bucket"):
        for entry in page.get("Contents", []):
            bodies[entry["Key"]] = get(s3, entry["Key"])
    return bodies


def scrub(target):
    """Runs a scrub to its end, and returns its result."""
    target.rpc("s3_start_scrub")
    wait_until(lambda: target.rpc("s3_get_scrub")["state"] != "running", "the scrub's end")
    return target.rpc("s3_get_scrub")


def plain(response, *names):
    """Those of the named fields that the response has, with times as text so that JSON can hold them."""
    fields = {}
    for name in names:
        if name in response:
            is_time = name in ("LastModified", "Initiated")
            fields[name] = str(response[name]) if is_time else response[name]
    return fields


def describe_object(s3, **where):
    """Describes an object by a fixed set of fields, so that a later version may answer with more."""
    response = s3.get_object(**where, ChecksumMode="ENABLED")
    checksums = [f"Checksum{name}" for name in ("CRC32", "CRC32C", "CRC64NVME", "SHA1", "SHA256", "Type")]
    headers = ["ContentLength", "ContentType", "CacheControl", "ETag", "LastModified", "Metadata"]
    attributes = s3.get_object_attributes(**where, ObjectAttributes=["ObjectParts"])
    parts = attributes.get("ObjectParts", {}).get("Parts", [])
    return plain(response, *headers, *checksums) | {
        "sha256": hashlib.sha256(response["Body"].read()).hexdigest(),
        "tags": s3.get_object_tagging(**where)["TagSet"],
        "parts": [plain(part, "PartNumber", "Size", *checksums) for part in parts],
    }


def describe_bucket(s3, bucket):
    def describe_upload(upload):
        parts = s3.list_parts(Bucket=bucket, Key=upload["Key"], UploadId=upload["UploadId"])["Parts"]
        parts = [plain(part, "PartNumber", "Size", "ETag", "ChecksumCRC32", "LastModified") for part in parts]
        # The id as the images' releases wrote it, which must keep working.
        old_id = upload["UploadId"].removeprefix("upload-")
        return plain(upload, "Key", "Initiated") | {"UploadId": old_id, "parts": parts}

    keys = [entry["Key"] for entry in s3.list_objects_v2(Bucket=bucket)["Contents"]]
    return {
        "objects": {key: describe_object(s3, Bucket=bucket, Key=key) for key in keys},
        "uploads": [describe_upload(upload) for upload in s3.list_multipart_uploads(Bucket=bucket)["Uploads"]],
    }


def describe_store(s3):
    """All that S3 tells of a store's buckets, objects and open uploads."""
    names = [bucket["Name"] for bucket in s3.list_buckets()["Buckets"]]
    return {name: describe_bucket(s3, name) for name in names}
