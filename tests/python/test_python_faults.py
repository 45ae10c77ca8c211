"""The package when the target restarts, a pool shrinks, or the store is damaged or full."""

import contextlib
import logging

import kantele
import pytest
from harness import aio, malloc, random_bytes
from harness.batch_cases import cut
from harness.python import BUCKET, FilePool, client_of, moved_by, service
from harness.store import flip
from harness.target import MIB

VALUE = random_bytes(MIB)


@pytest.fixture
def target(launch, folder):
    return launch(aio(folder, "Disk", 64), *service("Disk"))


def test_after_a_restart_the_pools_are_registered_again(target, closing):
    client = client_of(target, allow_fallback=False)
    late = client_of(target)
    pool = closing(FilePool(MIB)).view
    client.register(pool)
    memories = [pool, client.allocate(MIB), bytearray(MIB)]
    pool[:] = VALUE
    client.put_many(BUCKET, ["value"], [pool])
    client.get_many(BUCKET, ["value"] * 3, memories)

    target.kill()
    for each in (client, late):
        with pytest.raises(ConnectionError, match=r"bucket 'bucket': no answer from http://127\.0\.0\.1"):
            each.exists_many(BUCKET, ["value"])
    with pytest.raises(kantele.Error, match="refused"):
        client.get_many(BUCKET, ["value"], [pool])
    target.start()
    for memory in memories:
        memory[:] = bytes(MIB)
    assert client.get_many(BUCKET, ["value"] * 3, memories) == [MIB] * 3
    assert [bytes(memory) for memory in memories] == [VALUE] * 3
    assert moved_by(target, "shm") == 3 * MIB
    assert late.transport == "shm"


def test_without_the_socket_payloads_go_by_http_and_the_log_says_why(target, caplog):
    client = client_of(target)
    buffer = client.allocate(MIB)
    client.put_many(BUCKET, ["value"], [VALUE])
    target.rpc("s3_remove_shm_listener", socket="s3.sock")
    with caplog.at_level(logging.WARNING, "kantele"):
        assert client.get_many(BUCKET, ["value"], [buffer]) == [MIB]
    assert buffer == VALUE
    assert "payloads went by HTTP" in caplog.text
    assert "cannot share memory with the server" in caplog.text


def test_a_pool_that_has_shrunk_fails_its_calls_and_no_others(target, closing):
    client = client_of(target)
    pool = closing(FilePool(MIB))
    client.register(pool.view)
    client.put(BUCKET, "value", VALUE)
    client.get_into(BUCKET, "value", pool.view)
    pool.file.truncate(4096)
    for call in (client.put, client.get_into):
        with pytest.raises(kantele.Error, match="the pool's file has shrunk"):
            call(BUCKET, "value", pool.view)
    for call in (client.put_many, client.get_many):
        with pytest.raises(kantele.Error, match="the pool's file has shrunk"):
            call(BUCKET, ["value"], [pool.view])
    assert client.get(BUCKET, "value") == VALUE


@pytest.mark.parametrize("way", ["direct", "staged", "http"])
def test_a_pool_that_shrinks_under_a_call_fails_it(target, closing, way):
    client = client_of(target, transport="http" if way == "http" else "shm")
    pool = closing(FilePool(MIB))
    client.register(pool.view)
    client.put(BUCKET, "value", VALUE)
    memory = [pool.view[:9999], bytearray(1)] if way == "staged" else pool.view
    client.get_many(BUCKET, ["value"], [memory])
    with target.frozen():
        call = client.submit_get_many(BUCKET, ["value"], [memory])
        assert not call.wait(0.1)
        pool.file.truncate(0)
    with pytest.raises(kantele.Error, match="the pool's file has shrunk"):
        call.result()


@pytest.mark.parametrize("is_cache", [False, True])
def test_a_batch_takes_no_more_room_than_its_quota(launch, is_cache):
    target = launch(malloc("Ram", 32), *service("Ram"))
    target.rpc("s3_set_bucket", bucket="other", owner="main", cache=True)
    target.rpc("s3_set_bucket", bucket=BUCKET, quota_bytes=2 * MIB, cache=is_cache)
    client = client_of(target)
    buffer = client.allocate(MIB)
    keys = [str(number) for number in range(50)]
    client.put_many("other", keys[:12], [buffer] * 12)
    with contextlib.nullcontext() if is_cache else pytest.raises(kantele.BatchError, match=r"QuotaExceeded.*48 of 50"):
        client.put_many(BUCKET, keys, [buffer] * 50)
    assert client.exists_many(BUCKET, keys) == [True] * 2 + [False] * 48
    assert all(client.exists_many("other", keys[:12]))


@pytest.mark.parametrize("transport", ["shm", "http"])
@pytest.mark.parametrize("is_cache", [False, True])
def test_a_damaged_value_fails_alone_and_leaves_none_of_its_bad_bytes(target, folder, transport, is_cache):
    target.rpc("s3_set_bucket", bucket=BUCKET, cache=is_cache)
    client = client_of(target, transport=transport)
    values = [random_bytes(MIB, seed) for seed in (1, 2, 3)]
    client.put_many(BUCKET, ["a", "b", "c"], values)
    spot = values[1][600_000:600_100]
    flip(folder / "Disk.img", (folder / "Disk.img").read_bytes().index(spot))

    pool = memoryview(client.allocate(3 * MIB))
    if is_cache:
        assert client.get_many(BUCKET, ["a", "b", "c"], cut(pool, [MIB] * 3)) == [MIB, None, MIB]
    else:
        with pytest.raises(kantele.BatchError, match=r"key 'b': .*checksum") as caught:
            client.get_many(BUCKET, ["a", "b", "c"], cut(pool, [MIB] * 3))
        assert caught.value.results[::2] == [MIB, MIB]
    assert (pool[:MIB], pool[2 * MIB :]) == (values[0], values[2])
    assert spot[1:] not in bytes(pool)


@pytest.mark.parametrize("transport", ["shm", "http"])
def test_a_full_bucket_refuses_the_keys_that_do_not_fit_and_a_cache_none(launch, transport):
    target = launch(malloc("Ram", 32), *service("Ram"))
    client = client_of(target, transport=transport)
    buffer = client.allocate(MIB)
    keys = [f"{number:02}" for number in range(48)]
    target.rpc("s3_set_bucket", bucket=BUCKET, quota_bytes=3 * MIB)
    with pytest.raises(kantele.BatchError, match=r"QuotaExceeded.*2 of 5 keys") as caught:
        client.put_many(BUCKET, keys[:5], [buffer] * 5)
    assert client.exists_many(BUCKET, keys[:5]) == [result is None for result in caught.value.results]

    target.rpc("s3_set_bucket", bucket=BUCKET, quota_bytes=0, cache=True)
    client.put_many(BUCKET, keys, [buffer] * len(keys))
    assert 8 < sum(client.exists_many(BUCKET, keys)) < 32
