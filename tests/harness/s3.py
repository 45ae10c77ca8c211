"""Targets and buckets for the tests of the S3 gateway."""

import base64
import hashlib
import itertools
import re
import subprocess
import tempfile
import zlib
from functools import cache, partial
from pathlib import Path

import pytest
import xxhash
from botocore.exceptions import ClientError

from .target import MIB, Target, aio, random_bytes, s3_service

ALGORITHMS = ["CRC32", "CRC32C", "CRC64NVME", "SHA1", "SHA256", "SHA512", "MD5", "XXHASH64", "XXHASH3", "XXHASH128"]
# The smallest part that may have another part behind it.
PART = random_bytes(5 * MIB)
bucket_numbers = itertools.count()


class Bucket:
    """A bucket that has the methods of a boto3 client, with Bucket filled in."""

    def __init__(self, s3, name=None):
        self.s3 = s3
        self.name = name or f"bucket-{next(bucket_numbers)}"
        if not name:
            self.create_bucket()

    def __getattr__(self, method):
        return partial(getattr(self.s3, method), Bucket=self.name)

    def put(self, key, body=b"", **params):
        return self.put_object(Key=key, Body=body, **params)

    def get(self, key, **params):
        return self.get_object(Key=key, **params)["Body"].read()

    def set_rules(self, *rules):
        return self.put_bucket_lifecycle_configuration(LifecycleConfiguration={"Rules": list(rules)})

    def pages(self, listing, size, **params):
        paginator = self.s3.get_paginator(listing)
        return paginator.paginate(Bucket=self.name, PaginationConfig={"PageSize": size}, **params)

    def stored_keys(self):
        return [entry["Key"] for page in self.pages("list_objects_v2", 1000) for entry in page.get("Contents", [])]

    def begin(self, key, *bodies, **params):
        upload = Upload(self, key, params)
        for number, body in enumerate(bodies, 1):
            upload.add(number, body)
        return upload


class Upload:
    """A multipart upload that remembers its parts. It has its bucket's methods, with Key and UploadId filled in."""

    def __init__(self, bucket, key, params):
        self.bucket = bucket
        self.parts = {}
        self.where = {"Key": key, "UploadId": bucket.create_multipart_upload(Key=key, **params)["UploadId"]}

    def __getattr__(self, method):
        return partial(getattr(self.bucket, method), **self.where)

    def add(self, number, body, **params):
        self.note(number, self.upload_part(PartNumber=number, Body=body, **params))

    def note(self, number, response):
        kept = {name: value for name, value in response.items() if name.startswith(("ETag", "Checksum"))}
        self.parts[number] = {"PartNumber": number} | kept

    def complete(self, numbers=None, **params):
        parts = [self.parts[number] for number in (sorted(self.parts) if numbers is None else numbers)]
        return self.complete_multipart_upload(MultipartUpload={"Parts": parts}, **params)


def fixtures():
    """Makes a module's fixtures: `target`, which its tests share, and `bucket`, which is new for each test."""

    @pytest.fixture(scope="module")
    def target():
        with tempfile.TemporaryDirectory(prefix="kantele-", dir="/var/tmp") as path:
            running = Target(Path(path), [aio(Path(path), "Disk", 2048), *s3_service("Disk")]).start()
            yield running
            running.stop()

    client = cache(Target.s3)

    @pytest.fixture
    def bucket(target):
        return Bucket(client(target))

    return target, bucket


def error_code(request, /, *arguments, **params):
    """The S3 error code of a request that must fail. For a HEAD, whose response has no body, it is the status."""
    with pytest.raises(ClientError) as caught:
        request(*arguments, **params)
    return caught.value.response["Error"]["Code"]


def free_bytes(target):
    return target.rpc("s3_get_store")["free_bytes"]


def peak_mib(target):
    """The target's peak memory, without SPDK's fixed memory, which holds the I/O buffers and is touched gradually."""
    status = Path(f"/proc/{target.process.pid}/status").read_text()
    peak, fixed = (int(re.search(rf"{field}:\s*(\d+)", status)[1]) for field in ("VmHWM", "RssShmem"))
    return (peak - fixed) / 1024


def reflected_crc(polynomial, size):
    table = list(range(256))
    for _ in range(8):
        table = [entry >> 1 ^ (polynomial if entry & 1 else 0) for entry in table]

    def compute(data):
        crc = ones = (1 << 8 * size) - 1
        for byte in data:
            crc = table[(crc ^ byte) & 255] ^ crc >> 8
        return (crc ^ ones).to_bytes(size)

    return compute


# The algorithms that hashlib lacks.
DIGESTS = {
    "CRC32": lambda data: zlib.crc32(data).to_bytes(4),
    "CRC32C": reflected_crc(0x82F63B78, 4),
    "CRC64NVME": reflected_crc(0x9A6C9329AC4BC9B5, 8),
    "XXHASH64": xxhash.xxh64_digest,
    "XXHASH3": xxhash.xxh3_64_digest,
    "XXHASH128": xxhash.xxh3_128_digest,
}


@cache
def raw_checksum(algorithm, data):
    return DIGESTS[algorithm](data) if algorithm in DIGESTS else hashlib.new(algorithm, data).digest()


def checksum(algorithm, data):
    return base64.b64encode(raw_checksum(algorithm, data)).decode()


def make_certificate(folder, name, is_authority=True):
    """Makes a self-signed certificate for this machine, and returns its files as a listener's parameters."""
    certificate = folder / f"{name}.crt"
    key = folder / f"{name}.key"
    command = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 2 -subj".split()  # noqa: SIM905
    files = ["-addext", "subjectAltName=IP:127.0.0.1,DNS:localhost", "-out", certificate, "-keyout", key]
    if not is_authority:
        files += ["-addext", "basicConstraints=CA:FALSE"]
    subprocess.run([*command, f"/CN={name}", *files], check=True, capture_output=True)
    return {"tls_cert": str(certificate), "tls_key": str(key)}


def add_tls_listener(target):
    """Adds a listener with TLS. Returns its endpoint, and the certificate to trust."""
    files = make_certificate(target.folder, "listener")
    target.rpc("s3_add_listener", address="127.0.0.1:0", **files)
    return f"https://{target.rpc('s3_get_listeners')[-1]['address']}", files["tls_cert"]


def bucket_status(target, name):
    """A bucket's entry in the answer to s3_get_buckets."""
    (status,) = (status for status in target.rpc("s3_get_buckets") if status["name"] == name)
    return status


def rule(**fields):
    """A lifecycle rule, which is enabled and for all keys unless the fields say otherwise."""
    scope = {} if "Prefix" in fields else {"Filter": {}}
    return {"Status": "Enabled"} | scope | fields
