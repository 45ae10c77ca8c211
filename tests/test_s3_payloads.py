"""How bodies are framed and checked, and what ETags they get."""

import hashlib
import re

import pytest
from harness import random_bytes
from harness.raw_s3 import SIGNED_CHUNKS, SIGNED_TRAILER, UNSIGNED, UNSIGNED_TRAILER, Request, exchange, outcome, sha256
from harness.s3 import ALGORITHMS, PART, Bucket, checksum, error_code, fixtures, raw_checksum
from harness.window_cases import objects_of_one_crc

target, bucket = fixtures()
DATA = random_bytes(300_001)
STREAMING = [UNSIGNED_TRAILER, SIGNED_CHUNKS, SIGNED_TRAILER]


@pytest.fixture
def plain(target):
    """A bucket whose client adds no checksums of its own."""
    return Bucket(target.s3(request_checksum_calculation="when_required"))


def framed(bucket, mode, data, algorithm="CRC32", value=None, length=None):
    uri = f"/{bucket.name}/key"
    name = f"x-amz-checksum-{algorithm.lower()}"
    if mode not in STREAMING:
        return Request("PUT", uri, payload=UNSIGNED if mode == UNSIGNED else sha256(data)), data
    trailer = mode != SIGNED_CHUNKS and f"{name}:{value or checksum(algorithm, data)}"
    headers = {"x-amz-decoded-content-length": length or len(data)} | ({"x-amz-trailer": name} if trailer else {})
    request = Request("PUT", uri, headers, mode)
    return request, request.aws_chunked(data, trailer)


@pytest.mark.parametrize("wrap", [Request.with_body, Request.with_http_chunks])
@pytest.mark.parametrize("mode", [UNSIGNED, "SHA-256", *STREAMING])
def test_every_payload_mode_stores_its_data_and_notices_a_change(target, bucket, mode, wrap):
    for data in [b"", b"x", DATA[:65536], DATA]:
        assert exchange(target, wrap(*framed(bucket, mode, data))).outcome == 200
        assert bucket.get("key") == data
    if mode != UNSIGNED:
        request, body = framed(bucket, mode, bytes(3_000_000))
        expected = {"SHA-256": "XAmzContentSHA256Mismatch", UNSIGNED_TRAILER: "BadDigest"}.get(
            mode, "SignatureDoesNotMatch"
        )
        assert exchange(target, wrap(request, b"\1".join(body.rsplit(b"\0", 1)))).outcome == expected
        assert bucket.get("key") == DATA


@pytest.mark.parametrize(
    ("mode", "length", "change", "expected"),
    [
        (SIGNED_CHUNKS, len(DATA) + 1, lambda body: body, "IncompleteBody"),
        (SIGNED_CHUNKS, len(DATA) - 1, lambda body: body, "IncompleteBody"),
        (SIGNED_CHUNKS, None, lambda body: body[: body.rindex(b"0;chunk-signature")], "IncompleteBody"),
        (SIGNED_TRAILER, None, lambda body: body[: body.rindex(b"x-amz-trailer-sig")], "SignatureDoesNotMatch"),
        (SIGNED_TRAILER, None, lambda body: body.replace(b"crc32:", b"crc32:A"), "SignatureDoesNotMatch"),
        (UNSIGNED_TRAILER, None, lambda body: body[: body.rindex(b"x-amz-checksum")], "MalformedTrailerError"),
        (UNSIGNED_TRAILER, None, lambda body: body.replace(b"crc32:", b"sha1:"), "MalformedTrailerError"),
        (UNSIGNED_TRAILER, None, lambda body: b"zz" + body, "IncompleteBody"),
        (UNSIGNED_TRAILER, None, lambda body: b"f" * 17 + body, "IncompleteBody"),
        (UNSIGNED_TRAILER, None, lambda body: b"0" * 100_000 + body, "IncompleteBody"),
    ],
)
def test_broken_framing_stores_nothing(target, bucket, mode, length, change, expected):
    request, body = framed(bucket, mode, DATA, length=length)
    assert exchange(target, request.with_body(change(body))).outcome == expected
    assert bucket.stored_keys() == []


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_a_checksum_is_verified_in_a_header_or_a_trailer_and_kept(target, bucket, algorithm):
    name = f"Checksum{algorithm}"
    right = checksum(algorithm, DATA)
    wrong = checksum(algorithm, b"other")
    assert error_code(bucket.put, "key", DATA, **{name: wrong}) == "BadDigest"
    for mode in [UNSIGNED_TRAILER, SIGNED_TRAILER]:
        assert exchange(target, Request.with_body(*framed(bucket, mode, DATA, algorithm, wrong))).outcome == "BadDigest"
    assert bucket.stored_keys() == []

    assert exchange(target, Request.with_body(*framed(bucket, SIGNED_TRAILER, DATA, algorithm))).outcome == 200
    assert bucket.put("header", DATA, **{name: right})[name] == right
    assert bucket.copy_object(Key="copy", CopySource=f"{bucket.name}/key")["CopyObjectResult"][name] == right
    for key in ["key", "header", "copy"]:
        assert bucket.head_object(Key=key, ChecksumMode="enabled")[name] == right
    assert name not in bucket.head_object(Key="key")
    assert name not in bucket.head_object(Key="key", ChecksumMode="ENABLED", Range="bytes=0-9")


