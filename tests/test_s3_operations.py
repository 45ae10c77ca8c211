"""Buckets, objects, listings and multipart uploads, as boto3 sees them."""

from datetime import timedelta

import pytest
from harness import malloc, s3_service, wait_until
from harness.s3 import PART, Bucket, error_code, fixtures, free_bytes

target, bucket = fixtures()
HEADERS = {
    "CacheControl": "no-cache",
    "ContentDisposition": "attachment",
    "ContentEncoding": "gzip",
    "ContentLanguage": "fi",
    "ContentType": "text/plain",
}
TAGS = [{"Key": "a b", "Value": "<é>"}, {"Key": "empty", "Value": ""}]


def test_a_bucket_is_created_found_tagged_and_deleted(target, bucket):
    bucket.create_bucket()
    assert bucket.head_bucket()["BucketRegion"] == "us-east-1"
    assert bucket.get_bucket_location()["LocationConstraint"] is None
    bucket.put_bucket_tagging(Tagging={"TagSet": TAGS})
    assert bucket.get_bucket_tagging()["TagSet"] == TAGS
    bucket.delete_bucket_tagging()
    assert error_code(bucket.get_bucket_tagging) == "NoSuchTagSet"

    bucket.put("key")
    assert error_code(bucket.delete_bucket) == "BucketNotEmpty"
    bucket.delete_object(Key="key")
    upload = bucket.begin("unfinished", b"part")
    bucket.delete_bucket()
    assert error_code(bucket.put, "key") == error_code(bucket.delete_bucket) == "NoSuchBucket"
    bucket.create_bucket()
    assert error_code(upload.complete) == "NoSuchUpload"


def test_buckets_are_listed_in_pages_and_need_valid_names(bucket):
    names = [f"paged.{index}" for index in range(5)]
    for name in names:
        bucket.s3.create_bucket(Bucket=name)
    pages = bucket.s3.get_paginator("list_buckets").paginate(Prefix="paged", PaginationConfig={"PageSize": 2})
    assert [[entry["Name"] for entry in page["Buckets"]] for page in pages] == [names[:2], names[2:4], names[4:]]
    for name in ["ab", "a" * 64, "Upper", "under_score", "a..b", "-ab", "127.0.0.1"]:
        assert error_code(bucket.s3.create_bucket, Bucket=name) == "InvalidBucketName"


def test_headers_metadata_and_tags_are_kept_copied_and_replaced(bucket):
    described = HEADERS | {"Metadata": {"colour": "deep  red", "empty": ""}}
    bucket.put("single", b"data", Tagging="a+b=%3C%C3%A9%3E&empty", **described)
    bucket.begin("parts", b"data", Tagging="empty=&a%20b=%3C%C3%A9%3E", **described).complete()
    bucket.copy_object(Key="copy", CopySource=f"{bucket.name}/parts")
    for key in ["single", "parts", "copy"]:
        response = bucket.get_object(Key=key)
        assert {name: response[name] for name in described} == described
        assert (response["TagCount"], bucket.get_object_tagging(Key=key)["TagSet"]) == (2, TAGS)
    response = bucket.get_object(Key="single", **{f"Response{name}": "other" for name in HEADERS})
    assert {response[name] for name in HEADERS} == {"other"}

    bucket.copy_object(
        Key="copy", CopySource=f"{bucket.name}/single", MetadataDirective="REPLACE", TaggingDirective="REPLACE"
    )
    response = bucket.get_object(Key="copy")
    assert (response["Metadata"], response["ContentType"], response.get("TagCount")) == (
        {},
        "binary/octet-stream",
        None,
    )
    bucket.put_object_tagging(Key="copy", Tagging={"TagSet": TAGS[:1]})
    assert bucket.get_object_tagging(Key="copy")["TagSet"] == TAGS[:1]
    bucket.delete_object_tagging(Key="copy")
    assert (bucket.get_object_tagging(Key="copy")["TagSet"], bucket.get("copy")) == ([], b"data")


