"""Each way into the default configuration, in a few seconds. scripts/test.sh also runs this on the release build."""

import pytest
from harness import random_bytes
from harness.examples import check_gusli, check_s3, example
from harness.monitoring import METRICS, fetch
from harness.target import MIB


@pytest.fixture
def target(launch, folder):
    return launch(*example("default", folder), METRICS)


def test_our_client_moves_verified_data_by_gusli_and_by_shared_memory(target):
    direct_bytes, _ = check_gusli(target)
    assert direct_bytes > 0
    check_s3(target, "shm")


def test_objects_from_boto3_outlive_a_kill(target, folder):
    small = random_bytes(4096)
    large = random_bytes(20 * MIB + 1)
    (folder / "large").write_bytes(large)
    s3 = target.s3()
    s3.create_bucket(Bucket="smoke")
    s3.put_object(Bucket="smoke", Key="small", Body=small)
    s3.upload_file(str(folder / "large"), "smoke", "in parts")

    target.kill()
    s3 = target.start().s3()
    assert [entry["Key"] for entry in s3.list_objects_v2(Bucket="smoke")["Contents"]] == ["in parts", "small"]
    assert s3.get_object(Bucket="smoke", Key="small")["Body"].read() == small
    assert s3.get_object(Bucket="smoke", Key="in parts")["Body"].read() == large


def test_health_and_metrics_answer(target):
    assert fetch(target, "/health") == (200, "ok\n")
    status, metrics = fetch(target, "/metrics")
    assert status == 200
    assert "kantele_" in metrics