@pytest.mark.parametrize("algorithm", ["CRC32", "CRC32C", "CRC64NVME"])
def test_put_and_multipart_give_equal_whole_object_checksums_and_complete_inherits_the_type(plain, algorithm):
    name = f"Checksum{algorithm}"
    whole = checksum(algorithm, PART + DATA)
    upload = plain.begin("parts", PART, DATA, ChecksumAlgorithm=algorithm, ChecksumType="FULL_OBJECT")
    assert error_code(upload.complete, **{name: checksum(algorithm, b"other")}) == "BadDigest"
    assert error_code(upload.complete, ChecksumType="COMPOSITE") == "BadDigest"
    upload.complete(**{name: whole})
    plain.put("single", PART + DATA, **{name: whole})
    for key in ["parts", "single"]:
        response = plain.head_object(Key=key, ChecksumMode="ENABLED")
        assert (response[name], response["ChecksumType"]) == (whole, "FULL_OBJECT")


@pytest.mark.parametrize("algorithm", [algorithm for algorithm in ALGORITHMS if algorithm != "CRC64NVME"])
def test_a_composite_checksum_is_that_of_the_parts_checksums(plain, algorithm):
    name = f"Checksum{algorithm}"
    upload = plain.begin("key", PART, ChecksumAlgorithm=algorithm)
    assert error_code(upload.add, 2, DATA, **{name: checksum(algorithm, b"other")}) == "BadDigest"
    assert error_code(upload.add, 2, DATA, ChecksumCRC64NVME=checksum("CRC64NVME", DATA)) == "InvalidRequest"
    upload.add(2, DATA, **{name: checksum(algorithm, DATA)})
    expected = checksum(algorithm, raw_checksum(algorithm, PART) + raw_checksum(algorithm, DATA)) + "-2"
    assert upload.complete()[name] == expected
    attributes = plain.get_object_attributes(Key="key", ObjectAttributes=["Checksum", "ObjectParts"])
    assert attributes["Checksum"] == {name: expected, "ChecksumType": "COMPOSITE"}
    assert [part[name] for part in attributes["ObjectParts"]["Parts"]] == [
        checksum(algorithm, part) for part in (PART, DATA)
    ]
    assert plain.head_object(Key="key", PartNumber=2, ChecksumMode="ENABLED")[name] == checksum(algorithm, DATA)


def test_impossible_checksums_are_refused(target, bucket):
    for algorithm, kind in [("SHA256", "FULL_OBJECT"), ("CRC64NVME", "COMPOSITE"), ("CRC32", "OTHER")]:
        assert error_code(bucket.begin, "key", ChecksumAlgorithm=algorithm, ChecksumType=kind) == "InvalidRequest"
    both = {f"x-amz-checksum-{name.lower()}": checksum(name, b"") for name in ("CRC32", "SHA1")}
    for headers in [both, {"x-amz-checksum-adler32": "AAAAAAAAAAA="}]:
        assert outcome(target, "PUT", f"/{bucket.name}/key", headers) == "InvalidRequest"


def test_content_md5_is_verified(bucket):
    assert error_code(bucket.put, "key", DATA, ContentMD5=checksum("MD5", b"other")) == "BadDigest"
    assert error_code(bucket.put, "key", DATA, ContentMD5="short") == "InvalidDigest"
    assert error_code(bucket.begin("key").add, 1, DATA, ContentMD5=checksum("MD5", b"other")) == "BadDigest"
    assert bucket.stored_keys() == []


def test_a_batch_delete_is_checked_against_a_crc_in_place_of_content_md5(target, bucket):
    bucket.put("key")
    document = b"<Delete><Object><Key>key</Key></Object></Delete>"
    for covered, expected, left in [(b"other", "BadDigest", ["key"]), (document, 200, [])]:
        headers = {"x-amz-checksum-crc32": checksum("CRC32", covered)}
        assert outcome(target, "POST", f"/{bucket.name}?delete", headers, document) == expected
        assert bucket.stored_keys() == left


def test_the_etag_is_an_md5_unless_it_is_marked_as_none(target, bucket):
    md5 = f'"{hashlib.md5(DATA).hexdigest()}"'
    assert bucket.put("key", DATA)["ETag"] == md5
    of_parts = hashlib.md5(raw_checksum("MD5", PART) + raw_checksum("MD5", DATA)).hexdigest()
    assert bucket.begin("key", PART, DATA).complete()["ETag"] == f'"{of_parts}-2"'

    target.rpc("s3_set_options", etag="fast")
    fast = [bucket.put("key", data)["ETag"] for data in (DATA, DATA, DATA[:-1] + b"!", b"")]
    assert all(re.fullmatch(r'"[0-9a-f]{32}-1"', etag) for etag in fast)
    assert fast[0] == fast[1] and len(set(fast)) == 3
    for one, other in objects_of_one_crc():
        assert bucket.put("key", one)["ETag"] != bucket.put("key", other)["ETag"]
    assert bucket.put("key", DATA, ContentMD5=checksum("MD5", DATA))["ETag"] == md5
    assert bucket.begin("key", PART, DATA).complete()["ETag"].endswith('-2"')
    target.rpc("s3_set_options", etag="md5")
