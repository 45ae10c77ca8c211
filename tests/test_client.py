"""The S3 side of kantele-client, without RDMA."""

import filecmp
import json
import os
import select
import signal
import socket
import subprocess

import pytest
from harness import PROGRAMS, ROOT, SECRET, aio, call, malloc, random_bytes, s3_service, wait_until
from harness.target import MIB

SHARED_MEMORY = call("s3_add_shm_listener", socket="s3.sock")


@pytest.fixture
def target(launch):
    target = launch(malloc("Ram0", 256), *s3_service("Ram0"), SHARED_MEMORY)
    target.client("mb", "s3://bucket")
    return target


def run(*arguments, **environment):
    return subprocess.run([PROGRAMS / "kantele-client", *arguments], env=environment, capture_output=True, text=True)


@pytest.mark.parametrize(("flags", "transport"), [([], "shm"), (["--transport", "http"], "http")])
def test_cp_agrees_with_boto3(target, folder, flags, transport):
    s3, name = target.s3(), "é +%?&.bin"
    (folder / "down").mkdir()
    for size in (0, 1, 16 * MIB, 33 * MIB + 1):
        data = random_bytes(size)
        (folder / name).write_bytes(data)
        assert f"by {transport}" in target.client("cp", name, "s3://bucket/a/../", *flags)
        assert s3.get_object(Bucket="bucket", Key=f"a/../{name}", ChecksumMode="ENABLED")["Body"].read() == data
        target.client("cp", f"s3://bucket/a/../{name}", "down", *flags)
        assert (folder / "down" / name).read_bytes() == data


def test_a_failed_copy_leaves_nothing_behind(target, folder):
    (folder / "kept").write_text("old")
    assert "NoSuchKey" in target.client("cp", "s3://bucket/missing", "kept", status=1)
    assert (folder / "kept").read_text() == "old" and not list(folder.glob(".kantele-*"))
    os.truncate(folder / "kept", 300 * MIB)
    assert "StorageFull" in target.client("cp", "kept", "s3://bucket/", status=1)
    assert "Uploads" not in target.s3().list_multipart_uploads(Bucket="bucket")
    assert "only for" in target.client("cp", "s3://bucket/key", "kept", "--length", 1, status=1)
    assert "needs a bucket and a key" in target.client("cp", "s3://bucket", "kept", status=1)


def test_an_object_of_more_than_4_gib_goes_through_small_windows(launch, folder):
    target = launch(aio(folder, "Disk0", 4400), *s3_service("Disk0"), SHARED_MEMORY)
    with (folder / "large").open("wb") as file:
        for offset in (0, 2**31 - 3, 2**32 - 3, 2**32 + 16 * MIB):
            os.pwrite(file.fileno(), str(offset).encode(), offset)
    target.client("mb", "bucket")
    target.client("cp", "large", "s3://bucket/", "--no-fallback")
    target.client("cp", "s3://bucket/large", "/dev/shm/" + folder.name, "--no-fallback")
    try:
        assert filecmp.cmp(folder / "large", "/dev/shm/" + folder.name, shallow=False)
    finally:
        os.unlink("/dev/shm/" + folder.name)


def test_a_fallback_is_reported_and_can_be_forbidden(target):
    bench = ["bench", "s3", "bucket", "--size", "1k", "--json", "--transport", "rdma", "--rdma-device", "none"]
    result = json.loads(target.client(*bench))
    assert result["transport"] == "http" and "RDMA" in result["fallbacks"][0]
    assert "cannot bypass HTTP" in target.client(*bench, "--no-fallback", status=1)


def test_bench_verifies_what_an_earlier_run_wrote(target):
    bench = ["bench", "s3", "s3://bucket", "--size", "6m", "--block", "1m", "--threads", 2, "--objects", 3, "--verify"]
    written = json.loads(target.client(*bench, "--write", "--json"))["write"]
    assert (written["operations"], written["bytes"]) == (6, 36 * MIB)
    assert 0 < written["latency_us"]["p50"] <= written["latency_us"]["max"]
    assert "read by shm" in target.client(*bench, "--read")
    target.s3().put_object(Bucket="bucket", Key="kantele-bench/1/2", Body=bytes(6 * MIB))
    assert "verification of kantele-bench/1/2 failed" in target.client(*bench, "--read", status=1)


