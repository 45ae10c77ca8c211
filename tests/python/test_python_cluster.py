"""The Python package in a cluster: batches are split by shard, and go straight to each owner."""

import pytest
from harness import call, random_bytes
from harness.cluster import temporary_cluster
from harness.monitoring import requests_of
from harness.python import client_of, moved_by
from harness.s3 import Bucket
from harness.target import MIB

KEYS = [f"key-{number}" for number in range(60)]
VALUES = [random_bytes(1000 + number * 500, number) for number in range(len(KEYS))]


@pytest.fixture(scope="module")
def cluster():
    def extras(name):
        # The client has no shared memory with the third target, as if that were another machine.
        return [call("s3_add_shm_listener", socket=f"{name}.sock")] * (name != "c")

    with temporary_cluster(extras=extras, lease_seconds=2) as running:
        yield running


def total(cluster, operation):
    return sum(requests_of(target, operation) for target in cluster.targets)


def read_all(client, bucket):
    """Each key's value, or None."""
    memory = memoryview(client.allocate(len(KEYS) * 65_536))
    rooms = [memory[number * 65_536 : (number + 1) * 65_536] for number in range(len(KEYS))]
    counts = client.get_many(bucket, KEYS, rooms)
    return [count and bytes(room[:count]) for room, count in zip(rooms, counts, strict=True)]


@pytest.mark.parametrize("transport", ["auto", "http"])
def test_a_batch_is_one_request_for_each_shard_and_none_is_forwarded(cluster, transport):
    bucket = Bucket(cluster.targets[0].s3())
    client = client_of(cluster.targets[0], transport=transport)
    forwarded, puts = total(cluster, "Forwarded"), total(cluster, "BatchPut")
    shared = [moved_by(target, "shm") for target in cluster.targets]

    client.put_many(bucket.name, KEYS, VALUES)
    assert client.exists_many(bucket.name, ["missing", *KEYS]) == [False] + [True] * len(KEYS)
    assert read_all(client, bucket.name) == VALUES
    large = random_bytes(20 * MIB)
    client.put(bucket.name, "large", large)
    assert client.get(bucket.name, "large") == large
    assert (total(cluster, "Forwarded"), total(cluster, "BatchPut")) == (forwarded, puts + 3)
    has_shared = [moved_by(target, "shm") > before for target, before in zip(cluster.targets, shared, strict=True)]
    assert has_shared == [transport == "auto", transport == "auto", False]
    assert [bucket.get(key) for key in KEYS] == VALUES


def test_a_client_finds_the_keys_of_a_bucket_that_has_been_made_again_with_other_shards(cluster):
    first, _, third = cluster.targets
    third.stop()
    bucket = Bucket(first.s3())
    client = client_of(first)
    assert client.exists_many(bucket.name, KEYS) == [False] * len(KEYS)
    third.start()
    bucket.delete_bucket()
    bucket.create_bucket()
    client.put_many(bucket.name, KEYS, VALUES)
    assert [bucket.get(key) for key in KEYS] == VALUES


def test_a_dead_target_costs_a_cache_only_its_own_keys_although_it_is_the_endpoint(cluster):
    first = cluster.targets[0]
    first.rpc("s3_set_bucket", bucket="cache", owner="main", cache=True)
    client = client_of(first)
    client.put_many("cache", KEYS, VALUES)
    first.kill()
    kept = [
        value if cluster.owner_of("cache", key) is not first else None for key, value in zip(KEYS, VALUES, strict=True)
    ]
    assert read_all(client, "cache") == kept
    client.put_many("cache", KEYS, VALUES)
    assert read_all(client, "cache") == VALUES

    # The client still goes by the two other shards.
    first.start()
    client.put_many("cache", KEYS, VALUES[::-1])
    assert [Bucket(first.s3(), "cache").get(key) for key in KEYS[::5]] == VALUES[::-1][::5]
