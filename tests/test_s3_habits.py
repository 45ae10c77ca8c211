"""What common clients send and expect, written out request by request."""

import base64
import datetime
import email.header
import re
from urllib.parse import quote

import pytest
from botocore.exceptions import ClientError
from harness import aio, malloc, s3_service, wait_until
from harness.raw_s3 import Request, exchange, outcome
from harness.s3 import ALGORITHMS, Bucket, checksum, error_code, fixtures
from harness.urls import error_fields, fetch

target, bucket = fixtures()


def refusal(request, /, *arguments, **params):
    """The fields of the error of a boto3 request that must fail."""
    with pytest.raises(ClientError) as caught:
        request(*arguments, **params)
    return caught.value.response["Error"]


def send(target, method, uri, headers=None, body=b""):
    return exchange(target, Request(method, uri, headers).with_body(body))


def test_no_id_or_token_looks_like_a_number_and_those_of_earlier_releases_work(target, bucket):
    key = base64.b64decode("1400").decode()
    for name in [key, "\uffee"]:
        bucket.put(name)
    for name in ["100", "101"]:
        bucket.s3.create_bucket(Bucket=name)
    upload = bucket.begin("parts")
    page = bucket.list_objects_v2(MaxKeys=1)
    of_buckets = bucket.s3.list_buckets(MaxBuckets=1, Prefix="1")["ContinuationToken"]
    texts = [upload.where["UploadId"], page["NextContinuationToken"], of_buckets, page["ResponseMetadata"]["RequestId"]]
    assert [text for text in texts if not re.match("upload-|Next[.]|R", text)] == []

    for token in [page["NextContinuationToken"], base64.urlsafe_b64encode(key.encode()).decode().rstrip("=")]:
        assert [entry["Key"] for entry in bucket.list_objects_v2(ContinuationToken=token)["Contents"]] == ["\uffee"]
    for token in [of_buckets, "101"]:
        listed = bucket.s3.list_buckets(Prefix="1", ContinuationToken=token)["Buckets"]
        assert [entry["Name"] for entry in listed] == ["101"]
    upload.where["UploadId"] = upload.where["UploadId"][-16:]
    assert "Uploads" not in bucket.list_multipart_uploads(KeyMarker="parts", UploadIdMarker=upload.where["UploadId"])
    upload.add(1, b"data")
    upload.complete()
    assert bucket.get("parts") == b"data"


@pytest.mark.parametrize("algorithm", ["CRC32", "SHA256"])
def test_only_in_a_query_is_the_checksum_of_an_empty_body_ignored(target, bucket, algorithm):
    name = f"x-amz-checksum-{algorithm.lower()}"

    def query(data):
        return f"{name}={quote(checksum(algorithm, data), safe='')}&x-amz-sdk-checksum-algorithm={algorithm}"

    uri = f"/{bucket.name}/key"
    assert outcome(target, "PUT", f"{uri}?{query(b'other')}", body=b"data") == "BadDigest"
    assert outcome(target, "PUT", uri, {name: checksum(algorithm, b"")}, b"data") == "BadDigest"
    assert outcome(target, "PUT", f"{uri}?{query(b'')}", body=b"data") == 200
    assert bucket.get("key") == b"data"
    upload_id = bucket.begin("key", ChecksumAlgorithm="CRC32C").where["UploadId"]
    assert outcome(target, "PUT", f"{uri}?partNumber=1&uploadId={upload_id}&{query(b'')}", body=b"data") == 200


def test_metadata_beyond_ascii_comes_back_in_encoded_words_which_can_be_written_back(target, bucket):
    value = "Väinö€" * 200
    assert outcome(target, "PUT", f"/{bucket.name}/key", {"x-amz-meta-name": value, "x-amz-meta-b": "=?x?="}) == 200
    metadata = bucket.head_object(Key="key")["Metadata"]
    assert metadata["name"].isascii() and metadata["b"] == "=?x?="
    assert str(email.header.make_header(email.header.decode_header(metadata["name"]))) == value
    bucket.put("again", Metadata=metadata)
    assert bucket.get_object(Key="again")["Metadata"] == metadata


def test_a_bucket_under_localhost_needs_no_domain(target):
    host = {"host": "hosted.localhost:9000"}
    assert outcome(target, "PUT", "/done.flag", host) == "NoSuchBucket"
    assert outcome(target, "PUT", "/", host) == 200
    assert outcome(target, "PUT", "/done.flag", host) == 200
    assert b"<Key>done.flag</Key>" in send(target, "GET", "/?list-type=2", host).body
    assert error_code(Bucket(target.s3(), "done.flag").head_bucket) == "404"


def test_an_endpoint_under_localhost_is_told_to_be_the_domain(launch):
    target = launch(malloc("Ram"), *s3_service("Ram"))
    uri = f"/{Bucket(target.s3()).name}/key"
    assert outcome(target, "PUT", uri, {"host": "s3.localhost"}) == 200
    host = {"host": "store.localhost"}
    assert "domain" in error_fields(send(target, "PUT", uri, host))["Message"]
    target.rpc("s3_set_options", domain="store.localhost")
    assert outcome(target, "PUT", uri, host) == 200


