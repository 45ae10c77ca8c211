"""No S3 client can take the memory or the I/O buffers that the others need."""

import http.client
import resource
import select
import socket
from concurrent.futures import ThreadPoolExecutor

import pytest
from harness import call, delayed, malloc, needs, random_bytes, s3_service, wait_until
from harness.raw_s3 import NARROW, Request, connect, crowd, exchange, outcome, receive
from harness.s3 import PART, Bucket, free_bytes, peak_mib
from harness.target import MIB, SECRET

LONG_KEYS = [f"{number:04}".ljust(1023, "k") + "/" for number in range(1000)]
HOUR_SECONDS = 3600
LAST_CHUNK = b"0\r\n\r\n"


@pytest.fixture
def start(launch):
    _, files_max = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (files_max, files_max))

    def start(budget_mib):
        # The idle time-out frees nothing while a test runs.
        options = call("s3_set_options", connection_memory_mib=budget_mib, idle_timeout_seconds=HOUR_SECONDS)
        target = launch(malloc("Ram"), options, *s3_service("Ram"))
        return target, Bucket(target.s3())

    return start


def send_all(target, method, uris):
    """Sends requests without a body over a few connections. Each must succeed."""

    def send(uris):
        with connect(target.address) as connection:
            for uri in uris:
                connection.sendall(Request(method, uri).with_body())
                assert receive(connection).status == 200

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(send, [uris[first::8] for first in range(8)]))


def status_without_reading(connection):
    return int(connection.recv(12, socket.MSG_PEEK | socket.MSG_WAITALL)[-3:])


