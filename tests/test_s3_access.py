"""Signatures, owners and grants, and TLS."""

import shutil
import ssl
import time
from pathlib import Path

import pytest
from harness import RpcError, malloc, s3_service
from harness.raw_s3 import Request, connect, exchange, outcome, receive
from harness.s3 import Bucket, add_tls_listener, error_code, fixtures, make_certificate

target, bucket = fixtures()


@pytest.fixture
def guest(target):
    target.rpc("s3_add_user", name="guest", access_key="guest-key", secret_key="guest-secret")
    yield target.s3("guest-key", "guest-secret")
    target.rpc("s3_remove_user", name="guest")


def follow(target, url, method="GET", headers="", body=""):
    uri = url.removeprefix(f"http://{target.address}")
    head = f"{method} {uri} HTTP/1.1\r\nhost: {target.address}\r\ncontent-length: {len(body)}\r\n{headers}\r\n"
    return exchange(target, (head + body).encode())


def test_only_a_known_key_with_its_secret_is_served(target, bucket):
    assert error_code(target.s3("stranger").list_buckets) == "InvalidAccessKeyId"
    assert error_code(target.s3(secret="wrong").list_buckets) == "SignatureDoesNotMatch"
    assert error_code(target.s3(secret="wrong", signature_version="s3").list_buckets) == "SignatureDoesNotMatch"
    for method, uri in [("GET", "/"), ("GET", f"/{bucket.name}"), ("PUT", f"/{bucket.name}/key"), ("PUT", "/new")]:
        assert follow(target, uri, method).outcome == "AccessDenied"


def test_the_clock_may_be_off_by_a_quarter_of_an_hour(target):
    outcomes = [outcome(target, "GET", "/", skew_seconds=minutes * 60) for minutes in (-17, -13, 13, 17)]
    assert outcomes == ["RequestTimeTooSkewed", 200, 200, "RequestTimeTooSkewed"]


@pytest.mark.parametrize("name", ["x-amz-copy-source", "x-amz-rdma-token", "x-amz-meta-added"])
def test_a_header_that_was_added_after_signing_is_refused(target, bucket, name):
    bucket.put("source", b"private")
    request = Request("PUT", f"/{bucket.name}/key")
    request.headers[name] = f"{bucket.name}/source"
    url = bucket.s3.generate_presigned_url("put_object", {"Bucket": bucket.name, "Key": "key"})
    for response in [
        exchange(target, request.with_body()),
        follow(target, url, "PUT", f"{name}: {bucket.name}/source\r\n"),
    ]:
        assert (response.status, response.outcome) == (403, "AccessDenied")
    assert follow(target, f"{url}&{name}={bucket.name}%2Fsource", "PUT").outcome == "SignatureDoesNotMatch"
    assert bucket.stored_keys() == ["source"]


def test_a_presigned_url_does_one_thing_for_a_time(target, bucket):
    def presign(operation, seconds=600):
        return bucket.s3.generate_presigned_url(operation, {"Bucket": bucket.name, "Key": "a b+é"}, seconds)

    assert follow(target, presign("put_object"), "PUT", body="data").status == 200
    assert follow(target, presign("get_object")).body == b"data"
    assert follow(target, presign("get_object"), "DELETE").outcome == "SignatureDoesNotMatch"
    assert (
        follow(target, presign("get_object").replace("Expires=600", "Expires=601")).outcome == "SignatureDoesNotMatch"
    )
    assert follow(target, presign("get_object", 7 * 86400 + 1)).outcome == "AuthorizationQueryParametersError"
    short_lived = presign("get_object", 1)
    time.sleep(1)
    assert follow(target, short_lived).outcome == "AccessDenied"


def test_headers_that_a_signer_moved_into_the_url_count(target, bucket):
    assert outcome(target, "PUT", f"/{bucket.name}/key?X-Amz-Acl=public-read") == "NotImplemented"
    assert outcome(target, "PUT", f"/{bucket.name}/key?X-Amz-Meta-A=&x-amz-meta-b=2") == 200
    assert bucket.head_object(Key="key")["Metadata"] == {"a": "", "b": "2"}


