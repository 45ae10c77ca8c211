"""The target behind nginx, and what other proxies do to a signed request."""

import hashlib
import io
import os
import re
import shutil
import socket
import subprocess

import pytest
from botocore.exceptions import ClientError
from harness import ROOT, random_bytes, wait_until
from harness.examples import free_port
from harness.javascript import run_javascript
from harness.raw_s3 import Request, connect, exchange, receive
from harness.s3 import Bucket, fixtures
from harness.target import CACHE, MIB
from harness.urls import error_fields, fetch

target, bucket = fixtures()
(DOCUMENTED,) = re.findall("```nginx\n(.*?)```", (ROOT / "docs/s3-clients.md").read_text(), re.DOTALL)


def plain_server(settings=""):
    return f"server {{ listen 127.0.0.1:8080; location / {{ proxy_pass http://127.0.0.1:9000; {settings} }} }}"


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


@pytest.fixture
def nginx(target, folder):
    """Starts nginx with a config that listens on port 8080 and passes to port 9000. Returns its address."""
    program = shutil.which("nginx", path=f"{os.environ['PATH']}:/usr/sbin:{CACHE}/nginx/usr/sbin")
    assert program, "nginx is not installed"
    processes = []

    def start(config):
        port = free_port()
        addresses = {"8080": f"127.0.0.1:{port}", "9000": target.address}
        config = re.sub(r"127\.0\.0\.1:(\d+)", lambda found: addresses[found[1]], config)
        folders = "".join(f"{kind}_temp_path {kind};" for kind in ("client_body", "proxy", "fastcgi", "uwsgi", "scgi"))
        process = "daemon off; master_process off; pid nginx.pid; events {}"
        (folder / "nginx.conf").write_text(f"{process} http {{ access_log off; {folders} {config} }}")
        processes.append(subprocess.Popen([program, "-p", folder, "-e", "stderr", "-c", "nginx.conf"]))
        wait_until(lambda: processes[-1].poll() is not None or is_listening(port), "nginx's start")
        assert processes[-1].poll() is None
        return addresses["8080"]

    yield start
    for process in processes:
        process.kill()
        process.wait()


def test_clients_work_through_the_documented_config(target, bucket, nginx):
    endpoint = f"http://{nginx(DOCUMENTED)}"
    run_javascript("aws", target, bucket, endpoint)
    s3 = target.s3(endpoint=endpoint)
    data = random_bytes(9 * MIB)
    for key in ["a//b/../c", "%2F ?#+é"]:
        s3.upload_fileobj(io.BytesIO(data), bucket.name, key, {"Metadata": {"under_score": "a", "dot.ted": "b"}})
        assert bucket.get(key) == Bucket(s3, bucket.name).get(key) == data
    response = fetch(s3.generate_presigned_url("head_object", {"Bucket": bucket.name, "Key": "a//b/../c"}), "HEAD")
    assert response.headers["x-amz-meta-under_score"] == "a"
    Bucket(s3, bucket.name).put("described", Metadata={"a": "v" * 2000}, CacheControl="c" * 6000)
    assert Bucket(s3, bucket.name).head_object(Key="described")["CacheControl"] == "c" * 6000


def test_nginxs_defaults_replace_the_host_and_the_answer_shows_it(target, bucket, nginx):
    with pytest.raises(ClientError) as caught:
        Bucket(target.s3(endpoint=f"http://{nginx(plain_server())}"), bucket.name).put("key")
    error = caught.value.response["Error"]
    assert error["Code"] == "SignatureDoesNotMatch"
    assert error["CanonicalRequest"].startswith(f"PUT\n/{bucket.name}/key\n\n")
    assert f"\nhost:{target.address}\n" in error["CanonicalRequest"]
    assert error["StringToSign"].split("\n")[3] == hashlib.sha256(error["CanonicalRequest"].encode()).hexdigest()


@pytest.mark.parametrize(
    "settings",
    [
        "proxy_set_header Host $http_host;",
        "proxy_set_header Host $host; proxy_set_header X-Forwarded-Port $server_port;",
        "proxy_set_header X-Forwarded-Host $http_host;",
    ],
)
def test_what_nginx_always_does_is_tolerated(target, bucket, nginx, settings):
    address = nginx(plain_server(settings))
    proxied = Bucket(target.s3(endpoint=f"http://{address}"), bucket.name)
    proxied.begin("parts", b"data").complete()
    assert proxied.get("parts") == b"data"

    of_one_hop = {"expect": "100-continue", "connection": "keep-alive", "transfer-encoding": "chunked"}
    with connect(address) as connection:
        request = Request("PUT", f"/{bucket.name}/key", {"host": address} | of_one_hop)
        connection.sendall(request.with_http_chunks(b"chunked"))
        assert receive(connection).outcome == 200
    assert bucket.get("key") == b"chunked"

    with pytest.raises(ClientError, match="x-amz-meta-under_score is signed, and has not arrived"):
        proxied.put("key", Metadata={"under_score": "a"})


def test_a_proxy_may_add_or_drop_what_goes_without_saying(target, bucket):
    bucket.put("key", b"data")
    for signed, arrived in [("s3.test", "s3.test:443"), ("s3.test:80", "s3.test")]:
        request = Request("GET", f"/{bucket.name}/key", {"host": signed, "content-length": 0})
        del request.headers["content-length"]
        request.headers["host"] = arrived
        assert exchange(target, request.head()).body == b"data"


def test_tolerance_lets_no_request_change_its_meaning(target, bucket):
    other = Bucket(bucket.s3)
    request = Request("PUT", "/key", {"host": f"{bucket.name}.localhost"})
    request.headers |= {"host": f"{other.name}.localhost", "x-forwarded-host": f"{bucket.name}.localhost"}
    assert exchange(target, request.with_body()).outcome == "SignatureDoesNotMatch"
    request = Request("PUT", f"/{other.name}/key", {"host": f"{bucket.name}.localhost"})
    request.headers |= {"host": f"{bucket.name}.localhost:é", "x-forwarded-host": f"{bucket.name}.localhost"}
    assert exchange(target, request.with_body()).outcome == "InvalidArgument"
    request = Request("PUT", "/done.flag", {"host": f"{bucket.name}.s3.test"})
    request.headers |= {"host": "127.0.0.1", "x-forwarded-host": f"{bucket.name}.s3.test"}
    assert "domain" in error_fields(exchange(target, request.with_body()))["Message"]
    request = Request("PUT", f"/{other.name}/key", {"content-length": 0})
    del request.headers["content-length"]
    assert exchange(target, request.with_http_chunks(b"data")).outcome == "SignatureDoesNotMatch"
    assert other.stored_keys() == []


def test_a_mismatch_shows_no_secret_and_has_a_limit(target, bucket):
    def answer(uri, headers):
        request = Request("GET", uri, headers)
        request.headers["host"] = "changed"
        return exchange(target, request.head())

    secrets = dict.fromkeys(["cookie", "x-amz-security-token", "x-amz-rdma-token", "x-origin-verify"], "private")
    response = answer("/a/b?X-Amz-Security-Token=private", secrets | {"x-amz-meta-key": "<shown>\uffff"})
    assert b"private" not in response.body
    assert "\nx-amz-meta-key:<shown>\ufffd\n" in error_fields(response)["CanonicalRequest"]
    assert b"private" not in answer("/", {f"token-{index}": "private" for index in range(50)}).body
    assert answer("/?" + "a&" * 513, {}).outcome == "InvalidURI"
    response = answer("/", {"x-amz-meta-a": '"' * 23_000})
    assert len(error_fields(response)["CanonicalRequest"]) == 8192
