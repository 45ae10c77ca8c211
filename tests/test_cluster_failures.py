"""Each row of the table of failures in docs/cluster.md, and handing a shard over."""

import http.client
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest
from botocore.exceptions import ClientError
from harness import PROGRAMS, RpcError, aio, call, needs, random_bytes, wait_until
from harness.cluster import Cluster, keys_on, shards_of, url_of, wait_for_shard
from harness.monitoring import METRICS, fetch, wait_for_complaint, wait_for_health
from harness.raw_s3 import Request, connect, receive
from harness.s3 import Bucket, bucket_status, error_code
from harness.site import Site
from harness.store import Load, contents, fill, put_when_possible, refused, scrub
from harness.tokens import HEADER, send


def new_cache(target):
    target.rpc("s3_set_bucket", bucket="cache", owner="main", cache=True)
    return Bucket(target.s3(), "cache")


def is_found(bucket, key):
    try:
        return bool(bucket.head_object(Key=key))
    except ClientError as refusal:
        assert refusal.response["Error"]["Code"] == "404"
        return False


def test_without_etcds_quorum_owners_stop_and_resume_by_themselves_and_caches_go_on(folder, closing):
    cluster = closing(Cluster(folder, "ab", members=3, extras=lambda _: [METRICS], lease_seconds=4))
    first = cluster.targets[0]
    bucket = Bucket(first.s3())
    cache = new_cache(first)
    keys = [next(cluster.keys_on(name, bucket.name)) for name in "ab"]
    for key in keys:
        bucket.put(key, b"data")

    with cluster.etcd.frozen(0, 1):
        for target in cluster.targets:
            wait_for_complaint(target, "no lease from etcd")
        requests = [
            bucket.stored_keys,
            bucket.create_bucket,
            bucket.s3.list_buckets,
            Bucket(bucket.s3, "new").stored_keys,
        ]
        assert {error_code(request) for request in requests} == {"ServiceUnavailable"}
        assert {error_code(request, key) for key in keys for request in (bucket.get, bucket.put)} == {
            "ServiceUnavailable"
        }
        for key in (next(cluster.keys_on(name, "cache")) for name in "ab"):
            cache.put(key, b"cached")
            assert cache.get(key) == b"cached"
        assert len(cache.stored_keys()) == 2
        # The grants may be out of date.
        assert error_code(cache.copy_object, Key=key, CopySource=f"{bucket.name}/{keys[0]}") == "ServiceUnavailable"

    for target in cluster.targets:
        wait_for_health(target)
    assert [bucket.get(key) for key in keys] == [b"data"] * 2
    assert [target.log.count(" is open: ") for target in cluster.targets] == [1, 1]

    # One member is no quorum.
    cluster.etcd.processes[2].kill()
    put_when_possible(first.s3(), "key", b"data", bucket.name)
    Bucket(first.s3()).put("key")


def test_a_shard_that_is_down_gives_503_and_costs_a_cache_only_its_own_keys(folder, closing):
    cluster = closing(Cluster(folder, extras=lambda _: [METRICS], lease_seconds=3))
    first, _, third = cluster.targets
    bucket = Bucket(first.s3())
    cache = new_cache(first)
    keys = [f"key-{number}" for number in range(30)]
    for key in keys:
        bucket.put(key, b"data")
        cache.put(key, b"data")
    lost, never_stored = next(cluster.keys_on("c", bucket.name)), next(keys_on("c", bucket.name, "abc", "absent"))
    third.kill()

    for moment in ("before its lease has ended", "afterwards"):
        for request in (bucket.stored_keys, bucket.list_multipart_uploads, bucket.delete_bucket):
            assert error_code(request) == "ServiceUnavailable", moment
        assert [error_code(bucket.get, key) for key in (lost, never_stored)] == ["ServiceUnavailable"] * 2
        assert error_code(bucket.delete_objects, Delete={"Objects": [{"Key": lost}]}) == "ServiceUnavailable"
        near = next(cluster.keys_on("a", bucket.name))
        assert error_code(bucket.copy_object, Key=near, CopySource=f"{bucket.name}/{lost}") == "ServiceUnavailable"
        assert bucket.get(near) == b"data"
        assert [is_found(cache, key) for key in keys] == [cluster.owner_of("cache", key) is not third for key in keys]
        wait_for_shard(first, "c", "down")
    assert bucket_status(first, bucket.name)["uncounted_shards"] == ["c"]
    counted = sum(cluster.owner_of(bucket.name, key) is not third for key in keys)
    assert f" {counted}+ " in first.client("top", "--once", "-s", first.rpc_socket)
    assert fetch(first, "/health") == (200, 'ok\nwarning: shard "c" is down\n')
    moved = next(keys_on("c", "cache", "abc", "moved"))
    cache.put(moved, b"elsewhere")
    assert cache.get(moved) == b"elsewhere"

    third.start()
    assert bucket.stored_keys() == cache.stored_keys() == sorted(keys)


def test_a_shard_that_is_removed_while_etcd_is_away_is_let_go_when_etcd_is_back(folder, closing):
    cluster = closing(Cluster(folder, "a", lease_seconds=2))
    (target,) = cluster.targets
    cluster.etcd.close()
    target.rpc("s3_remove_shard", name="a")
    cluster.etcd.start()
    wait_until(lambda: target.rpc("s3_get_cluster")["has_lease"], "the lease")
    wait_for_shard(target, "a", "down")


