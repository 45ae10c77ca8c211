"""What Kantele lacks, its limits, and requests that are malformed."""

import pytest
from harness import malloc, s3_service, wait_until
from harness.raw_s3 import Request, connect, exchange, outcome, receive
from harness.s3 import Bucket, add_tls_listener, error_code, fixtures, free_bytes
from harness.target import MIB

target, bucket = fixtures()


@pytest.mark.parametrize(
    "params",
    [
        {"ACL": "public-read"},
        {"GrantRead": "id=other"},
        {"ServerSideEncryption": "AES256"},
        {"SSECustomerAlgorithm": "AES256", "SSECustomerKey": "k" * 32},
        {"ObjectLockLegalHoldStatus": "ON"},
        {"StorageClass": "GLACIER"},
    ],
    ids=lambda params: next(iter(params)),
)
def test_an_object_that_asks_for_a_missing_feature_is_not_stored(bucket, params):
    bucket.put("source", ACL="private", StorageClass="STANDARD")
    expected = "InvalidStorageClass" if "StorageClass" in params else "NotImplemented"
    assert error_code(bucket.put, "key", b"data", **params) == expected
    assert error_code(bucket.begin, "key", **params) == expected
    assert error_code(bucket.copy_object, Key="key", CopySource=f"{bucket.name}/source", **params) == expected
    assert bucket.stored_keys() == ["source"]


def test_a_missing_feature_reads_as_off_and_cannot_be_turned_on(target, bucket):
    bucket.put("key", b"data")
    for name, answer in {
        "versioning": 200,
        "policy": "NoSuchBucketPolicy",
        "cors": "NoSuchCORSConfiguration",
        "encryption": "ServerSideEncryptionConfigurationNotFoundError",
        "object-lock": "ObjectLockConfigurationNotFoundError",
        "website": "NoSuchWebsiteConfiguration",
        "retention": "NotImplemented",
        "notYetInvented": "NotImplemented",
    }.items():
        assert outcome(target, "GET", f"/{bucket.name}/?{name}=") == answer
        for method, key in [("PUT", ""), ("DELETE", ""), ("PUT", "key"), ("DELETE", "key")]:
            assert outcome(target, method, f"/{bucket.name}/{key}?{name}", body=b"<A/>") == "NotImplemented"
    assert "Status" not in bucket.get_bucket_versioning()
    assert error_code(bucket.s3.create_bucket, Bucket="locked", ObjectLockEnabledForBucket=True) == "NotImplemented"
    assert error_code(bucket.delete_object, Key="key", VersionId="1") == "InvalidArgument"
    assert bucket.get("key", VersionId="null") == b"data"


def test_the_only_acl_is_private(bucket):
    acl = bucket.get_bucket_acl()
    policy = {"Owner": acl["Owner"], "Grants": acl["Grants"]}
    assert [(grant["Grantee"]["ID"], grant["Permission"]) for grant in acl["Grants"]] == [("main", "FULL_CONTROL")]
    bucket.put_bucket_acl(AccessControlPolicy=policy)
    policy["Grants"].append({"Grantee": {"Type": "CanonicalUser", "ID": "other"}, "Permission": "READ"})
    assert error_code(bucket.put_bucket_acl, AccessControlPolicy=policy) == "NotImplemented"


def test_limits_on_names_and_metadata_are_exact(bucket):
    def tags(count):
        return "&".join(f"{index}=" for index in range(count))

    for within, beyond, expected in [
        ({"Key": "k" * 1024}, {"Key": "k" * 1023 + "é"}, "KeyTooLongError"),
        ({"Metadata": {"a": "v" * 2047}}, {"Metadata": {"a": "v" * 2048}}, "MetadataTooLarge"),
        ({"Metadata": {str(index): "" for index in range(200)}}, {"CacheControl": "v" * 9000}, "MetadataTooLarge"),
        ({"Tagging": tags(10)}, {"Tagging": tags(11)}, "InvalidTag"),
        ({"Tagging": "a=%09"}, {"Tagging": "a=%01"}, "InvalidTag"),
        ({"CacheControl": "v" * 8000}, {"CacheControl": "v" * 25_000}, "RequestHeaderSectionTooLarge"),
    ]:
        bucket.put_object(**{"Key": "key"} | within)
        assert error_code(bucket.put_object, **{"Key": "key"} | beyond) == expected
    entries = [{"Key": f"{index:01024}"} for index in range(1001)]
    assert len(bucket.delete_objects(Delete={"Objects": entries[:1000]})["Deleted"]) == 1000
    assert error_code(bucket.delete_objects, Delete={"Objects": entries}) == "MalformedXML"
    assert error_code(bucket.begin("key").add, 10_001, b"") == "InvalidArgument"