def check_unread_listings(target, uri, readers, budget_mib):
    """Many clients ask for a long listing and do not read it. Returns the listing."""
    request = Request("GET", uri).head()
    listing = exchange(target, request).body
    before = peak_mib(target)

    connections = crowd(target.address, readers, request)
    statuses = {status_without_reading(connection) for connection in connections}
    taken = peak_mib(target) - before
    print(f"{readers} listings of {len(listing)} bytes took {taken:.0f} MiB")
    assert taken < budget_mib
    assert statuses == {200}

    assert exchange(target, request).body == listing, "a client that reads is served meanwhile"
    for connection in connections[:: readers // 4]:
        assert receive(connection).body == listing
    for connection in connections:
        connection.close()
    return listing


@needs.plain_build
def test_900_listings_of_long_keys_stay_within_the_budget(start):
    target, bucket = start(256)
    send_all(target, "PUT", [f"/{bucket.name}/{key}" for key in LONG_KEYS])
    listing = check_unread_listings(target, f"/{bucket.name}?list-type=2", 900, 256)
    assert listing.count(b"<Contents>") == 1000
    assert bucket.stored_keys() == LONG_KEYS


@needs.plain_build
def test_listings_of_long_prefixes_stay_within_the_budget(start):
    target, bucket = start(32)
    send_all(target, "PUT", [f"/{bucket.name}/{key}" for key in LONG_KEYS])
    check_unread_listings(target, f"/{bucket.name}?delimiter=%2F", 100, 32)
    assert [entry["Prefix"] for entry in bucket.list_objects(Delimiter="/")["CommonPrefixes"]] == LONG_KEYS


@needs.plain_build
def test_listings_of_uploads_stay_within_the_budget(start):
    target, bucket = start(32)
    send_all(target, "POST", [f"/{bucket.name}/{key}?uploads" for key in LONG_KEYS])
    check_unread_listings(target, f"/{bucket.name}?uploads", 100, 32)
    assert [entry["Key"] for entry in bucket.list_multipart_uploads()["Uploads"]] == LONG_KEYS


@needs.plain_build
def test_listings_of_parts_stay_within_the_budget(start):
    target, bucket = start(32)
    upload = bucket.begin("key")
    uri = f"/{bucket.name}/key?uploadId={upload.where['UploadId']}"
    numbers = list(range(1, 1001))
    send_all(target, "PUT", [f"{uri}&partNumber={number}" for number in numbers])
    check_unread_listings(target, uri, 100, 32)
    assert [entry["PartNumber"] for entry in upload.list_parts()["Parts"]] == numbers


@needs.plain_build
def test_listings_of_buckets_stay_within_the_budget(start):
    target, bucket = start(32)
    names = [f"many-{number:04}".ljust(63, "b") for number in range(1200)]
    send_all(target, "PUT", [f"/{name}" for name in names])
    check_unread_listings(target, "/?max-buckets=1200&prefix=many", 100, 32)
    assert [entry["Name"] for entry in bucket.s3.list_buckets()["Buckets"]] == [bucket.name, *names]


def delete_document(padding=0):
    entries = "".join(f"<Object><Key>{key}</Key></Object>" for key in LONG_KEYS)
    return f"<Delete>{entries}{' ' * padding}</Delete>".encode()


def complete_document():
    parts = "".join(f"<Part><PartNumber>{n}</PartNumber><ETag>{n:032}</ETag></Part>" for n in range(1, 10_001))
    return f"<CompleteMultipartUpload>{parts}</CompleteMultipartUpload>".encode()


@needs.plain_build
def test_large_documents_wait_their_turn_within_the_budget(start):
    # A smaller budget would be lost in the free pages that the allocator keeps for a second.
    target, bucket = start(64)
    upload = bucket.begin("key", b"part")
    complete = Request("POST", f"/{bucket.name}/key?uploadId={upload.where['UploadId']}")
    delete = Request("POST", f"/{bucket.name}?delete")
    requests = [complete.with_body(complete_document()), delete.with_body(delete_document())] * 40
    before = peak_mib(target)
    with ThreadPoolExecutor(len(requests)) as pool:
        responses = list(pool.map(lambda request: exchange(target, request), requests))
    assert [response.outcome for response in responses] == ["InvalidPart", 200] * 40
    assert {response.body.count(b"<Deleted>") for response in responses[1::2]} == {1000}
    taken = peak_mib(target) - before
    print(f"{len(requests)} documents took {taken:.0f} MiB")
    assert taken < 64


@needs.plain_build
def test_a_list_far_beyond_its_limit_stays_within_the_budget(start):
    target, bucket = start(16)
    document = b"<Delete>" + b"<Object><Key/></Object>" * 180_000 + b"</Delete>"
    before = peak_mib(target)
    assert outcome(target, "POST", f"/{bucket.name}?delete", body=document) == "MalformedXML"
    assert peak_mib(target) - before < 16


def stall_in_document(target, uri, document):
    """Returns a connection that has been given the memory for its document, and has sent all but the last byte."""
    connection = connect(target.address)
    connection.sendall(Request("POST", uri, {"expect": "100-continue"}).head(len(document)))
    assert connection.recv(100) == b"HTTP/1.1 100 Continue\r\n\r\n"
    connection.sendall(document[:-1])
    return connection


def test_a_client_that_stalls_in_its_document_makes_way_for_one_that_waits(start):
    target, bucket = start(16)
    uri = f"/{bucket.name}?delete"
    document = delete_document(padding=2 * MIB)
    with stall_in_document(target, uri, document) as stalled:
        assert outcome(target, "POST", uri, body=document) == 200
        assert receive(stalled).outcome == "RequestTimeout"


def test_a_client_that_does_not_read_its_answer_makes_way_for_one_that_waits(start):
    target, bucket = start(16)
    request = Request("POST", f"/{bucket.name}?delete").with_body(delete_document())
    with connect(target.address, NARROW) as stalled:
        stalled.sendall(request)
        assert status_without_reading(stalled) == 200
        assert exchange(target, request).body.count(b"<Deleted>") == 1000
        with pytest.raises((http.client.IncompleteRead, ConnectionResetError)):
            receive(stalled)


def test_a_client_that_has_used_its_share_holds_up_no_other(start):
    target, bucket = start(64)
    target.rpc("s3_add_user", name="other", access_key="other", secret_key=SECRET)
    target.rpc("s3_add_grant", bucket=bucket.name, user="other", access="write")
    uri = f"/{bucket.name}?delete"
    document = delete_document()
    with stall_in_document(target, uri, document) as stalled:
        # Served in turn with these, the other user's request would wait for longer than any request may.
        queued = crowd(target.address, 100, Request("POST", uri).head(len(document)))
        assert outcome(target, "POST", uri, body=document, user="other") == 200
        for connection in [stalled, *queued]:
            connection.close()


def begin_stream(target, uri, data):
    """Returns a connection that has sent a body of unknown length, all but its end."""
    connection = connect(target.address)
    connection.sendall(Request("PUT", uri).with_http_chunks(data).removesuffix(LAST_CHUNK))
    return connection


def end_stream(connection):
    with connection:
        connection.sendall(LAST_CHUNK)
        return receive(connection).outcome


def test_streams_borrow_beyond_their_share_and_leave_room_for_another_client(start):
    target, bucket = start(32)
    target.rpc("s3_add_user", name="other", access_key="other", secret_key=SECRET)
    target.rpc("s3_add_grant", bucket=bucket.name, user="other", access="write")
    uri = f"/{bucket.name}/key"
    # Five of these fit in what one client may borrow.
    streams = [begin_stream(target, uri, PART) for _ in range(6)]
    refused, _, _ = select.select(streams, [], [], 120)
    refusal = receive(refused[0])
    assert refusal.outcome == "SlowDown"
    assert b"connection_memory_mib" in refusal.body

    modest = Request("PUT", uri, user="other").with_http_chunks(PART[:MIB])
    assert exchange(target, modest).outcome == 200
    outcomes = [end_stream(stream) for stream in streams if stream is not refused[0]]
    assert outcomes.count(200) >= 4
    assert bucket.get("key") == PART
    refused[0].close()


def test_connections_that_sign_nothing_make_way_when_the_budget_is_full(start):
    target, bucket = start(16)
    with connect(target.address) as signed:
        request = Request("GET", f"/{bucket.name}").head()
        signed.sendall(request)
        assert receive(signed).status == 200
        strangers = crowd(target.address, 100, b"")
        wait_until(lambda: outcome(target, "GET", "/") == 200, "a stranger to make way")
        assert strangers[0].recv(1) == b""
        signed.sendall(request)
        assert receive(signed).status == 200
    for stranger in strangers:
        stranger.close()


def test_objects_that_an_unread_listing_holds_are_freed_when_it_ends(start):
    target, bucket = start(16)
    send_all(target, "PUT", [f"/{bucket.name}/{key}" for key in LONG_KEYS])
    bucket.put(LONG_KEYS[-1], PART)
    before = free_bytes(target)
    with connect(target.address, NARROW) as reader:
        reader.sendall(Request("GET", f"/{bucket.name}?list-type=2").head())
        assert status_without_reading(reader) == 200
        bucket.delete_object(Key=LONG_KEYS[-1])
        assert receive(reader).body.count(b"<Contents>") == 1000
        wait_until(lambda: free_bytes(target) >= before + len(PART), "the object's space to be free")


def test_an_overlong_etag_in_a_batch_delete_matches_nothing(start):
    _, bucket = start(16)
    etags = {key: bucket.put(key)["ETag"] for key in ("longest", "overlong")}
    entries = [
        {"Key": "longest", "ETag": etags["longest"].rjust(1024, ",")},
        {"Key": "overlong", "ETag": etags["overlong"].rjust(1025, ",")},
        {"Key": "absent", "ETag": "x" * 1025},
    ]
    errors = bucket.delete_objects(Delete={"Objects": entries})["Errors"]
    assert [(error["Key"], error["Code"]) for error in errors] == [("overlong", "PreconditionFailed")]
    assert bucket.stored_keys() == ["overlong"]


def test_an_upload_that_the_index_has_no_room_for_is_refused_before_its_payload(start):
    target, bucket = start(16)
    bucket.put("source", PART)
    upload = bucket.begin("key")
    send_all(target, "PUT", [f"/{bucket.name}/{key}" for key in LONG_KEYS])
    target.rpc("s3_close_store")
    target.rpc("s3_open_store", bdev_names=["Ram"], index_memory_mib=1)

    def bytes_written():
        return target.iostat("Ram")["bytes_written"]

    before = bytes_written()
    uri = f"/{bucket.name}/key"
    for new in (uri, f"{uri}?partNumber=1&uploadId={upload.where['UploadId']}"):
        assert exchange(target, Request("PUT", new).head(len(PART))).outcome == "StorageFull"
        assert outcome(target, "PUT", new, {"x-amz-copy-source": f"{bucket.name}/source"}) == "StorageFull"
    assert bytes_written() - before < len(PART)


def writes_begun(target):
    """The delay bdev passes a write on at once, and holds its completion back."""
    return target.iostat("SlowBase")["num_write_ops"]


@pytest.mark.parametrize("kind", ["put", "copy"])
def test_reads_go_on_while_more_writes_hang_than_there_are_io_buffers(launch, kind):
    target = launch(*delayed("Slow", 0, mib=512), *s3_service("Slow"), flags=["--device-timeout", str(HOUR_SECONDS)])
    bucket = Bucket(target.s3(read_timeout=120))
    data = random_bytes(MIB)
    bucket.put("stored", data)
    upload = bucket.begin("hung")
    for latency in ("p99_write", "avg_write"):
        target.rpc("bdev_delay_update_latency", delay_bdev_name="Slow", latency_type=latency, latency_us=10**9)

    uri = f"/{bucket.name}/hung"
    # Only a copy into a part writes data.
    part_uri = f"{uri}?partNumber=1&uploadId={upload.where['UploadId']}"
    requests = {
        "put": Request("PUT", uri).with_body(b"small"),
        "copy": Request("PUT", part_uri, {"x-amz-copy-source": f"{bucket.name}/stored"}).with_body(),
    }
    before = writes_begun(target)
    writers = crowd(target.address, 260, requests[kind])
    try:
        wait_until(lambda: writes_begun(target) - before >= 32, "the writes to hang")
        for _ in range(10):
            assert bucket.get("stored") == data
        assert bucket.stored_keys() == ["stored"]
    finally:
        # A clean stop would wait for the writes.
        target.kill()
        for writer in writers:
            writer.close()