def test_a_bucket_in_any_other_host_gets_a_message_that_names_domain(target, bucket):
    known, unknown = ({"host": f"{name}.s3.example.test"} for name in (bucket.name, "unknown"))
    for method, uri, headers in [
        ("PUT", "/done.flag", known),
        ("PUT", "/done.flag?x-id=PutObject", unknown),
        ("PUT", "/folder/key", known),
        ("PUT", "/", unknown),
        ("GET", "/key", known),
        ("GET", "/?list-type=2", unknown),
        ("GET", "/?delimiter=%2F", known),
    ]:
        assert "domain" in error_fields(send(target, method, uri, headers))["Message"], (method, uri)
    assert error_code(Bucket(bucket.s3, "done.flag").head_bucket) == "404"
    # An endpoint with a name still serves buckets by path.
    for method, uri in [("PUT", "/by-path"), ("PUT", "/by-path/key"), ("GET", "/?max-keys=1")]:
        assert outcome(target, method, uri, unknown) == 200
    assert outcome(target, "PUT", "/by-path", known) == 200


def test_a_404_names_what_is_missing(bucket):
    error = refusal(bucket.get, "a<b>\x01é")
    assert (error["Code"], error["Key"], error["BucketName"]) == ("NoSuchKey", "a<b>\ufffdé", bucket.name)
    assert f"{bucket.name}/a<b>" in error["Message"]
    error = refusal(Bucket(bucket.s3, "mistyped").list_objects_v2)
    assert error["BucketName"] == "mistyped" and "mistyped" in error["Message"]
    assert refusal(bucket.copy_object, Key="copy", CopySource=f"{bucket.name}/source")["Key"] == "source"
    assert refusal(bucket.copy_object, Key="copy", CopySource="mistyped/source")["BucketName"] == "mistyped"
    assert refusal(bucket.rename_object, Key="new", RenameSource="old")["Key"] == "old"
    assert refusal(bucket.put, "key", IfMatch='"1"')["Key"] == "key"
    assert refusal(bucket.list_parts, Key="parts", UploadId="1")["Key"] == "parts"


def test_a_preflight_hears_that_cors_is_off(target, bucket):
    url = f"http://{target.address}/{bucket.name}/key"
    response = fetch(url, "OPTIONS", {"origin": "http://page.test", "access-control-request-method": "PUT"})
    assert (response.status, response.outcome) == (403, "AccessForbidden")
    assert "CORS is not enabled" in error_fields(response)["Message"]
    assert fetch(url, "OPTIONS").outcome == "BadRequest"


@pytest.mark.parametrize("version", ["s3", "s3v4"])
def test_an_upload_by_form_hears_that_forms_are_missing(target, bucket, version):
    def post(seconds=600, secret=None, to=bucket.name, is_signed=True, **changes):
        s3 = target.s3(signature_version=version, **({"secret": secret} if secret else {}))
        conditions = [["content-length-range", 0, 10**6]]
        fields = s3.generate_presigned_post(bucket.name, "in/${filename}", None, conditions, seconds)["fields"]
        fields = (fields if is_signed else {}) | changes | {"file": "data" * 20_000}
        parts = [
            f'--b\r\nContent-Disposition: form-data; name="{name}"\r\n\r\n{text}\r\n' for name, text in fields.items()
        ]
        headers = {"content-type": "multipart/form-data; boundary=b"}
        response = fetch(f"http://{target.address}/{to}", "POST", headers, "".join([*parts, "--b--\r\n"]).encode())
        assert "by HTML form are not supported" in error_fields(response)["Message"]
        return response.outcome

    assert [post(), post(is_signed=False), post(padding="x" * 30_000)] == ["NotImplemented"] * 3
    assert post(secret="wrong") == "SignatureDoesNotMatch"
    assert [post(seconds=-1), post(to="other"), post(key="out/file"), post(acl="private")] == ["AccessDenied"] * 4
    assert bucket.stored_keys() == []


def test_each_missing_feature_reads_as_it_does_on_s3_when_it_is_not_configured(bucket):
    def fields(read, **params):
        return {name: value for name, value in read(**params).items() if name != "ResponseMetadata"}

    assert fields(bucket.get_bucket_accelerate_configuration) == {}
    assert fields(bucket.get_bucket_logging) == {}
    assert fields(bucket.get_bucket_notification_configuration) == {}
    assert fields(bucket.get_bucket_request_payment) == {"Payer": "BucketOwner"}
    assert fields(bucket.get_bucket_abac) == {"AbacStatus": {"Status": "Disabled"}}
    for kind in ["analytics", "intelligent_tiering", "inventory", "metrics"]:
        assert fields(getattr(bucket, f"list_bucket_{kind}_configurations")) == {"IsTruncated": False}
        assert error_code(getattr(bucket, f"get_bucket_{kind}_configuration"), Id="a") == "NoSuchConfiguration"
    assert error_code(bucket.get_bucket_replication) == "ReplicationConfigurationNotFoundError"
    assert error_code(bucket.get_public_access_block) == "NoSuchPublicAccessBlockConfiguration"
    assert error_code(bucket.get_bucket_ownership_controls) == "OwnershipControlsNotFoundError"
    assert error_code(bucket.get_bucket_policy_status) == "NoSuchBucketPolicy"
    bucket.put("key")
    for read in [bucket.get_object_retention, bucket.get_object_legal_hold]:
        assert error_code(read, Key="key") == "InvalidRequest"
    error = refusal(bucket.put_object_legal_hold, Key="key", LegalHold={"Status": "ON"})
    assert error["Code"] == "NotImplemented" and "Object lock" in error["Message"]


