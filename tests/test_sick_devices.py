"""Bdevs that hang, fail or vanish, and come back."""

import errno
import os
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from harness import RpcError, aio, call, delayed, export, malloc, random_bytes, s3_service, wait_until
from harness.gusli import READ, WRITE, Client, config_line, counts
from harness.monitoring import METRICS, fetch, metric, wait_for_complaint, wait_for_health
from harness.shelves import Shelf
from harness.store import Load, contents, fill, get, put_when_possible, refused
from harness.target import MIB

SHORT_DEADLINE = ["--device-timeout", "2"]
OBJECTS = {"first": random_bytes(MIB)}


def test_a_frozen_shelf_gives_errors_and_the_store_resumes_by_itself(launch, folder, closing):
    shelf = Shelf(launch, folder)
    target = launch(shelf.attach, malloc("Ram"), export("Ram"), *s3_service("Shelfn1"), METRICS, flags=SHORT_DEADLINE)
    s3 = target.s3()
    fill(s3, OBJECTS)
    load = closing(Load(s3, "key"))
    load.wait_for_more()
    with shelf.target.frozen():
        status, _, message = refused(s3.get_object, Bucket="bucket", Key="first")
        assert status in (500, 503) and 'bdev "Shelfn1": the device does not answer' in message
        assert refused(s3.put_object, Bucket="bucket", Key="new", Body=b"data")[0] in (500, 503)
        wait_for_complaint(target, 'bdev "Shelfn1" does not answer within 2s')
        assert 'bdev "Shelfn1" does not answer' in target.log
        store = target.rpc("s3_get_store")
        assert not store["writable"] and 'bdev "Shelfn1" does not answer' in store["warnings"]
        # By now the lease has run out as well.
        time.sleep(2)
        assert 'bdev "Shelfn1"' in refused(s3.get_object, Bucket="bucket", Key="first")[2]
        assert len(target.rpc("bdev_get_bdevs")) == 2
        with Client(config_line(target.gusli_socket)) as client:
            client.round_trip()
    load.wait_for_more()
    wait_for_health(target)
    load.check(s3)


def test_a_store_on_a_frozen_shelf_can_be_closed_and_is_not_opened_under_its_late_writes(launch, folder, closing):
    shelf = Shelf(launch, folder)
    target = launch(shelf.attach, *s3_service("Shelfn1"), flags=SHORT_DEADLINE)
    fill(target.s3(), OBJECTS)
    target.rpc("bdev_object_create", name="Object", bucket="bucket", key="first")
    load = closing(Load(target.s3(), "key"))
    load.wait_for_more()

    def reopen():
        try:
            return target.rpc("s3_open_store", bdev_names=["Shelfn1"])
        except RpcError as refusal:
            assert "does not answer" in str(refusal) or "is in use" in str(refusal)

    with shelf.target.frozen():
        target.rpc("s3_close_store")
        with pytest.raises(RpcError, match='bdev "Shelfn1" does not answer'):
            target.rpc("s3_open_store", bdev_names=["Shelfn1"])
    wait_until(reopen, "the store")
    load.check(target.s3())


def test_a_failed_gusli_request_never_touches_the_clients_memory_later(launch, folder):
    shelf = Shelf(launch, folder)
    target = launch(shelf.attach, export("Shelfn1"), flags=SHORT_DEADLINE)
    stored, written, reused = (random_bytes(MIB, seed) for seed in range(3))
    with Client(config_line(target.gusli_socket)) as client:
        client.round_trip()
        assert counts(target)["bounced_bytes"] == 0
        client.bytes[:MIB] = written
        with shelf.target.frozen():
            client.submit(WRITE, (0, MIB, 8 * MIB))
            client.submit(READ, (MIB, MIB, 0))
            assert client.statuses() == [-errno.EIO] * 2
            client.bytes[:] = reused * 2
            with Client(config_line(target.gusli_socket)) as newcomer:
                assert newcomer.run(READ, (0, 4096, 0)) == -errno.EIO
        wait_until(lambda: "answers again" in target.log, "the shelf")
        assert client.bytes.tobytes() == reused * 2
        assert client.run(READ, (0, MIB, 0), (MIB, MIB, 8 * MIB)) == 0
        assert client.bytes.tobytes() == stored + written


