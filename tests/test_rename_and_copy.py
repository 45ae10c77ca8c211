"""Renames and whole-object copies, which write no data."""

import hashlib
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

from harness import SECRET, aio, random_bytes, s3_service
from harness.raw_s3 import outcome
from harness.s3 import PART, Bucket, checksum, error_code, fixtures, free_bytes
from harness.store import describe_object
from harness.target import MIB

target, bucket = fixtures()


def test_a_rename_keeps_everything_but_the_key(bucket):
    bucket.begin("tmp/ä +%", PART, b"end", Metadata={"step": "7"}, Tagging="a=b", ChecksumAlgorithm="CRC32").complete()
    bucket.put("final", b"the last checkpoint")
    before = describe_object(bucket.s3, Bucket=bucket.name, Key="tmp/ä +%")
    bucket.rename_object(Key="final", RenameSource="tmp/%C3%A4%20%2B%25")
    assert bucket.stored_keys() == ["final"]
    assert describe_object(bucket.s3, Bucket=bucket.name, Key="final") == before


def test_a_source_is_written_with_or_without_its_bucket(target, bucket):
    bucket.put("0", b"data")
    for number, prefix in enumerate(["", "/", f"{bucket.name}/", f"/{bucket.name}/"]):
        bucket.rename_object(Key=str(number + 1), RenameSource=f"{prefix}{number}")
    bucket.rename_object(Key="4", RenameSource="4")
    assert error_code(bucket.rename_object, Key="4", RenameSource="absent") == "NoSuchKey"
    assert outcome(target, "PUT", f"/{bucket.name}/4", {"x-amz-rename-source": "other"}) == "InvalidRequest"
    assert outcome(target, "PUT", f"/{bucket.name}/4?renameObject") == "InvalidArgument"

    bucket.put(f"{bucket.name}/4")
    assert error_code(bucket.rename_object, Key="5", RenameSource=f"{bucket.name}/4") == "InvalidArgument"
    assert bucket.get("4") == b"data"


def test_a_rename_is_conditional_on_both_keys_and_needs_write_access(target, bucket):
    source_etag = bucket.put("source", b"new")["ETag"]
    etag = bucket.put("key", b"old")["ETag"]
    time = bucket.head_object(Key="key")["LastModified"]
    earlier = time - timedelta(seconds=9)
    rename = {"Key": "key", "RenameSource": "source"}
    for condition in [
        {"DestinationIfNoneMatch": "*"},
        {"DestinationIfMatch": source_etag},
        {"DestinationIfModifiedSince": time},
        {"DestinationIfUnmodifiedSince": earlier},
        {"SourceIfMatch": etag},
        {"SourceIfNoneMatch": source_etag},
        {"SourceIfModifiedSince": time},
        {"SourceIfUnmodifiedSince": earlier},
        {"Key": "absent", "DestinationIfMatch": etag},
    ]:
        assert error_code(bucket.rename_object, **rename | condition) == "PreconditionFailed", condition

    target.rpc("s3_add_user", name="reader", access_key="reader", secret_key=SECRET)
    target.rpc("s3_add_grant", bucket=bucket.name, user="reader", access="read")
    assert error_code(Bucket(target.s3("reader"), bucket.name).rename_object, **rename) == "AccessDenied"
    bucket.rename_object(
        **rename, DestinationIfMatch=etag, SourceIfMatch=source_etag, DestinationIfModifiedSince=earlier
    )
    assert bucket.get("key") == b"new"


def test_a_rename_can_be_repeated_with_its_token(bucket):
    bucket.put("source", b"first")
    rename = {"Key": "key", "RenameSource": "source", "ClientToken": "token", "DestinationIfNoneMatch": "*"}
    bucket.rename_object(**rename)
    bucket.put("source", b"second")
    bucket.rename_object(**rename)
    assert error_code(bucket.rename_object, **rename | {"RenameSource": "other"}) == "IdempotencyParameterMismatch"
    assert (bucket.get("key"), bucket.get("source")) == (b"first", b"second")