def test_listings_say_which_checksum_an_object_has(target):
    bucket = Bucket(target.s3(request_checksum_calculation="when_required"))
    for algorithm in ALGORITHMS:
        bucket.put(algorithm, b"data", **{f"Checksum{algorithm}": checksum(algorithm, b"data")})
    bucket.put("none", Metadata={"a": "b"})
    bucket.begin("parts", b"data", ChecksumAlgorithm="SHA1").complete()
    expected = {name: ([name], "FULL_OBJECT") for name in ALGORITHMS}
    expected |= {"none": (None, None), "parts": (["SHA1"], "COMPOSITE")}
    listings = [bucket.list_objects(), bucket.list_objects_v2(), bucket.list_object_versions()]
    for entries in (listing.get("Contents") or listing["Versions"] for listing in listings):
        assert {
            entry["Key"]: (entry.get("ChecksumAlgorithm"), entry.get("ChecksumType")) for entry in entries
        } == expected


@pytest.mark.parametrize("way", ["put", "upload", "part"])
def test_a_checksum_that_earlier_releases_lack_moves_the_format_on(launch, folder, way):
    target = launch(aio(folder, "Disk", 64), *s3_service("Disk"))
    bucket = Bucket(target.s3())
    bucket.put("key", b"data", ChecksumAlgorithm="SHA256")
    assert target.rpc("s3_get_store")["features"] == []
    sha512 = {"ChecksumSHA512": checksum("SHA512", b"data")}
    if way == "put":
        bucket.put("key", b"data", **sha512)
    elif way == "upload":
        bucket.begin("key", ChecksumAlgorithm="XXHASH3")
    else:
        bucket.begin("key").add(1, b"data", **sha512)
    target.kill()
    assert target.start().rpc("s3_get_store")["features"] == ["more_checksums"]
    assert Bucket(target.s3(), bucket.name).get("key") == b"data"


def test_an_abort_heeds_the_time_at_which_its_upload_began(bucket):
    upload = bucket.begin("key")
    began = bucket.list_multipart_uploads()["Uploads"][0]["Initiated"]
    earlier = began - datetime.timedelta(seconds=1)
    assert error_code(upload.abort_multipart_upload, IfMatchInitiatedTime=earlier) == "PreconditionFailed"
    upload.abort_multipart_upload(IfMatchInitiatedTime=began)
    assert "Uploads" not in bucket.list_multipart_uploads()


def test_a_bucket_of_a_kind_that_is_missing_is_not_made(bucket):
    for params in [
        {"ObjectOwnership": "ObjectWriter"},
        {"ObjectOwnership": "BucketOwnerPreferred"},
        {"BucketNamespace": "account-regional"},
        {"CreateBucketConfiguration": {"Bucket": {"Type": "Directory"}}},
    ]:
        assert error_code(bucket.s3.create_bucket, Bucket="special", **params) == "NotImplemented"
    assert error_code(bucket.s3.head_bucket, Bucket="special") == "404"
    bucket.s3.create_bucket(Bucket="special", ObjectOwnership="BucketOwnerEnforced", BucketNamespace="global")


def test_buckets_are_listed_by_their_region(bucket):
    listed = bucket.s3.list_buckets(BucketRegion="us-east-1")["Buckets"]
    assert (bucket.name, "us-east-1") in [(entry["Name"], entry["BucketRegion"]) for entry in listed]
    assert bucket.s3.list_buckets(BucketRegion="eu-north-1")["Buckets"] == []


def test_a_grant_on_a_bucket_that_does_not_exist_gives_a_warning(launch):
    target = launch(malloc("Ram"), *s3_service("Ram"))
    target.s3().create_bucket(Bucket="datasets")

    def warnings():
        return [warning for warning in target.rpc("s3_get_store")["warnings"] if "grant" in warning]

    for name in ["datasets", "datasest"]:
        assert target.rpc("s3_add_grant", bucket=name, user="main", access="read") is True
    (warning,) = warnings()
    assert '"datasest"' in warning
    wait_until(lambda: warning in target.log, "the warning in the log")
    assert '"datasets"' not in target.log
    assert target.rpc_py("s3_add_grant", "datasest", "main", "write").stderr == f"warning: {warning}\n"
    assert target.rpc_py("s3_add_grant", "datasets", "main", "write").stderr == ""
    target.s3().create_bucket(Bucket="datasest")
    assert warnings() == []
