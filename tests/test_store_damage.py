"""Bytes that change on the medium, a flush that fails, and a store that fills up."""

import re
from functools import partial

import pytest
from botocore.exceptions import BotoCoreError, ClientError
from harness import RpcError, aio, call, random_bytes, s3_service, wait_until
from harness.monitoring import METRICS, metric
from harness.store import (
    BLOCK,
    LOG_START,
    SUPERBLOCK_COPIES,
    contents,
    digest,
    fill,
    flip,
    get,
    put_when_possible,
    read_at,
    refused,
    refused_open,
    scrub,
    write_at,
)
from harness.target import MIB

CHUNK = 64 << 10
OBJECTS = {
    key: random_bytes(size, seed=size)
    for key, size in {"first": 5000, "middle": 300_000, "large": 3 * MIB, "last": 100}.items()
}


@pytest.fixture
def image(folder):
    return folder / "disk.img"


@pytest.fixture
def target(folder, launch):
    target = launch(aio(folder, "disk", 32), *s3_service("disk"))
    fill(target.s3(), OBJECTS)
    return target


def bytes_before_failure(s3, key, **params):
    """Once the head of a response has gone, the only way to fail is to cut it short."""
    received = b""
    with pytest.raises((ClientError, BotoCoreError)):
        for piece in s3.get_object(Bucket="bucket", Key=key, **params)["Body"].iter_chunks(4096):
            received += piece
    return received


def test_damaged_data_is_never_served_and_a_scrub_names_it(target, image):
    s3 = target.s3()
    size = sum(map(len, OBJECTS.values()))
    assert target.rpc("s3_get_scrub")["state"] == "idle"
    counts = {"state": "finished", "objects_total": 4, "objects_checked": 4}
    assert scrub(target) == counts | {"bytes_checked": size, "objects_damaged": 0, "damaged": []}

    places = {}
    for key, chunk in {"middle": 2 * CHUNK, "large": 40 * CHUNK}.items():
        body = OBJECTS[key]
        places[key] = image.read_bytes().index(body[chunk : chunk + 32])
        flip(image, places[key] + 5000)
        assert body[:chunk].startswith(bytes_before_failure(s3, key))
        assert body[chunk - 10 : chunk].startswith(bytes_before_failure(s3, key, Range=f"bytes={chunk - 10}-{chunk}"))
        for byte in (chunk, chunk + 5000, chunk + CHUNK - 1):
            status, _, message = refused(s3.get_object, Bucket="bucket", Key=key, Range=f"bytes={byte}-{byte}")
            assert status == 500 and f'byte {places[key]} of bdev "disk"' in message
        assert get(s3, key, Range=f"bytes=0-{chunk - 1}") == body[:chunk]
        assert get(s3, key, Range=f"bytes={chunk + CHUNK}-") == body[chunk + CHUNK :]
        # A copy shares the damage and its checksum, so it cannot make the wrong bytes look right.
        s3.copy_object(Bucket="bucket", Key="copy", CopySource=f"bucket/{key}")
        assert body[:chunk].startswith(bytes_before_failure(s3, "copy"))
        s3.delete_object(Bucket="bucket", Key="copy")
        rehashed = {"Bucket": "bucket", "Key": "copy", "CopySource": f"bucket/{key}", "ChecksumAlgorithm": "SHA256"}
        assert refused(s3.copy_object, **rehashed)[1] == "InternalError"

    report = scrub(target)
    assert report.items() >= (counts | {"objects_damaged": 2}).items()
    target.rpc(METRICS["method"], **METRICS["params"])
    assert metric(target, "store_damaged_objects") == 2
    assert report["damaged"] == [
        {"bucket": "bucket", "key": key, "cause": f'the data at byte {place} of bdev "disk" fails its checksum'}
        for key, place in sorted(places.items())
    ]
    for key in places:
        s3.put_object(Bucket="bucket", Key=key, Body=OBJECTS[key])
    assert scrub(target)["damaged"] == []
    assert contents(s3) == OBJECTS


def test_a_scrub_shows_progress_and_can_be_stopped(folder, launch):
    latencies = {f"{kind}_{action}_latency": 0 for kind in ("avg", "p99") for action in ("read", "write")}
    slow = call("bdev_delay_create", base_bdev_name="disk", name="slow", **latencies)
    target = launch(aio(folder, "disk", 32), slow, *s3_service("slow"))
    s3 = target.s3()
    fill(s3, {str(number): b"value" for number in range(200)})
    for kind in ("p99_read", "avg_read"):
        target.rpc("bdev_delay_update_latency", delay_bdev_name="slow", latency_type=kind, latency_us=300_000)

    target.rpc("s3_start_scrub")
    with pytest.raises(RpcError, match="scrub is"):
        target.rpc("s3_start_scrub")
    wait_until(lambda: target.rpc("s3_get_scrub")["objects_checked"] > 0, "progress")
    s3.put_object(Bucket="bucket", Key="meanwhile", Body=b"value")
    assert target.rpc("s3_get_scrub")["state"] == "running"
    target.rpc("s3_stop_scrub")
    report = target.rpc("s3_get_scrub")
    assert report["state"] == "stopped" and 0 < report["objects_checked"] < report["objects_total"] == 200

    target.rpc("s3_start_scrub")
    target.rpc("s3_close_store")
    with pytest.raises(RpcError, match="no store"):
        target.rpc("s3_get_scrub")


