"""Usage, quotas, caches, and a store that fills up."""

import itertools
from concurrent.futures import ThreadPoolExecutor

import pytest
from botocore.exceptions import ClientError, ResponseStreamingError
from harness import SECRET, RpcError, aio, call, malloc, random_bytes, s3_service, wait_until
from harness.monitoring import METRICS, fetch, metric
from harness.raw_s3 import Request, exchange
from harness.s3 import PART, Bucket, bucket_status, error_code, fixtures, free_bytes
from harness.store import flip, refused
from harness.target import MIB

target, bucket = fixtures()
OBJECT = random_bytes(MIB)


def usage(target, bucket):
    status = bucket_status(target, bucket.name)
    return status["objects"], status["bytes"]


def cache(target, **settings):
    bucket = Bucket(target.s3())
    target.rpc("s3_set_bucket", bucket=bucket.name, cache=True, **settings)
    return bucket


def fill(bucket, body=OBJECT):
    """Puts objects until the store is full, and returns how many fitted."""
    for count in itertools.count():
        try:
            bucket.put(f"{len(body)}-{count}", body)
        except ClientError as refusal:
            assert refusal.response["Error"]["Code"] == "StorageFull"
            return count


def test_a_quota_counts_objects_and_parts_and_refuses_before_the_body(target, bucket):
    target.rpc("s3_set_bucket", bucket=bucket.name, quota_bytes=6 * MIB)
    upload = bucket.begin("joined", PART)
    bucket.put("key", OBJECT)
    assert bucket_status(target, bucket.name) == {
        "name": bucket.name,
        "owner": "main",
        "objects": 1,
        "bytes": 6 * MIB,
        "quota_bytes": 6 * MIB,
        "cache": False,
    }
    message = f"the bucket holds {6 * MIB} bytes, and 1 more would pass its quota of {6 * MIB}"
    assert refused(bucket.put_object, Key="other", Body=b"x") == (403, "QuotaExceeded", message)
    assert error_code(upload.add, 2, b"x") == "QuotaExceeded"
    assert error_code(bucket.copy_object, Key="copy", CopySource=f"{bucket.name}/key") == "QuotaExceeded"
    head_alone = Request("PUT", f"/{bucket.name}/other").with_body(OBJECT)[: -len(OBJECT)]
    assert exchange(target, head_alone).outcome == "QuotaExceeded"

    bucket.put("key", b"smaller")
    upload.complete()
    assert usage(target, bucket) == (2, len(PART) + 7)
    target.rpc("s3_set_bucket", bucket=bucket.name, quota_bytes=0)
    bucket.put("other", PART)


def test_parallel_writes_do_not_pass_a_quota(target, bucket):
    target.rpc("s3_set_bucket", bucket=bucket.name, quota_bytes=5 * MIB)
    with ThreadPoolExecutor(16) as pool:
        puts = [pool.submit(bucket.put, str(number), OBJECT) for number in range(32)]
    assert sum(put.exception() is None for put in puts) == 5
    assert usage(target, bucket) == (5, 5 * MIB)


def test_settings_are_set_one_at_a_time_and_mistakes_are_named(target, bucket):
    bucket.put("key")
    assert target.rpc_py("s3_set_bucket", bucket.name, "--quota-bytes", "1000").returncode == 0
    assert target.rpc_py("s3_set_bucket", bucket.name, "--cache").returncode == 0
    assert f'bucket "{bucket.name}" is now a cache, and the objects that it has may be evicted (1 in' in target.log
    assert target.rpc_py("s3_set_bucket", bucket.name, "--cache", "false").returncode == 0
    status = bucket_status(target, bucket.name)
    assert (status["quota_bytes"], status["cache"]) == (1000, False)

    for params, cause in [
        ({"bucket": "absent", "cache": True}, 'no bucket "absent"'),
        ({"bucket": "absent", "owner": "nobody"}, 'user "nobody" does not exist'),
        ({"bucket": "Bad Name", "owner": "main"}, "not a valid bucket name"),
        ({"bucket": bucket.name, "quota_bytes": -1}, "quota_bytes"),
    ]:
        with pytest.raises(RpcError, match=cause):
            target.rpc("s3_set_bucket", **params)


def test_a_user_who_may_not_create_buckets_gets_them_from_the_config(launch):
    user = call("s3_add_user", name="engine", access_key="engine", secret_key=SECRET, may_create_buckets=False)
    own = call("s3_set_bucket", bucket="kv-cache", owner="engine", cache=True, quota_bytes=MIB)
    target = launch(malloc("Ram"), *s3_service("Ram"), user, own)
    s3 = target.s3("engine")
    assert refused(s3.create_bucket, Bucket="another") == (
        403,
        "AccessDenied",
        "Access Denied: this user may not create buckets",
    )
    s3.create_bucket(Bucket="kv-cache")
    s3.put_object(Bucket="kv-cache", Key="key")
    with pytest.raises(RpcError, match='its owner is "engine"'):
        target.rpc("s3_set_bucket", bucket="kv-cache", owner="main")
    saved = target.rpc("framework_get_config", name="s3")
    assert user in saved and own in saved


