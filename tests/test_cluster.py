"""One namespace from any of three targets, with clients that know nothing of the cluster."""

import collections
import contextlib
import random
import urllib.request
from concurrent.futures import ThreadPoolExecutor

import pytest
from botocore.exceptions import ClientError
from harness import call, random_bytes, wait_until
from harness.cluster import home, temporary_cluster, url_of
from harness.monitoring import METRICS, fetch, metric, requests_of
from harness.raw_s3 import SIGNED_CHUNKS, Request, exchange, outcome
from harness.s3 import PART, Bucket, bucket_status, error_code, rule
from harness.target import MIB
from harness.tokens import SharedWindow, request


@pytest.fixture(scope="module")
def cluster():
    with temporary_cluster(
        extras=lambda name: [METRICS, call("s3_add_shm_listener", socket=f"{name}.sock")]
    ) as running:
        running.clients = [target.s3() for target in running.targets]
        yield running


@pytest.fixture
def views(cluster):
    """One new bucket, through each of the targets."""
    name = Bucket(cluster.clients[0]).name
    return [Bucket(s3, name) for s3 in cluster.clients]


def test_each_object_is_on_its_own_shard_and_is_served_by_every_target(cluster, views):
    before = [target.rpc("s3_get_store")["objects"] for target in cluster.targets]
    calls_before = cluster.etcd.calls()
    bodies = {f"ä {number}": random_bytes([0, 1, 70_000, 3 * MIB][number % 4], number) for number in range(24)}
    for number, (key, body) in enumerate(bodies.items()):
        views[number % 3].put(key, body, Metadata={"number": str(number)})
        assert [view.get(key) for view in views] == [body] * 3
        assert [view.head_object(Key=key)["ContentLength"] for view in views] == [len(body)] * 3
        assert [error_code(view.put, key, IfNoneMatch="*") for view in views] == ["PreconditionFailed"] * 3
    assert views[1].stored_keys() == sorted(bodies)
    assert cluster.etcd.calls() == calls_before

    added = [
        target.rpc("s3_get_store")["objects"] - count for target, count in zip(cluster.targets, before, strict=True)
    ]
    homes = collections.Counter(home(views[0].name, key, "abc") for key in bodies)
    assert added == [homes[name] for name in "abc"]
    status = bucket_status(cluster.targets[2], views[0].name)
    assert (status["objects"], status["bytes"], status["shards"]) == (24, sum(map(len, bodies.values())), list("abc"))


def test_a_forwarded_request_keeps_its_signature_of_whatever_kind(cluster, views):
    bucket = views[0]
    key = next(cluster.keys_on("b", bucket.name))
    data = random_bytes(100_000)
    chunked = Request("PUT", f"/{bucket.name}/{key}", {"x-amz-decoded-content-length": len(data)}, SIGNED_CHUNKS)
    answer = exchange(cluster.targets[0], chunked.with_http_chunks(chunked.aws_chunked(data)))
    assert (answer.status, answer.headers["x-kantele-forwarded"], answer.headers["x-kantele-cluster"]) == (
        200,
        "true",
        "test",
    )

    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    for version in ("s3", "s3v4"):
        s3 = cluster.targets[0].s3(signature_version=version)
        assert opener.open(s3.generate_presigned_url("get_object", {"Bucket": bucket.name, "Key": key})).read() == data
    by_host = Request("GET", f"/{key}", {"host": f"{bucket.name}.localhost"})
    assert exchange(cluster.targets[0], by_host.with_body()).body == data
    assert (
        outcome(cluster.targets[0], "PUT", f"/{bucket.name}/{key}", body=b"x", payload="0" * 64)
        == "XAmzContentSHA256Mismatch"
    )
    assert (
        exchange(cluster.targets[0], Request("PUT", f"/{bucket.name}/{key}").head()).outcome == "MissingContentLength"
    )