def test_a_body_that_is_too_large_is_refused_before_it_is_sent(target, bucket):
    part = f"/key?partNumber=1&uploadId={bucket.begin('key').where['UploadId']}"
    for method, uri, length, expected in [
        ("PUT", "/key", 5 * 2**30 + 1, "EntityTooLarge"),
        ("PUT", part, 2**63, "EntityTooLarge"),
        ("POST", "?delete", 4 * MIB + 1, "MaxMessageLengthExceeded"),
        ("PUT", "/key", None, "MissingContentLength"),
    ]:
        assert exchange(target, Request(method, f"/{bucket.name}{uri}").head(length)).outcome == expected
    unannounced = Request("PUT", f"/{bucket.name}/key").with_http_chunks(bytes(16 * MIB + 1))
    assert exchange(target, unannounced).outcome == "MissingContentLength"


def test_a_refusal_says_whether_the_connection_can_be_used_again(target, bucket):
    with connect(target.address) as connection:
        connection.sendall(Request("GET", f"/{bucket.name}/absent").head())
        assert receive(connection).headers["connection"] is None
        connection.sendall(Request("PUT", "/absent/key", {"expect": "100-continue"}).head(MIB))
        assert receive(connection).headers["connection"] == "close"


@pytest.mark.parametrize(
    ("method", "uri", "headers", "body", "expected"),
    [
        ("GET", "/%ff", {}, b"", "InvalidURI"),
        ("GET", "?max-keys=-1", {}, b"", "InvalidArgument"),
        ("GET", "?max-keys=", {}, b"", "InvalidArgument"),
        ("GET", "?continuation-token=%21&list-type=2", {}, b"", "InvalidArgument"),
        ("GET", "/key?response-content-type=a%0D%0Ab", {}, b"", "InvalidArgument"),
        ("GET", "/key?uploadId=nonsense", {}, b"", "NoSuchUpload"),
        ("PUT", "/key?partNumber=1", {}, b"part", "InvalidArgument"),
        ("PUT", "/key", {"x-amz-copy-source": "no-key"}, b"", "InvalidArgument"),
        ("PATCH", "/key", {}, b"", "MethodNotAllowed"),
        ("POST", "", {}, b"", "NotImplemented"),
        ("POST", "?delete", {}, b"", "MalformedXML"),
        ("POST", "?delete", {}, b"\xff", "MalformedXML"),
        ("POST", "?delete", {}, b"<Delete><Object><Key>key</Key></Object>", "MalformedXML"),
        (
            "POST",
            "?delete",
            {},
            b"<!DOCTYPE a [<!ENTITY e 'key'>]><a><Object><Key>&e;</Key></Object></a>",
            "MalformedXML",
        ),
        pytest.param("PUT", "/key?tagging", {}, b"<a>" * 500_000, "MalformedXML", id="deep"),
    ],
)
def test_a_malformed_request_gets_its_error_and_changes_nothing(target, bucket, method, uri, headers, body, expected):
    bucket.put("key", b"data")
    assert outcome(target, method, f"/{bucket.name}{uri}", headers, body) == expected
    assert bucket.get("key") == b"data"


def test_what_is_not_http_is_refused(target):
    for data, status in [
        (b"\x16\x03\x01\x02\x00" + bytes(512), 400),
        (b"PUT /a/b HTTP/1.1\r\ncontent-length: 1\r\ncontent-length: 2\r\n\r\n", 400),
        (b"PUT /a/b HTTP/1.1\r\ncontent-length: -1\r\n\r\n", 400),
        (b"GET / HTTP/1.1\r\n" + b"a: b\r\n" * 257 + b"\r\n", 431),
        (b"GET / HTTP/1.1\r\na: " + b"b" * MIB, 431),
    ]:
        assert exchange(target, data).status == status


def test_connections_that_make_no_progress_are_closed(launch):
    target = launch(malloc("Ram"), *s3_service("Ram"))
    bucket = Bucket(target.s3())
    tls_address = add_tls_listener(target)[0].removeprefix("https://")
    empty = free_bytes(target)
    bucket.put("key", bytes(30 * MIB))
    target.rpc("s3_set_options", idle_timeout_seconds=1)
    silent, in_head, writer, reader = (connect(target.address) for _ in range(4))
    in_head.sendall(b"GET / HTTP/1.1\r\nhost")
    writer.sendall(Request("PUT", f"/{bucket.name}/new").head(MIB) + b"start")
    reader.sendall(Request("GET", f"/{bucket.name}/key").head())
    assert reader.recv(12) == b"HTTP/1.1 200"
    assert [connection.recv(1) for connection in (connect(tls_address), silent, in_head)] == [b""] * 3
    assert receive(writer).outcome == "RequestTimeout"
    target.rpc("s3_set_options", idle_timeout_seconds=60)
    Bucket(target.s3(), bucket.name).delete_object(Key="key")
    wait_until(lambda: free_bytes(target) == empty, "the reader to lose its hold on the object")