def test_a_cache_evicts_what_was_not_used_and_counts(launch):
    target = launch(malloc("Ram"), *s3_service("Ram"), METRICS)
    bucket = cache(target, quota_bytes=4 * MIB)
    for key in ("looked up", "read", "idle"):
        bucket.put(key, OBJECT)
    for number in range(20):
        bucket.head_object(Key="looked up")
        assert bucket.get("read") == OBJECT
        bucket.put(f"new {number}", OBJECT)
    assert error_code(bucket.get, "idle") == "NoSuchKey"
    assert error_code(bucket.put, "too large", PART) == "EntityTooLarge"
    assert bucket.stored_keys() == ["looked up", "new 18", "new 19", "read"]

    label = f'{{bucket="{bucket.name}"}}'
    names = ["cache_hits_total", "cache_misses_total", "cache_evictions_total", "bucket_objects", "bucket_bytes"]
    assert [metric(target, name + label) for name in names] == [40, 1, 19, 4, 4 * MIB]
    rows = [line.split() for line in target.client("top", "-s", target.rpc_socket, "--interval", "0.1").splitlines()]
    assert [bucket.name, "4", "4.00", "MiB", "4.00", "MiB", "0", "0", "0"] in rows


def test_a_cache_fills_the_store_is_warm_after_a_crash_and_gives_way_to_a_checkpoint(launch, folder):
    target = launch(aio(folder, "Disk", 96), *s3_service("Disk"), METRICS)
    room_mib = free_bytes(target) // MIB
    bucket = cache(target)
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda number: bucket.put(f"{number:03}", OBJECT), range(3 * room_mib)))
    bucket.begin("in parts", PART, PART).complete()
    assert usage(target, bucket)[1] > 0.8 * room_mib * MIB
    assert fetch(target, "/health") == (200, "ok\n")

    target.kill()
    bucket = Bucket(target.start().s3(), bucket.name)
    assert usage(target, bucket)[1] > 0.8 * room_mib * MIB
    assert bucket.get("in parts") == PART + PART

    lasting = Bucket(bucket.s3)
    lasting.put("checkpoint", OBJECT * 40)
    assert bucket.get("in parts") == PART + PART
    assert 40 + fill(lasting) == room_mib
    fill(lasting, OBJECT[:4096])

    # The cache has no room at all now, and still does not say so.
    bucket.put("key", OBJECT)
    assert bucket.stored_keys() == []
    assert lasting.get("checkpoint") == OBJECT * 40


def test_an_object_bdev_keeps_its_object_in_a_cache(launch):
    target = launch(malloc("Ram"), *s3_service("Ram"))
    bucket = cache(target, quota_bytes=2 * MIB)
    bucket.put("model", OBJECT)
    target.rpc("bdev_object_create", name="Model", bucket=bucket.name, key="model")
    for number in range(5):
        bucket.put(str(number), OBJECT)
    assert bucket.stored_keys() == ["4", "model"]


def test_a_damaged_object_of_a_cache_is_a_miss(launch, folder):
    target = launch(aio(folder, "Disk", 64), *s3_service("Disk"))
    bucket = cache(target)
    for key, offset in [("at the start", 0), ("at the end", MIB - 100)]:
        body = random_bytes(MIB, key)
        bucket.put(key, body)
        flip(folder / "Disk.img", (folder / "Disk.img").read_bytes().index(body[offset:][:64]))
    assert error_code(bucket.get, "at the start") == "NoSuchKey"
    with pytest.raises(ResponseStreamingError):
        bucket.get("at the end")
    assert error_code(bucket.head_object, Key="at the end") == "404"
    assert usage(target, bucket) == (0, 0)


def test_a_store_that_fills_says_so_in_the_log_the_metrics_and_the_health_text(launch):
    target = launch(malloc("Ram"), *s3_service("Ram"), METRICS)
    bucket = Bucket(target.s3())

    def gauges():
        return metric(target, "store_nearly_full"), metric(target, "store_full")

    assert gauges() == (0, 0)
    # Neither what a cache had no room for nor a copy in a cache changes how full the store counts as.
    spare = cache(target)
    spare.put("too large", OBJECT * 60)
    bucket.put("large", OBJECT * 52)
    spare.copy_object(Key="copy", CopySource=f"{bucket.name}/large")
    assert gauges() == (1, 0)
    assert fetch(target, "/health") == (200, "ok\nwarning: the store is nearly full: 3 MiB of 55 MiB are left\n")
    wait_until(lambda: "the store is nearly full" in target.log, "the log")

    fill(bucket)
    assert gauges() == (1, 1)
    assert "warning: the store is full" in fetch(target, "/health")[1]
    wait_until(lambda: "the store is full" in target.log, "the log")
    assert ", FULL" in target.client("top", "-s", target.rpc_socket, "--interval", "0.1")

    # A full store can still be told what it may evict.
    target.rpc("s3_set_bucket", bucket=bucket.name, cache=True)
    assert gauges() == (0, 0)
    Bucket(bucket.s3).put("key", OBJECT * 10)


def test_a_full_index_shows_in_the_health_text(launch):
    store = call("s3_open_store", bdev_names=["Ram"], create_if_blank=True, max_objects=10)
    target = launch(malloc("Ram"), store, *s3_service()[1:], METRICS)
    assert fill(Bucket(target.s3()), b"") == 9
    assert "warning: the store's index is full" in fetch(target, "/health")[1]
