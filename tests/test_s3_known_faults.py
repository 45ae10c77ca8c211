"""Faults that other S3 servers have shipped. Those of checksums and signatures are with the other tests of these."""

import socket
import threading
from concurrent.futures import ThreadPoolExecutor

from harness import aio, malloc, random_bytes, s3_service, wait_until
from harness.raw_s3 import Request, connect, exchange, receive
from harness.s3 import PART, Bucket, error_code, fixtures, free_bytes
from harness.target import MIB

target, bucket = fixtures()


def start_put(target, bucket, key, length, sent, headers=None):
    """Returns once the target has begun to read the body."""
    connection = connect(target.address)
    head = Request("PUT", f"/{bucket.name}/{key}", {"expect": "100-continue"} | (headers or {})).head(length)
    connection.sendall(head)
    assert connection.recv(25, socket.MSG_WAITALL) == b"HTTP/1.1 100 Continue\r\n\r\n"
    connection.sendall(sent)
    return connection


def test_an_empty_put_gets_its_100_continue_and_the_connection_goes_on(target, bucket):
    with start_put(target, bucket, "empty", 0, b"") as connection:
        assert receive(connection).status == 200
        connection.sendall(Request("PUT", f"/{bucket.name}/next").with_body(b"data"))
        assert receive(connection).status == 200
    for body in [b"", b"data", b"", b""]:
        assert bucket.put("boto3", body)["ResponseMetadata"]["HTTPHeaders"]["etag"]
        assert bucket.get("boto3") == body


def test_a_body_that_ends_early_publishes_nothing_and_returns_its_space(target, bucket):
    bucket.put("key", b"old")
    before = free_bytes(target)
    for length, sent in [(65536, 0), (65536, 65535), (8 * MIB, 3 * MIB)]:
        with start_put(target, bucket, "key", length, bytes(sent)):
            # Space follows the bytes, which are written in whole chunks.
            free_max = before - sent // 65536 * 65536
            wait_until(lambda free_max=free_max: free_bytes(target) <= free_max, "the bytes to take their space")
        wait_until(lambda: free_bytes(target) == before, "the space")
        assert bucket.get("key") == b"old"


def test_the_error_of_a_full_store_is_read_even_by_a_client_that_sends_its_whole_part_first(launch):
    target = launch(malloc("Ram", 32), *s3_service("Ram"))
    upload = Bucket(target.s3()).begin("key")
    part = bytes(40 * MIB)
    uri = f"/{upload.bucket.name}/key?partNumber=1&uploadId={upload.where['UploadId']}"
    response = exchange(target, Request("PUT", uri).with_body(part))
    assert (response.status, response.outcome, response.headers["connection"]) == (507, "StorageFull", "close")
    assert error_code(upload.add, 1, part) == "StorageFull"
    upload.add(1, b"small")
    upload.complete()


def test_of_parallel_conditional_puts_one_wins_at_the_commit(target, bucket):
    for condition in [lambda: {"if-none-match": "*"}, lambda: {"if-match": bucket.head_object(Key="key")["ETag"]}]:
        headers = condition()
        mark = bytes([len(bucket.stored_keys())])
        connections = [start_put(target, bucket, "key", 2, mark, headers) for _ in range(16)]
        for index, connection in enumerate(connections):
            connection.sendall(bytes([index]))
        statuses = [receive(connection).status for connection in connections]
        assert sorted(statuses) == [200] + [412] * 15
        assert bucket.get("key") == mark + bytes([statuses.index(200)])


def test_a_slow_put_does_not_hold_up_readers_or_writers_of_its_key(target, bucket):
    bucket.put("key", b"old")
    with start_put(target, bucket, "key", MIB, PART[: MIB - 1]) as connection:
        assert bucket.get("key") == b"old"
        bucket.put("key", b"between")
        assert bucket.get("key") == b"between"
        connection.sendall(PART[MIB - 1 : MIB])
        assert receive(connection).status == 200
    assert bucket.get("key") == PART[:MIB]


