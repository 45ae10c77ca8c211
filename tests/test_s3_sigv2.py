"""Signature Version 2, with which boto3 presigns unless it is told otherwise."""

import base64
import hashlib
import re
from urllib.parse import quote, urlsplit

import pytest
from harness import malloc, s3_service
from harness.s3 import PART, Bucket, add_tls_listener, error_code, fixtures
from harness.urls import error_fields, fetch

target, bucket = fixtures()
KEY = "a b+é/~(?)%2F"
TOKEN = f"shm:{1:032x}:{0:016x}:{4096:016x}"


@pytest.fixture
def presign(target, bucket):
    s3 = target.s3(signature_version=None)

    def make(operation, seconds=600, **params):
        url = s3.generate_presigned_url(operation, {"Bucket": bucket.name} | params, seconds)
        assert "AWSAccessKeyId=" in url
        return url

    return make


def test_boto3s_default_urls_are_served(bucket, presign):
    assert fetch(presign("put_object", Key=KEY), "PUT", body=b"data").outcome == 200
    response = fetch(presign("get_object", Key=KEY, ResponseContentDisposition='attachment; filename="a b"'))
    assert (response.body, response.headers["content-disposition"]) == (b"data", 'attachment; filename="a b"')
    assert fetch(presign("head_object", Key=KEY), "HEAD").headers["content-length"] == "4"
    assert b"<KeyCount>1<" in fetch(presign("list_objects_v2", Prefix="a")).body
    assert fetch(presign("delete_object", Key=KEY), "DELETE").outcome == 204

    upload = bucket.begin("parts")
    response = fetch(presign("upload_part", PartNumber=1, **upload.where), "PUT", body=b"part")
    upload.note(1, {"ETag": response.headers["etag"]})
    upload.complete()
    assert (bucket.stored_keys(), bucket.get("parts")) == (["parts"], b"part")


def test_what_a_url_was_signed_with_counts_as_a_parameter_and_as_a_header(bucket, presign):
    md5 = base64.b64encode(hashlib.md5(b"data").digest()).decode()
    url = presign("put_object", Key="key", ContentType="text/x", ContentMD5=md5, Metadata={"a": "b c"})
    assert fetch(url, "PUT", body=b"other").outcome == "BadDigest"
    for headers in [{"content-type": "text/html"}, {"x-amz-meta-a": "other"}]:
        assert fetch(url, "PUT", headers, b"data").outcome == "SignatureDoesNotMatch"
    for headers in [{}, {"content-type": "text/x", "content-md5": md5, "x-amz-meta-a": "b c"}]:
        assert fetch(url, "PUT", headers, b"data").outcome == 200
        head = bucket.head_object(Key="key")
        assert (head["ContentType"], head["Metadata"]) == ("text/x", {"a": "b c"})
        bucket.delete_object(Key="key")


def test_a_url_cannot_be_turned_to_another_operation(target, bucket, presign):
    bucket.put("source", b"private")
    url = presign("put_object", Key="key")
    source = f"{bucket.name}/source"
    for addition, headers, expected in [
        ("&tagging", {}, "SignatureDoesNotMatch"),
        ("&partNumber=1&uploadId=1", {}, "SignatureDoesNotMatch"),
        (f"&X-Amz-Copy-Source={source}", {}, "SignatureDoesNotMatch"),
        ("", {"x-amz-copy-source": source}, "SignatureDoesNotMatch"),
        ("&renameObject", {}, "AccessDenied"),
        ("&attributes=x", {}, "AccessDenied"),
        ("&kantele-batch=delete", {}, "AccessDenied"),
        ("", {"x-rdma-info": TOKEN}, "AccessDenied"),
        ("", {"host": f"{bucket.name}.localhost"}, "SignatureDoesNotMatch"),
    ]:
        assert fetch(url + addition, "PUT", headers).outcome == expected, (addition, headers)
    assert fetch(url, "DELETE").outcome == "SignatureDoesNotMatch"
    assert fetch(url.replace("Expires=", "Expires=0"), "PUT").outcome == "SignatureDoesNotMatch"
    assert bucket.stored_keys() == ["source"]