def test_a_slow_bdev_fails_bounced_requests_and_its_export_can_be_deleted(launch):
    target = launch(*delayed("Slow", 0), export("Slow"), export("Slow", id="12"), METRICS, flags=SHORT_DEADLINE)
    with Client(config_line(target.gusli_socket)) as client, ThreadPoolExecutor() as pool:
        client.round_trip()
        target.delay_reads("Slow", 6_000_000)
        assert client.run(READ, (0, 2 * MIB, 0)) == -errno.EIO
        assert fetch(target, "/health") == (503, 'bdev "Slow" does not answer within 2s\n')
        assert pool.submit(target.rpc, "gusli_delete_export", id="12").result()
        target.delay_reads("Slow", 0)
        wait_for_health(target)
        client.round_trip(seed=1)


def test_a_pause_of_the_target_is_not_held_against_its_bdev(launch):
    target = launch(*delayed("Slow", 0), export("Slow"), flags=["--device-timeout", "1"])
    with Client(config_line(target.gusli_socket)) as client:
        client.round_trip()
        before = counts(target)["bounced_bytes"]
        target.delay_reads("Slow", 300_000)
        client.submit(READ, (0, 4096, 0))
        client.poll(0)
        wait_until(lambda: counts(target)["bounced_bytes"] > before, "the read's start")
        with target.frozen():
            time.sleep(2)
        assert client.statuses() == [0]


def test_an_error_in_data_alone_shows_in_health_and_passes(launch):
    target = launch(malloc("Ram"), call("bdev_error_create", base_name="Ram"), *s3_service("EE_Ram"), METRICS)
    s3 = target.s3()
    fill(s3, OBJECTS)
    target.rpc("bdev_error_inject_error", name="EE_Ram", io_type="read", error_type="failure", num=1)
    assert refused(s3.get_object, Bucket="bucket", Key="first")[0] == 500
    complaint = 'could not read from bdev "EE_Ram": the device reported an error'
    assert fetch(target, "/health") == (503, complaint + "\n") and complaint in target.log
    assert metric(target, 'bdev_errors_total{bdev="EE_Ram"}') == 1
    assert target.rpc("s3_get_store")["writable"] and contents(s3) == OBJECTS
    wait_for_health(target)


def test_an_object_bdev_outlasts_a_new_mount_unless_its_object_is_gone(launch, folder):
    target = launch(aio(folder, "disk", 32), call("bdev_error_create", base_name="disk"), *s3_service("EE_disk"))
    s3 = target.s3()
    fill(s3, OBJECTS | {"gone": b"data"})
    for key in ("first", "gone"):
        target.rpc("bdev_object_create", name=key, bucket="bucket", key=key)
    s3.delete_object(Bucket="bucket", Key="gone")
    target.rpc("gusli_create_export", **export("first")["params"])
    with Client(config_line(target.gusli_socket)) as client:
        target.rpc("bdev_error_inject_error", name="EE_disk", io_type="flush", error_type="failure", num=1)
        put_when_possible(s3, "first", b"another version")
        assert 'deleting bdev "gone"' in target.log
        fill(s3, {str(index): bytes(MIB) for index in range(8)})
        assert client.run(READ, (0, MIB, 0)) == 0
        assert client.bytes[:MIB].tobytes() == OBJECTS["first"]


@pytest.mark.parametrize("mishap", [os.unlink, lambda path: os.truncate(path, 20 * MIB)], ids=["removed", "truncated"])
def test_a_file_that_is_lost_under_its_store_is_noticed(launch, folder, mishap):
    target = launch(aio(folder, "disk", 64), *s3_service("disk"), METRICS)
    s3 = target.s3()
    fill(s3, OBJECTS)
    mishap(folder / "disk.img")
    complaint = 'bdev "disk": its file has been removed or cut short'
    wait_for_complaint(target, complaint)
    status, _, message = refused(s3.put_object, Bucket="bucket", Key="new", Body=b"data")
    assert status == 503 and complaint in message
    # What is left can be copied out.
    assert get(s3, "first") == OBJECTS["first"]