def test_any_text_is_a_key(bucket):
    keys = sorted(
        ["/", "//a", " ", " a ", "a/../b", "./c", "%2F", "?#&=+", "<&'\">", "a\r\nb\t", "é" * 512, "x?versionId=1"]
    )
    for key in keys:
        bucket.put(key, key.encode())
        bucket.copy_object(Key="copy", CopySource={"Bucket": bucket.name, "Key": key})
        assert bucket.get("copy") == key.encode()
    bucket.delete_object(Key="copy")
    assert bucket.stored_keys() == keys
    deleted = bucket.delete_objects(Delete={"Objects": [{"Key": key} for key in [*keys, "absent"]]})["Deleted"]
    assert ([entry["Key"] for entry in deleted], bucket.stored_keys()) == ([*keys, "absent"], [])


def test_ranges_and_part_numbers_select_bytes(bucket):
    data = PART + PART[:100_000]
    edge = len(PART)
    bucket.begin("key", PART, PART[:100_000]).complete()
    for selection, first, last in [
        ({"Range": "bytes=0-0"}, 0, 0),
        ({"Range": "bytes=65535-65536"}, 65535, 65536),
        ({"Range": f"bytes={edge - 3}-{edge + 70_000}"}, edge - 3, edge + 70_000),
        ({"Range": "bytes=-7"}, len(data) - 7, len(data) - 1),
        ({"Range": f"bytes={edge}-{2**70}"}, edge, len(data) - 1),
        ({"PartNumber": 1}, 0, edge - 1),
        ({"PartNumber": 2}, edge, len(data) - 1),
    ]:
        response = bucket.get_object(Key="key", **selection)
        assert response["ContentRange"] == f"bytes {first}-{last}/{len(data)}"
        assert response["Body"].read() == data[first : last + 1]
    assert error_code(bucket.get, "key", Range=f"bytes={len(data)}-") == "InvalidRange"
    assert error_code(bucket.get, "key", PartNumber=3) == "InvalidPartNumber"
    assert error_code(bucket.get, "key", PartNumber=1, Range="bytes=0-0") == "InvalidRequest"


def test_reads_and_copies_are_conditional(bucket):
    etag = bucket.put("key", b"data")["ETag"]
    time = bucket.head_object(Key="key")["LastModified"]
    earlier = time - timedelta(seconds=1)
    for conditions, refusal in [
        ({"IfMatch": f'"other", {etag}', "IfUnmodifiedSince": earlier}, None),
        ({"IfNoneMatch": '"other"', "IfModifiedSince": time}, None),
        ({"IfModifiedSince": earlier, "IfUnmodifiedSince": time}, None),
        ({"IfMatch": '"other"'}, "PreconditionFailed"),
        ({"IfUnmodifiedSince": earlier}, "PreconditionFailed"),
        ({"IfNoneMatch": etag}, "304"),
        ({"IfModifiedSince": time}, "304"),
    ]:
        copy = {"Key": "copy", "CopySource": f"{bucket.name}/key"}
        copy |= {f"CopySource{name}": value for name, value in conditions.items()}
        if refusal:
            assert error_code(bucket.get, "key", **conditions) == refusal
            assert error_code(bucket.copy_object, **copy) == "PreconditionFailed"
        else:
            assert bucket.get("key", **conditions) == b"data"
            assert bucket.copy_object(**copy)["CopyObjectResult"]["ETag"] == etag


def test_writes_and_deletes_are_conditional(bucket):
    assert error_code(bucket.put, "key", IfMatch='"other"') == "NoSuchKey"
    etag = bucket.put("key", b"first", IfNoneMatch="*")["ETag"]
    upload = bucket.begin("key", b"second")
    assert error_code(upload.complete, IfNoneMatch="*") == "PreconditionFailed"
    new_etag = upload.complete(IfMatch=etag)["ETag"]
    assert error_code(bucket.put, "key", IfMatch=etag) == "PreconditionFailed"
    assert error_code(bucket.delete_object, Key="key", IfMatch=etag) == "PreconditionFailed"
    assert error_code(bucket.delete_object, Key="key", IfMatchSize=5) == "PreconditionFailed"
    response = bucket.delete_objects(
        Delete={"Objects": [{"Key": "key", "ETag": etag}, {"Key": "absent"}], "Quiet": True}
    )
    assert ([error["Code"] for error in response["Errors"]], response.get("Deleted")) == (["PreconditionFailed"], None)
    assert bucket.get("key") == b"second"
    bucket.delete_object(Key="key", IfMatch=new_etag)
    assert bucket.stored_keys() == []