def test_a_client_cannot_speak_as_a_target(cluster, views):
    forged = f"a 1 1 10.0.0.1 1 {'0' * 64}"
    assert outcome(cluster.targets[0], "GET", f"/{views[0].name}/key", {"x-kantele-stamp": forged}) == "AccessDenied"
    assert outcome(cluster.targets[0], "POST", "/.kantele/call", {"x-kantele-stamp": forged}, b"\0") == "AccessDenied"
    assert outcome(cluster.targets[0], "POST", "/.kantele/call", body=b"\0") == "MethodNotAllowed"


def test_listings_merge_into_the_pages_of_one_store(views):
    generator = random.Random(5)
    keys = sorted({"".join(generator.choices("ab/é", k=generator.randint(1, 5))) for _ in range(150)})
    for key in keys:
        views[0].put(key)
    for number, (prefix, delimiter, size) in enumerate([("", "", 7), ("", "/", 3), ("a", "/", 1), ("b", "é", 1000)]):
        rests = (key.removeprefix(prefix) for key in keys if key.startswith(prefix))
        expected = sorted({prefix + "".join(rest.partition(delimiter)[:2] if delimiter else rest) for rest in rests})
        for listing, entries in [
            ("list_objects", "Contents"),
            ("list_objects_v2", "Contents"),
            ("list_object_versions", "Versions"),
        ]:
            pages = []
            for page in views[number % 3].pages(listing, size, Prefix=prefix, Delimiter=delimiter):
                folders = [folder["Prefix"] for folder in page.get("CommonPrefixes", [])]
                pages.append(sorted([entry["Key"] for entry in page.get(entries, [])] + folders))
            assert pages == [expected[start : start + size] for start in range(0, len(expected), size)]

    answer = views[1].delete_objects(Delete={"Objects": [{"Key": key} for key in keys] + [{"Key": "k" * 1025}]})
    assert [entry["Key"] for entry in answer["Deleted"]] == keys
    assert [entry["Code"] for entry in answer["Errors"]] == ["KeyTooLongError"]
    assert views[2].stored_keys() == []


def test_a_multipart_upload_goes_through_any_targets_and_is_listed(views):
    uploads = [views[0].begin(key) for key in ["x", "x", "x", "y", "z1", "z2", "z3"]]
    listed = [entry for page in views[1].pages("list_multipart_uploads", 2) for entry in page["Uploads"]]
    assert [{name: entry[name] for name in ("Key", "UploadId")} for entry in listed] == [each.where for each in uploads]
    for number, view in enumerate(views, 1):
        uploads[0].bucket = view
        uploads[0].add(number, PART)
    uploads[0].complete()
    assert views[0].get("x") == PART * 3


def test_a_copy_between_shards_moves_the_bytes_and_a_rename_is_refused(cluster, views):
    bucket = views[2]
    on_a = cluster.keys_on("a", bucket.name)
    source, neighbour, far = next(on_a), next(on_a), next(cluster.keys_on("b", bucket.name))
    origin = f"{bucket.name}/{source}"
    etag = bucket.put(source, PART, Metadata={"a": "b"}, Tagging="c=d", ChecksumAlgorithm="SHA256")["ETag"]
    assert bucket.copy_object(Key=far, CopySource=origin)["CopyObjectResult"]["ETag"] == etag
    copy = bucket.get_object(Key=far, ChecksumMode="ENABLED")
    assert (copy["Body"].read(), copy["Metadata"], copy["TagCount"], "ChecksumSHA256" in copy) == (
        PART,
        {"a": "b"},
        1,
        True,
    )
    assert (
        error_code(bucket.copy_object, Key=far, CopySource=origin, CopySourceIfMatch='"other"') == "PreconditionFailed"
    )
    assert error_code(bucket.copy_object, Key=far, CopySource=f"{bucket.name}/{neighbour}") == "NoSuchKey"
    assert error_code(bucket.copy_object, Key=far, CopySource="no-such-bucket/key") == "NoSuchBucket"

    upload = bucket.begin(far)
    upload.note(
        1, upload.upload_part_copy(PartNumber=1, CopySource=origin, CopySourceRange="bytes=5-70004")["CopyPartResult"]
    )
    upload.complete()
    assert bucket.get(far) == PART[5:70_005]

    assert error_code(bucket.rename_object, Key=far, RenameSource=source) == "NotImplemented"
    bucket.rename_object(Key=neighbour, RenameSource=source)
    assert bucket.stored_keys() == sorted([neighbour, far])