def test_a_damaged_superblock_copy_is_repaired_from_the_other(target, image):
    for copy in SUPERBLOCK_COPIES:
        target.rpc("s3_close_store")
        write_at(image, copy, random_bytes(BLOCK))
        target.rpc("s3_open_store", bdev_names=["disk"])
        assert len({read_at(image, offset, BLOCK) for offset in SUPERBLOCK_COPIES}) == 1
        assert contents(target.s3()) == OBJECTS
    assert target.log.count('damaged superblock copy on bdev "disk"') == 2

    target.rpc("s3_close_store")
    for copy in SUPERBLOCK_COPIES:
        flip(image, copy + 40)
    assert 'superblock of bdev "disk" are damaged' in refused_open(target, "disk", create_if_blank=True)
    for copy in SUPERBLOCK_COPIES:
        write_at(image, copy, bytes(BLOCK))
    assert "holds something other" in refused_open(target, "disk", create_if_blank=True)


@pytest.mark.parametrize(
    ("damage", "lost"), [(b"\xff" * 64, {"middle"}), (bytes(MIB), {"middle", "large", "last"})], ids=["batch", "to_end"]
)
def test_damage_in_the_log_refuses_to_open_and_can_be_salvaged(target, image, damage, lost):
    target.stop()
    batch = image.read_bytes().index(b"middle", LOG_START) // BLOCK * BLOCK
    write_at(image, batch, damage)
    before = digest(image)
    place = f'byte {batch} of bdev "disk"'
    message = target.refusal()
    assert f"the log is damaged at {place}" in message and "salvage" in message

    target.entries[1] = call("s3_open_store", bdev_names=["disk"], salvage=True)
    s3 = target.start().s3()
    status = target.rpc("s3_get_store")
    assert not status["writable"] and any(place in warning for warning in status["warnings"])
    assert contents(s3) == {key: body for key, body in OBJECTS.items() if key not in lost}
    assert scrub(target)["damaged"] == []
    for request in (s3.put_object, s3.delete_object):
        assert refused(request, Bucket="bucket", Key="first") == (403, "AccessDenied", "the store is open read-only")
    target.stop()
    assert digest(image) == before


def test_the_objects_of_a_bucket_whose_entry_is_lost_can_be_copied_out(target, image):
    target.rpc("s3_close_store")
    flip(image, image.read_bytes().index(b"bbucket", LOG_START))
    target.rpc("s3_open_store", bdev_names=["disk"], salvage=True)
    (name,) = re.findall("lost-[0-9a-f]+", str(target.rpc("s3_get_store")["warnings"]))
    target.rpc("s3_add_grant", bucket=name, user="main", access="read")
    s3 = target.s3()
    keys = [entry["Key"] for entry in s3.list_objects_v2(Bucket=name)["Contents"]]
    assert {key: s3.get_object(Bucket=name, Key=key)["Body"].read() for key in keys} == OBJECTS


def test_a_scrub_replaces_damaged_metadata_before_a_restart_needs_it(target, image):
    flip(image, image.read_bytes().index(b"middle", LOG_START))
    assert scrub(target)["state"] == "finished"
    target.kill()
    assert contents(target.start().s3()) == OBJECTS


def test_a_failed_flush_stops_writes_until_the_device_works_again(folder, launch):
    target = launch(aio(folder, "disk", 32), call("bdev_error_create", base_name="disk"), *s3_service("EE_disk"))
    s3 = target.s3()
    fill(s3, OBJECTS)
    target.rpc("bdev_error_inject_error", name="EE_disk", io_type="flush", error_type="failure", num=1_000_000)

    put = partial(s3.put_object, Body=b"x")
    for request in (put, put, s3.delete_object):
        status, _, message = refused(request, Bucket="bucket", Key="first")
        assert status == 503 and 'could not flush bdev "EE_disk"' in message
    status = target.rpc("s3_get_store")
    assert not status["writable"] and "until its bdevs work again" in status["warnings"][0]
    assert contents(s3) == OBJECTS

    target.rpc("bdev_error_inject_error", name="EE_disk", io_type="clear", error_type="failure")
    put_when_possible(s3, "new", b"value")
    assert contents(s3) == OBJECTS | {"new": b"value"}


def test_a_full_store_refuses_writes_can_delete_and_gets_all_its_space_back(folder, launch):
    target = launch(aio(folder, "disk", 16), *s3_service("disk"))
    s3 = target.s3()
    objects = {}
    fill(s3, {})

    def free_bytes():
        return target.rpc("s3_get_store")["free_bytes"]

    empty = free_bytes()
    for size in (MIB, CHUNK, BLOCK):
        while free_bytes() >= size:
            key = str(len(objects))
            objects[key] = random_bytes(size, seed=key)
            s3.put_object(Bucket="bucket", Key=key, Body=objects[key])
        refusal = refused(s3.put_object, Bucket="bucket", Key="0", Body=bytes(size))
        assert refusal == (507, "StorageFull", "the store is full")
    assert sum(map(len, objects.values())) > 0.99 * empty

    s3 = target.restart().s3()
    assert contents(s3) == objects
    for key in objects:
        s3.delete_object(Bucket="bucket", Key=key)
    wait_until(lambda: free_bytes() == empty, "all space to be free again")
    s3.put_object(Bucket="bucket", Key="all", Body=bytes(empty - BLOCK))


def test_the_limit_on_entries_is_named(target):
    s3 = target.s3()
    target.rpc("s3_close_store")
    target.rpc("s3_open_store", bdev_names=["disk"], max_objects=5)
    status, _, message = refused(s3.put_object, Bucket="bucket", Key="new")
    assert status == 507 and "limit of 5 objects" in message
    s3.put_object(Bucket="bucket", Key="first")
    s3.delete_object(Bucket="bucket", Key="last")
    s3.put_object(Bucket="bucket", Key="new")