@pytest.mark.parametrize(
    ("listing", "field"),
    [
        ("list_objects", "Contents"),
        ("list_objects_v2", "Contents"),
        ("list_object_versions", "Versions"),
        ("list_multipart_uploads", "Uploads"),
    ],
)
def test_every_listing_pages_through_keys_and_folders(bucket, listing, field):
    keys = ["a", "a+", "a/", "a/b/c", "a/b/d", "a/e f", "a0", "b/c", "c"]
    for key in keys:
        (bucket.begin if field == "Uploads" else bucket.put)(key)
    for params, expected in [
        ({}, keys),
        ({"Delimiter": "/"}, ["a", "a+", "a/", "a0", "b/", "c"]),
        ({"Delimiter": "/", "Prefix": "a/"}, ["a/", "a/b/", "a/e f"]),
        ({"Prefix": "d"}, []),
    ]:
        for size in [1, 2, 1000]:
            listed = []
            for page in bucket.pages(listing, size, **params):
                folders = [entry["Prefix"] for entry in page.get("CommonPrefixes", [])]
                listed += sorted([entry["Key"] for entry in page.get(field, [])] + folders)
            assert listed == expected


def test_uploads_of_one_key_and_their_parts_are_listed_in_pages(bucket):
    uploads = [bucket.begin("key") for _ in range(3)]
    listed = [entry["UploadId"] for page in bucket.pages("list_multipart_uploads", 1) for entry in page["Uploads"]]
    assert listed == [upload.where["UploadId"] for upload in uploads]
    for number in [10_000, 1, 300]:
        uploads[0].add(number, bytes(number))
    pages = bucket.pages("list_parts", 2, **uploads[0].where)
    assert [[part["Size"] for part in page["Parts"]] for page in pages] == [[1, 300], [10_000]]


def test_complete_checks_its_list_and_can_be_repeated(bucket):
    upload = bucket.begin("key", PART, b"small", b"last")
    upload.parts |= {0: upload.parts[1] | {"ETag": "other"}, 4: upload.parts[3] | {"PartNumber": 4}}
    for numbers, expected in [
        ([], "MalformedXML"),
        ([3, 1], "InvalidPartOrder"),
        ([1, 1], "InvalidPartOrder"),
        ([0], "InvalidPart"),
        ([1, 4], "InvalidPart"),
        ([1, 2, 3], "EntityTooSmall"),
    ]:
        assert error_code(upload.complete, numbers) == expected
    assert error_code(upload.complete, [1, 3], MpuObjectSize=1) == "InvalidRequest"
    assert upload.complete([1, 3])["ETag"] == upload.complete([1, 3])["ETag"]
    assert error_code(upload.add, 1, b"late") == error_code(upload.abort_multipart_upload) == "NoSuchUpload"
    attributes = bucket.get_object_attributes(Key="key", ObjectAttributes=["ObjectSize", "ObjectParts"])
    assert (attributes["ObjectSize"], attributes["ObjectParts"]["TotalPartsCount"]) == (len(PART) + 4, 2)


def test_parts_are_copied_from_other_objects(bucket):
    source = Bucket(bucket.s3)
    upload = bucket.begin("key")
    source.put("source", PART)
    copy = {"CopySource": f"{source.name}/source"}
    assert (
        error_code(upload.upload_part_copy, PartNumber=1, CopySourceRange=f"bytes=0-{len(PART)}", **copy)
        == "InvalidRange"
    )
    for number, wanted in [(1, {}), (2, {"CopySourceRange": "bytes=65530-70000"})]:
        upload.note(number, upload.upload_part_copy(PartNumber=number, **copy, **wanted)["CopyPartResult"])
    source.delete_object(Key="source")
    upload.complete()
    assert bucket.get("key") == PART + PART[65530:70001]


def test_an_abandoned_upload_expires_and_returns_its_space(launch):
    target = launch(malloc("Ram"), *s3_service("Ram"))
    bucket = Bucket(target.s3())
    bucket.begin("finished", PART).complete()
    before = free_bytes(target)
    upload = bucket.begin("abandoned", PART)
    target.rpc("s3_set_options", upload_expiry_seconds=1)
    wait_until(lambda: free_bytes(target) == before, "the expiry")
    assert error_code(upload.complete) == "NoSuchUpload"
    assert bucket.get("finished") == PART