def test_a_client_outlives_its_grants(target):
    flags = ["--size", "1m", "--threads", "2", "--verify", "--seconds", "1.5", "--json"]
    command = [PROGRAMS / "kantele-client", "bench", "s3", "bucket", *flags]
    client = subprocess.Popen(command, env=target.environment(), stdout=subprocess.PIPE)
    wait_until(lambda: target.rpc("s3_get_store")["objects"], "the first object")
    client.send_signal(signal.SIGSTOP)
    target.rpc("s3_remove_shm_listener", socket="s3.sock")
    target.rpc("s3_add_shm_listener", socket="s3.sock")
    client.send_signal(signal.SIGCONT)
    result = json.loads(client.communicate()[0])
    assert result["transport"] == "shm" and not any("does not exist" in reason for reason in result["fallbacks"])


def test_cuda_is_missed_only_when_a_gpu_is_asked_for(target):
    report = target.client("doctor")
    assert "round trip by shm, host memory" in report and "FAILED" not in report
    assert [bucket["Name"] for bucket in target.s3().list_buckets()["Buckets"]] == ["bucket"]
    assert "GPU" in target.client("bench", "s3", "bucket", "--gpu", 99, status=1)


def test_settings_come_from_the_profile_and_mistakes_are_named(target, folder):
    (folder / ".aws").mkdir()
    (folder / ".aws/config").write_text(f"[profile lab]\nendpoint_url = http://{target.address}/\n")
    (folder / ".aws/credentials").write_text(f"[lab]\naws_access_key_id = main\naws_secret_access_key = {SECRET}\n")
    profile = {"HOME": str(folder), "AWS_PROFILE": "lab"}
    assert run("mb", "made", **profile).returncode == 0 and target.s3().head_bucket(Bucket="made")
    assert "set AWS_ENDPOINT_URL" in run("mb", "made", HOME=str(folder)).stderr
    assert "http://HOST:PORT" in run("mb", "made", AWS_ENDPOINT_URL=target.address, **profile).stderr
    assert "SignatureDoesNotMatch" in run("mb", "made", AWS_SECRET_ACCESS_KEY="wrong", **profile).stderr


def test_tls_is_checked_against_the_ca_bundle(target, folder):
    subject = ["-subj", "/CN=test", "-addext", "subjectAltName=IP:127.0.0.1", "-addext", "basicConstraints=CA:FALSE"]
    files = ["-keyout", folder / "key", "-out", folder / "cert"]
    subprocess.run(["openssl", "req", "-x509", "-newkey", "ed25519", "-nodes", *subject, *files], check=True)
    target.rpc("s3_add_listener", address="127.0.0.1:0", tls_cert="cert", tls_key="key")
    environment = target.environment() | {"AWS_ENDPOINT_URL": "https://" + target.rpc("s3_get_listeners")[1]["address"]}
    assert "certificate" in run("mb", "secure", **environment).stderr
    assert run("mb", "secure", AWS_CA_BUNDLE=str(folder / "cert"), **environment).returncode == 0


def test_no_proxy_is_used(target):
    with socket.create_server(("127.0.0.1", 0)) as proxy:
        url = f"http://127.0.0.1:{proxy.getsockname()[1]}"
        target.client("mb", "direct", variables=dict.fromkeys(["http_proxy", "HTTP_PROXY", "ALL_PROXY"], url))
        waiting_connections, _, _ = select.select([proxy], [], [], 0)
    assert not waiting_connections


def test_the_client_builds_without_libclang_and_links_nothing_of_the_server():
    command = ["cargo", "tree", "--frozen", "--package", "kantele-client", "--edges", "normal,build", "--prefix=none"]
    lines = subprocess.check_output(command, cwd=ROOT, text=True).splitlines()
    crates = {line.split()[0] for line in lines}
    assert not crates & {"bindgen", "clang-sys"}

    # Only a crate of this workspace is listed with its folder.
    own_crates = {line.split()[0] for line in lines if f"({ROOT}" in line}
    gusli = {"kantele-gusli", "gusli-wire"}
    s3 = {"kantele-batch", "kantele-token", "kantele-verbs", "kantele-placement", "kantele-shm"}
    assert own_crates == {"kantele-client"} | gusli | s3