def test_of_racing_renames_one_wins(bucket):
    for number in range(16):
        bucket.put(str(number), str(number))
    with ThreadPoolExecutor(16) as pool:
        to_one = [
            pool.submit(bucket.rename_object, Key="key", RenameSource=str(number), DestinationIfNoneMatch="*")
            for number in range(16)
        ]
        (winner,) = (number for number, rename in enumerate(to_one) if not rename.exception())
        from_one = [pool.submit(bucket.rename_object, Key=f"new {number}", RenameSource="key") for number in range(16)]
        (last,) = (number for number, rename in enumerate(from_one) if not rename.exception())
    assert bucket.get(f"new {last}") == str(winner).encode()
    assert len(bucket.stored_keys()) == 16


def test_a_copy_of_a_source_that_is_being_overwritten_is_one_whole_version(bucket):
    bodies = {hashlib.md5(body).hexdigest(): body for body in (random_bytes(100_000, seed) for seed in range(40))}
    bucket.put("source", next(iter(bodies.values())))
    with ThreadPoolExecutor(4) as pool:
        for number, body in enumerate(bodies.values()):
            put = pool.submit(bucket.put, "source", body)
            copy = bucket.copy_object(Key=str(number), CopySource=f"{bucket.name}/source", ChecksumAlgorithm="SHA1")
            assert bucket.get(str(number)) == bodies[copy["CopyObjectResult"]["ETag"].strip('"')]
            put.result()


def test_copies_take_no_room_and_outlive_their_source_and_a_crash(launch, folder):
    target = launch(aio(folder, "Disk", 64), *s3_service("Disk"))
    bucket, other = Bucket(target.s3()), Bucket(target.s3())
    empty = free_bytes(target)
    whole, joined = random_bytes(30 * MIB), PART + b"end"
    bucket.put("whole", whole)
    bucket.begin("joined", PART, b"end", ChecksumAlgorithm="CRC32").complete()
    free = free_bytes(target)
    written = target.iostat("Disk")["bytes_written"]

    other.copy_object(Key="plain", CopySource=f"{bucket.name}/whole")
    other.copy_object(Key="other checksum", CopySource=f"{bucket.name}/whole", ChecksumAlgorithm="SHA256")
    other.copy_object(Key="of parts", CopySource=f"{bucket.name}/joined")
    assert target.iostat("Disk")["bytes_written"] - written < 100_000
    for key in ("whole", "joined"):
        bucket.delete_object(Key=key)

    target.kill()
    other = Bucket(target.start().s3(), other.name)
    assert free_bytes(target) == free
    for key, body, algorithm in [
        ("plain", whole, "CRC32"),
        ("other checksum", whole, "SHA256"),
        ("of parts", joined, "CRC32"),
    ]:
        # As on S3, a copy is one part, whatever its source was.
        response = other.get_object(Key=key, PartNumber=1, ChecksumMode="ENABLED")
        assert response["ETag"] == f'"{hashlib.md5(body).hexdigest()}"' and "PartsCount" not in response
        assert response[f"Checksum{algorithm}"] == checksum(algorithm, body)
        assert response["Body"].read() == body
        assert "ObjectParts" not in other.get_object_attributes(Key=key, ObjectAttributes=["ObjectParts"])
        other.delete_object(Key=key)
    assert free_bytes(target) == empty


def test_a_rename_source_that_was_not_encoded_never_moves_another_object(bucket):
    for key in ("a b", "a%20b", "50%25"):
        bucket.put(key, key.encode())
    assert error_code(bucket.rename_object, Key="new", RenameSource="a%20b") == "InvalidArgument"
    for source, key in {"a%2520b": "a%20b", "a%20b": "a b", "50%25": "50%25"}.items():
        bucket.rename_object(Key="new", RenameSource=source)
        assert bucket.get("new") == key.encode()