def test_a_target_that_cannot_follow_etcd_stops_serving(folder, closing):
    cluster = closing(Cluster(folder, "a", extras=lambda _: [METRICS], lease_seconds=2))
    (target,) = cluster.targets
    fill(target.s3(), {})
    cluster.etcd.etcdctl("put", "/kantele/test/buckets/edited", "by hand")
    wait_for_complaint(target, 'record "buckets/edited" in etcd cannot be used')
    assert refused(target.s3().head_object, Bucket="bucket", Key="key")[0] == 503
    cluster.etcd.etcdctl("del", "/kantele/test/buckets/edited")
    put_when_possible(target.s3(), "key", b"data")


def test_a_front_that_gives_up_on_a_token_drops_the_connection_and_never_answers(folder, closing):
    cluster = closing(Cluster(folder, "ab", lease_seconds=2))
    front, owner = cluster.targets
    bucket = Bucket(front.s3())
    path = f"/{bucket.name}/{next(cluster.keys_on('b', bucket.name))}"
    with owner.frozen():
        with_token = send(front.address, "GET", path, {HEADER: "any"})
        without = send(front.address, "GET", path)
        with pytest.raises(http.client.RemoteDisconnected):
            with_token.getresponse()
        assert without.getresponse().status == 503


@needs.root
def test_a_shard_fails_over_only_if_every_bdev_shuts_its_owner_out_for_good(folder, closing):
    # Under another bdev a file is not locked, so it is like a disk that two machines see, and that has no reservations.
    disk = [aio(folder, "disk", 64), call("bdev_error_create", base_name="disk")]
    layout = {"fenced": ["Shelfn1"], "forgetful": ["Shelfn2"], "partly": ["Shelfn3", "EE_disk"]}
    site = closing(Site(folder, layout, [True, False, True], machine_count=2, bdevs=disk, mib=64))
    first, second = site.targets
    second.rpc("s3_hand_over_shard", name="forgetful")
    assert [each["fails_over"] for each in shards_of(second).values()] == [True, False, False]
    objects = {f"key-{number}": b"data" for number in range(12)}
    fill(first.s3(), objects)

    first.kill()
    wait_for_shard(second, "fenced", owner=second)
    for name, bdev in [("forgetful", "Shelfn2"), ("partly", "EE_disk")]:
        words = f'bdev "{bdev}" has no reservation that lasts'
        wait_until(lambda: any(words in text for text in shards_of(second)[name]["warnings"]), "a refusal")  # noqa: B023
        assert not shards_of(second)[name]["is_open_here"]
        assert refused(second.s3().get_object, Bucket="bucket", Key=next(keys_on(name, "bucket", layout)))[0] == 503

    second.rpc("s3_remove_shard", name="partly")
    second.rpc("s3_add_shard", name="partly", bdev_names=layout["partly"], takeover=True)
    second.rpc("s3_remove_shard", name="forgetful")
    first.start()
    assert contents(second.s3()) == objects


@needs.root
def test_writes_that_a_former_owner_has_in_flight_are_shut_out(folder, closing):
    site = closing(Site(folder, {"a": ["Shelfn1"]}, [True], machine_count=2))
    first, second = site.targets
    fill(first.s3(), {})
    old_load = closing(Load(first.s3(read_timeout=1), "old", pause=0))
    old_load.wait_for_more()
    # Its last writes wait in its socket, and arrive when the network is back.
    with site.machine_of(first).cut_off(site.shelf.port, *site.etcd.ports):
        wait_for_shard(second, "a", owner=second)
        old_load.close()
        new_load = closing(Load(second.s3(), "new", pause=0))
        new_load.wait_for_more()
        assert refused(first.s3().head_object, Bucket="bucket", Key=next(iter(old_load.sizes)))[0] == 503
        new_load.close()
    wait_until(lambda: "another host has reserved it" in first.log, "the shelf to refuse the late writes")

    site.wait_until_whole()
    second.rpc("s3_hand_over_shard", name="a")
    assert scrub(first)["objects_damaged"] == 0
    for load in (old_load, new_load):
        load.check(first.s3())


@needs.root
def test_a_handover_and_a_stop_lose_no_request_and_our_client_follows_a_failover(folder, closing):
    site = closing(Site(folder, {"a": ["Shelfn1"]}, [True]))
    first, second, front = site.targets
    large = random_bytes(20 << 20)
    fill(front.s3(), {"large": large})
    with pytest.raises(RpcError, match="is not served by this target"):
        second.rpc("s3_hand_over_shard", name="a")
    loads = [closing(Load(target.s3(), name, pause=0.005)) for target, name in [(front, "front"), (first, "owner")]]

    # A download that its client has not read yet, and an upload that is half sent.
    download, upload = connect(first.address), connect(front.address)
    download.sendall(Request("GET", "/bucket/large").head())
    upload.sendall(Request("PUT", "/bucket/slow").head(2) + b"1")
    loads[0].wait_for_more()
    with ThreadPoolExecutor() as threads:
        moving = threads.submit(first.rpc, "s3_hand_over_shard", name="a", to=url_of(second))
        wait_for_shard(front, "a", "moving")
        upload.sendall(b"2")
        assert (receive(upload).status, receive(download).body) == (200, large)
        moving.result()
    loads[0].wait_for_more()
    second.stop()
    for load in loads:
        load.wait_for_more()
        load.check(front.s3())
    assert [load.failures for load in loads] == [0, 0]

    # The client's endpoint is the very target that then stops answering.
    owner = site.owner_of("a")
    command = [PROGRAMS / "kantele-client", "cp", "-", "s3://bucket/streamed", "--block", "5m"]
    with subprocess.Popen(command, env=owner.environment(), stdin=subprocess.PIPE) as client:
        client.stdin.write(large)
        client.stdin.flush()
        with owner.frozen():
            client.communicate(large)
    assert client.returncode == 0
    survivor = first if owner is front else front
    assert Bucket(survivor.s3(), "bucket").get("streamed") == large * 2