def test_what_has_been_signed_cannot_be_made_to_mean_something_else(target, bucket, presign):
    bucket.put("key", b"signed")
    bucket.put("key ", b"other")
    url = presign("copy_object", Key="copy", CopySource=f"{bucket.name}/key")
    assert fetch(re.sub("(x-amz-copy-source=[^&]*)", r"\1%20", url), "PUT").outcome == 200
    assert bucket.get("copy") == b"signed"

    url = presign("get_object", Key="key", ResponseCacheControl="a&b", ResponseContentType="text/plain")
    assert fetch(url).outcome == 200
    assert fetch(url.replace("&response-content-type=", "%26response-content-type%3D")).outcome == "AccessDenied"
    url = presign("get_object_attributes", Key="key", ObjectAttributes=["ETag"])
    assert fetch(url.replace("?attributes&", "?")).outcome == "AccessDenied"

    def move_digest_to_query(request, **_):
        request.url += "?content-md5=" + quote(request.headers.pop("Content-MD5"), safe="")

    s3 = target.s3(signature_version="s3")
    s3.meta.events.register("before-send.s3", move_digest_to_query)
    md5 = base64.b64encode(hashlib.md5(b"signed").digest()).decode()
    assert error_code(Bucket(s3, bucket.name).put, "key", b"other", ContentMD5=md5) == "BadDigest"


def test_a_url_lasts_a_week_at_most(presign):
    assert fetch(presign("put_object", 7 * 86400, Key="key"), "PUT").outcome == 200
    assert fetch(presign("get_object", -1, Key="key")).outcome == "AccessDenied"
    assert fetch(presign("get_object", 8 * 86400, Key="key")).outcome == "AuthorizationQueryParametersError"


@pytest.mark.parametrize("name", ["x-amz-rdma-token", "x-amz-rc-rdma-token", "x-rdma-info"])
def test_even_a_signed_rdma_token_is_refused(target, bucket, name):
    bucket.put("key", b"data")
    s3 = target.s3(signature_version="s3")
    s3.meta.events.register("before-sign.s3", lambda request, **_: request.headers.add_header(name, TOKEN))
    assert error_code(Bucket(s3, bucket.name).put, "key") == "AccessDenied"
    assert error_code(Bucket(s3, bucket.name).get, "key") == "AccessDenied"
    if name.startswith("x-amz-"):
        url = s3.generate_presigned_url("put_object", {"Bucket": bucket.name, "Key": "key"})
        assert name in url
        assert "SigV4" in error_fields(fetch(url, "PUT"))["Message"]
    assert bucket.get("key") == b"data"


@pytest.mark.parametrize("has_tls", [False, True])
def test_a_client_that_signs_in_a_header_is_served(target, has_tls):
    endpoint, certificate = add_tls_listener(target) if has_tls else (None, None)
    bucket = Bucket(target.s3(endpoint=endpoint, verify=certificate, signature_version="s3"))
    bucket.put(KEY, b"data", Metadata={"a": "b"}, ContentType="text/x")
    bucket.begin("parts", PART, b"end").complete()
    bucket.copy_object(Key="copy", CopySource={"Bucket": bucket.name, "Key": KEY})
    assert [bucket.get(key) for key in bucket.stored_keys()] == [b"data", b"data", PART + b"end"]
    assert bucket.name in [entry["Name"] for entry in bucket.s3.list_buckets()["Buckets"]]


def test_a_mismatch_shows_the_string_to_sign_without_secrets(presign):
    url = presign("put_object", Key="key")
    fields = error_fields(fetch(url, "PUT", {"content-type": "a/b", "x-amz-security-token": "private"}))
    lines = fields["StringToSign"].split("\n")
    assert lines[:3] + lines[4:] == ["PUT", "", "a/b", "x-amz-security-token:HIDDEN", urlsplit(url).path]


def test_the_operator_can_turn_it_off(launch):
    target = launch(malloc("Ram"), *s3_service("Ram"))
    bucket = Bucket(target.s3())
    s3 = target.s3(signature_version="s3")
    url = s3.generate_presigned_url("put_object", {"Bucket": bucket.name, "Key": "key"})
    assert target.rpc_py("s3_set_options", "--allow-sigv2", "false").returncode == 0
    assert "allow_sigv2" in error_fields(fetch(url, "PUT"))["Message"]
    assert error_code(s3.list_buckets) == "InvalidRequest"
    assert bucket.stored_keys() == []
    target.rpc("s3_set_options", allow_sigv2=True)
    assert fetch(url, "PUT").outcome == 200