def test_any_region_is_accepted_until_one_is_set(launch):
    target = launch(malloc("Ram"), *s3_service("Ram"))
    bucket = Bucket(target.s3(region_name="eu-north-1"))
    assert outcome(target, "GET", f"/{bucket.name}") == 200
    target.rpc("s3_set_options", region="eu-north-1")
    assert outcome(target, "GET", f"/{bucket.name}") == "AuthorizationHeaderMalformed"
    assert bucket.get_bucket_location()["LocationConstraint"] == "eu-north-1"
    # boto3 signs again for the region that the error names.
    assert Bucket(target.s3(), bucket.name).stored_keys() == []


def test_each_grant_allows_its_operations_and_no_more(target, bucket, guest):
    bucket.put("key", b"data")
    theirs = Bucket(guest, bucket.name)
    own = Bucket(guest)
    source = f"{bucket.name}/key"
    upload = bucket.begin("parts", b"part")
    upload.bucket = theirs
    reads = [
        lambda: theirs.get("key"),
        lambda: theirs.get_object_tagging(Key="key"),
        lambda: theirs.get_object_attributes(Key="key", ObjectAttributes=["ETag"]),
        lambda: theirs.get_object_acl(Key="key"),
        lambda: own.copy_object(Key="copy", CopySource=source),
        lambda: own.begin("copy").upload_part_copy(PartNumber=1, CopySource=source),
        *(theirs.list_objects, theirs.list_objects_v2, theirs.list_object_versions, theirs.list_multipart_uploads),
        *(theirs.get_bucket_location, upload.list_parts),
    ]
    writes = [
        lambda: theirs.put("new"),
        lambda: theirs.copy_object(Key="new", CopySource=source),
        lambda: theirs.put_object_tagging(Key="key", Tagging={"TagSet": []}),
        lambda: theirs.delete_object(Key="new"),
        lambda: theirs.delete_objects(Delete={"Objects": [{"Key": "new"}]}),
        lambda: theirs.begin("new"),
        *(lambda: upload.add(1, b"again"), upload.complete),
    ]
    owning = [theirs.delete_bucket, theirs.delete_bucket_tagging]

    def check(allowed):
        for operation in reads + writes + owning:
            if operation in allowed:
                operation()
            else:
                assert error_code(operation) == "AccessDenied"
        assert (bucket.name in [entry["Name"] for entry in guest.list_buckets()["Buckets"]]) == bool(allowed)

    check([])
    assert error_code(theirs.create_bucket) == "BucketAlreadyExists"
    assert error_code(theirs.get, "absent") == error_code(upload.abort_multipart_upload) == "AccessDenied"
    target.rpc("s3_add_grant", bucket=bucket.name, user="guest", access="read")
    check(reads)
    target.rpc("s3_add_grant", bucket=bucket.name, user="guest", access="write")
    check(reads + writes)
    target.rpc("s3_remove_grant", bucket=bucket.name, user="guest")
    check([])
    assert error_code(Bucket(bucket.s3, own.name).get, "copy") == "AccessDenied"


def test_the_expected_owner_is_checked_for_the_bucket_and_for_a_copys_source(bucket):
    bucket.put("key", b"data")
    copy = {"Key": "copy", "CopySource": f"{bucket.name}/key"}
    bucket.copy_object(**copy, ExpectedBucketOwner="main", ExpectedSourceBucketOwner="main")
    assert error_code(bucket.get, "key", ExpectedBucketOwner="other") == "AccessDenied"
    assert error_code(bucket.put, "key", ExpectedBucketOwner="other") == "AccessDenied"
    assert error_code(bucket.copy_object, **copy, ExpectedBucketOwner="other") == "AccessDenied"
    assert error_code(bucket.copy_object, **copy, ExpectedSourceBucketOwner="other") == "AccessDenied"
    part = {"PartNumber": 1, "CopySource": copy["CopySource"], "ExpectedSourceBucketOwner": "other"}
    assert error_code(bucket.begin("copy").upload_part_copy, **part) == "AccessDenied"