def test_a_buckets_settings_and_its_deletion_hold_everywhere_at_once(cluster, views):
    first, second, third = views
    first.put_bucket_tagging(Tagging={"TagSet": [{"Key": "a", "Value": "b"}]})
    assert second.get_bucket_tagging()["TagSet"] == [{"Key": "a", "Value": "b"}]
    second.set_rules(rule(ID="old", Expiration={"Days": 1}))
    assert third.get_bucket_lifecycle_configuration()["Rules"][0]["ID"] == "old"
    keys = [next(cluster.keys_on(name, first.name)) for name in "abc"]
    assert all('rule-id="old"' in third.put(key)["Expiration"] for key in keys)

    for key in keys:
        assert error_code(first.delete_bucket) == "BucketNotEmpty"
        second.delete_object(Key=key)
    first.begin("unfinished")
    third.delete_bucket()
    assert [error_code(view.put, keys[0]) for view in views] == ["NoSuchBucket"] * 3
    second.create_bucket()
    assert "Expiration" not in first.put(keys[2])
    assert "Uploads" not in third.list_multipart_uploads()


def test_an_upload_that_races_with_its_buckets_deletion_is_kept_or_refused(cluster):
    def succeeds(request, *arguments):
        try:
            return bool(request(*arguments))
        except ClientError:
            return False

    def put_after_heads(bucket, key, count):
        for _ in range(count):
            succeeds(bucket.head_bucket)
        return succeeds(bucket.put, key, b"data")

    with ThreadPoolExecutor(2) as threads:
        for round_number in range(20):
            deleter = Bucket(cluster.clients[0])
            writer = Bucket(cluster.clients[1], deleter.name)
            deleted = threads.submit(succeeds, deleter.delete_bucket)
            stored = threads.submit(put_after_heads, writer, f"key-{round_number}", round_number % 5)
            assert not (deleted.result() and stored.result())
            if not deleted.result():
                assert writer.stored_keys() == [f"key-{round_number}"] * stored.result()
                for name in "abc":
                    writer.put(next(cluster.keys_on(name, writer.name)))


def test_users_keys_and_grants_hold_everywhere_at_once(cluster, views):
    first, second, third = cluster.targets
    name = views[0].name
    key = next(cluster.keys_on("a", name))
    views[0].put(key, b"data")
    for target in (first, second):
        target.rpc("s3_add_user", name="guest", access_key="guest", secret_key="secret")
    guest = Bucket(third.s3("guest", "secret"), name)
    own = Bucket(guest.s3)
    assert [error_code(guest.get, key), error_code(guest.stored_keys)] == ["AccessDenied"] * 2
    assert (
        error_code(own.copy_object, Key=next(cluster.keys_on("b", own.name)), CopySource=f"{name}/{key}")
        == "AccessDenied"
    )
    assert [each["Name"] for each in guest.s3.list_buckets()["Buckets"]] == [own.name]

    second.rpc("s3_add_grant", bucket=name, user="guest", access="read")
    assert (guest.get(key), guest.stored_keys()) == (b"data", [key])
    assert error_code(guest.delete_objects, Delete={"Objects": [{"Key": key}]}) == "AccessDenied"
    first.rpc("s3_remove_user", name="guest")
    assert error_code(guest.get, key) == "InvalidAccessKeyId"