def test_a_crash_inside_complete_leaves_the_object_or_the_upload_and_abort_harms_neither(folder, launch):
    target = launch(aio(folder, "Disk"), *s3_service("Disk"))
    name = Bucket(target.s3()).name
    published = []
    # The kill comes right behind the request, a few RPCs later, or after the answer.
    for delay in [0, 1, 2, 4, None]:
        upload = Bucket(target.s3(), name).begin(f"key-{delay}", PART, b"end")
        parts = (
            f"<Part><PartNumber>{n}</PartNumber><ETag>{part['ETag']}</ETag></Part>" for n, part in upload.parts.items()
        )
        request = Request("POST", f"/{name}/key-{delay}?uploadId={upload.where['UploadId']}")
        with connect(target.address) as connection:
            connection.sendall(
                request.with_body(f"<CompleteMultipartUpload>{''.join(parts)}</CompleteMultipartUpload>".encode())
            )
            for _ in range(delay or 0):
                free_bytes(target)
            assert delay is not None or receive(connection).status == 200
            target.kill()
        upload.bucket = bucket = Bucket(target.start().s3(), name)
        if f"key-{delay}" in bucket.stored_keys():
            assert error_code(upload.abort_multipart_upload) == "NoSuchUpload"
            published.append(f"key-{delay}")
        else:
            assert len(upload.list_parts()["Parts"]) == 2
            upload.abort_multipart_upload()
        # This would take the object's blocks, had the abort freed them.
        bucket.put("other", bytes(12 * MIB))
        assert all(bucket.get(key) == PART + b"end" for key in published)
    assert "key-None" in published


def test_a_put_that_was_answered_is_there_after_a_kill(folder, launch):
    """The store's simulator goes further, and also loses the writes that were not flushed."""
    target = launch(aio(folder, "Disk"), *s3_service("Disk"))
    bucket = Bucket(target.s3())
    bucket.put("key", PART, Metadata={"a": "b"})
    target.kill()
    response = Bucket(target.start().s3(), bucket.name).get_object(Key="key")
    assert (response["Metadata"], response["Body"].read()) == ({"a": "b"}, PART)


def test_replaced_and_unlisted_parts_return_their_space(target, bucket):
    before = free_bytes(target)
    upload = bucket.begin("key", bytes(6 * MIB), b"left out", b"end")
    upload.add(1, PART)
    upload.complete([1, 3])
    assert bucket.get("key") == PART + b"end"
    bucket.delete_object(Key="key")
    wait_until(lambda: free_bytes(target) == before, "the space")


def test_a_key_copied_onto_itself_keeps_its_data(bucket):
    bucket.put("single", PART, Metadata={"old": "1"})
    bucket.begin("parts", PART, b"", Metadata={"old": "1"}).complete()
    for key in ["single", "parts"]:
        etag = bucket.head_object(Key=key)["ETag"]
        copy = {"Key": key, "CopySource": f"{bucket.name}/{key}"}
        assert error_code(bucket.copy_object, **copy) == "InvalidRequest"
        bucket.copy_object(**copy, MetadataDirective="REPLACE", Metadata={"new": "2"})
        response = bucket.get_object(Key=key)
        assert (response["Metadata"], response["ETag"], response["Body"].read()) == ({"new": "2"}, etag, PART)


def test_a_get_sees_one_version_while_the_key_is_overwritten(bucket):
    bodies = {"small": random_bytes(1000, 1), "large": random_bytes(3 * MIB, 2)}
    stop = threading.Event()
    etags = {name: bucket.put("key", body, Metadata={"name": name})["ETag"] for name, body in bodies.items()}

    def overwrite():
        while not stop.is_set():
            for name, body in bodies.items():
                bucket.put("key", body, Metadata={"name": name})

    with ThreadPoolExecutor() as pool:
        writer = pool.submit(overwrite)
        seen = []
        try:
            while not writer.done() and (len(seen) < 60 or len(set(seen)) < 2):
                response = bucket.get_object(Key="key")
                seen.append(name := response["Metadata"]["name"])
                assert (response["ETag"], response["Body"].read()) == (etags[name], bodies[name])
        finally:
            stop.set()
        writer.result()


def test_a_download_outlives_the_deletion_of_its_object(target, bucket):
    bucket.put("key", PART * 6)
    body = bucket.get_object(Key="key")["Body"]
    bucket.delete_object(Key="key")
    bucket.put("other", bytes(40 * MIB))
    assert body.read() == PART * 6


def test_keys_are_listed_in_byte_order_and_encoded_on_request(target, bucket):
    keys = ["a b", "a+b", "o", "o+", "o/", "o/x", "o1", "é", "\uff5e", "\U0001f600"]
    for key in reversed(keys):
        bucket.put(key)
    assert bucket.stored_keys() == keys
    listing = exchange(target, Request("GET", f"/{bucket.name}/?encoding-type=url&list-type=2").head()).body
    assert b"<Key>a%20b</Key>" in listing
    assert b"<Key>a%2Bb</Key>" in listing


def test_a_range_of_an_empty_object_is_unsatisfiable(target, bucket):
    bucket.put("empty")
    for wanted in ["bytes=-5", "bytes=0-", "bytes=0-0"]:
        response = exchange(target, Request("GET", f"/{bucket.name}/empty", {"range": wanted}).head())
        assert (response.status, response.headers["content-range"]) == (416, "bytes */0")
        assert b"<ActualObjectSize>0</ActualObjectSize>" in response.body