@pytest.mark.parametrize(
    ("method", "uri", "headers", "expected"),
    [
        ("GET", "/absent?list-type=3", {}, "InvalidArgument"),
        ("GET", "/absent?max-keys=many", {}, "InvalidArgument"),
        ("GET", "/absent?versions&version-id-marker=1", {}, "InvalidArgument"),
        ("GET", "/absent?uploads&max-uploads=many", {}, "NoSuchBucket"),
        ("PUT", "/absent/key", {"content-md5": "bad"}, "NoSuchBucket"),
        ("PUT", "/absent/key?uploadId=1&partNumber=1", {"content-md5": "bad"}, "InvalidDigest"),
        ("PUT", "/absent/key?uploadId=1&partNumber=0", {"x-amz-copy-source": "a/b"}, "InvalidArgument"),
        ("PUT", "/absent/key", {"x-amz-copy-source": "bad"}, "NoSuchBucket"),
        ("PUT", "/{bucket}/key?uploadId=1&partNumber=1", {"x-amz-copy-source": "bad"}, "NoSuchUpload"),
    ],
)
def test_of_two_mistakes_the_same_one_is_always_named(target, bucket, method, uri, headers, expected):
    assert outcome(target, method, uri.format(bucket=bucket.name), headers) == expected


def test_a_removed_user_is_refused_at_once_and_its_buckets_wait_for_its_name(target):
    target.rpc("s3_add_user", name="leaver", access_key="old", secret_key="old")
    bucket = Bucket(target.s3("old", "old"))
    bucket.put("key", b"data")
    target.rpc("s3_remove_user", name="leaver")
    assert error_code(bucket.get, "key") == "InvalidAccessKeyId"
    target.rpc("s3_add_user", name="leaver", access_key="new", secret_key="new")
    assert Bucket(target.s3("new", "new"), bucket.name).get("key") == b"data"


def test_every_reactor_heeds_a_new_secret_at_once_and_no_request_id_repeats(launch):
    target = launch(malloc("Ram"), *s3_service("Ram"), flags=["-m", "0x3"])
    request_ids = []
    # Connections are dealt out in turn, so each reactor has two of these.
    clients = {secret: [target.s3("key", secret) for _ in range(4)] for secret in ("first", "second")}
    for valid, invalid in [("first", "second"), ("second", "first")] * 3:
        target.rpc("s3_add_user", name="changer", access_key="key", secret_key=valid)
        request_ids += [client.list_buckets()["ResponseMetadata"]["RequestId"] for client in clients[valid]]
        for client in clients[invalid]:
            assert error_code(client.list_buckets) == "SignatureDoesNotMatch"
        target.rpc("s3_remove_user", name="changer")
    assert len(set(request_ids)) == len(request_ids) == 24


def test_a_certificate_is_replaced_while_connections_stay_open(target):
    endpoint, certificate = add_tls_listener(target)

    def handshake(trusted):
        context = ssl.create_default_context(cafile=trusted)
        return context.wrap_socket(connect(endpoint.removeprefix("https://")), server_hostname="127.0.0.1")

    def is_served(connection):
        with connection:
            connection.sendall(Request("GET", "/").head())
            return receive(connection).status == 200

    old = shutil.copy(certificate, target.folder / "old.crt")
    established = handshake(certificate)
    new = make_certificate(target.folder, "new")
    shutil.copy(new["tls_cert"], certificate)
    with pytest.raises(RpcError, match="the certificate and the key cannot be used"):
        target.rpc("s3_reload_tls")
    assert is_served(handshake(old))

    shutil.copy(new["tls_key"], Path(certificate).with_suffix(".key"))
    target.rpc("s3_reload_tls")
    assert is_served(handshake(new["tls_cert"]))
    assert is_served(established)
    with pytest.raises(ssl.SSLCertVerificationError):
        handshake(old)