def test_a_quota_is_the_whole_buckets_wherever_its_keys_fall(cluster, views):
    name = views[0].name
    cluster.targets[1].rpc("s3_set_bucket", bucket=name, quota_bytes=10 * MIB)
    on_a, on_b, on_c = (cluster.keys_on(shard, name) for shard in "abc")
    large = next(on_a)
    views[2].put(large, bytes(8 * MIB))
    views[0].put(next(on_b), bytes(MIB))
    assert error_code(views[0].put, next(on_c), bytes(2 * MIB)) == "QuotaExceeded"
    views[0].put(next(on_c), bytes(MIB))
    assert error_code(views[1].put, next(on_b), bytes(1000)) == "QuotaExceeded"
    views[1].put(large, bytes(8 * MIB))
    views[1].delete_object(Key=large)

    def try_put(number):
        with contextlib.suppress(ClientError):
            views[number % 3].put(f"racing-{number}", bytes(MIB // 4))

    with ThreadPoolExecutor(12) as threads:
        list(threads.map(try_put, range(60)))
    assert 9 * MIB <= bucket_status(cluster.targets[0], name)["bytes"] <= 10 * MIB


def test_a_cache_spreads_over_the_shards_and_keeps_within_its_quota(cluster):
    cluster.targets[0].rpc("s3_set_bucket", bucket="cache", owner="main", cache=True, quota_bytes=3 * MIB)
    cache = Bucket(cluster.clients[1], "cache")
    for number in range(90):
        cache.put(f"key-{number}", bytes(100_000))
    status = bucket_status(cluster.targets[2], "cache")
    assert (status["objects"], status["evictions"]) == (30, 60)
    assert [metric(target, 'bucket_objects{bucket="cache"}') for target in cluster.targets] == [10] * 3
    cache.delete_objects(Delete={"Objects": [{"Key": key} for key in cache.stored_keys()]})
    cache.delete_bucket()


def test_shared_memory_is_declined_for_another_targets_key(cluster, views, closing):
    name = views[0].name
    window = closing(SharedWindow(cluster.folder / "a.sock", MIB))
    replies = []
    for shard in "ab":
        path = f"/{name}/{next(cluster.keys_on(shard, name))}"
        answer = request(cluster.targets[0].address, "PUT", path, window.token())
        replies.append((answer.headers["x-amz-rdma-reply"], "etag" in answer.headers))
    assert replies == [("200", True), ("501", False)]


def test_our_client_goes_straight_to_each_owner(cluster, views):
    source = cluster.folder / "source"
    source.mkdir()
    files = {f"file-{number}": random_bytes(number * 50_000, number) for number in range(20)} | {"large": PART * 4}
    for name, data in files.items():
        (source / name).write_bytes(data)
    forwarded_before = [requests_of(target, "Forwarded") for target in cluster.targets]
    first = cluster.targets[0]
    first.client("cp", "-r", "--no-fallback", "source", f"s3://{views[0].name}/")
    first.client("cp", "-r", "--no-fallback", f"s3://{views[0].name}/", "copy")
    assert {path.name: path.read_bytes() for path in (cluster.folder / "copy").iterdir()} == files
    first.client("rm", "-r", f"s3://{views[0].name}/")
    assert views[0].stored_keys() == []
    assert [requests_of(target, "Forwarded") for target in cluster.targets] == forwarded_before


def test_operators_see_the_cluster(cluster):
    first = cluster.targets[0]
    status = first.rpc("s3_get_cluster")
    assert (status["has_lease"], status["targets"]) == (True, sorted(map(url_of, cluster.targets)))
    described = [(each["state"], each["owner"], each["fails_over"], each["is_open_here"]) for each in status["shards"]]
    assert described == [("serving", url_of(target), False, target is first) for target in cluster.targets]
    assert '"state": "serving"' in first.rpc_py("s3_get_shards").stdout

    names = ["cluster_targets", 'shard_up{shard="b"}', 'shard_owned{shard="a"}', 'shard_owned{shard="b"}']
    assert [metric(first, name) for name in names] == [3, 1, 1, 0]
    assert metric(first, 'store_capacity_bytes{shard="a"}') == first.rpc("s3_get_store", shard="a")["capacity_bytes"]
    assert fetch(first, "/health") == (200, "ok\n")
    screen = first.client("top", "--once", "-s", first.rpc_socket)
    assert "Cluster: test" in screen and f"serving    {url_of(cluster.targets[1])}" in screen

    first.rpc("s3_start_scrub", shard="a")
    wait_until(lambda: first.rpc("s3_get_scrub")["state"] == "finished", "the scrub's end")
