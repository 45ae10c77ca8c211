"""No S3 client can take the memory or the I/O buffers that the others need."""

import http.client
import resource
import socket
from concurrent.futures import ThreadPoolExecutor

import pytest
from harness import call, delayed, malloc, random_bytes, s3_service, wait_until
from harness.raw_s3 import NARROW, Request, connect, crowd, exchange, outcome, receive
from harness.s3 import Bucket, peak_mib
from harness.target import MIB, SECRET

LONG_KEYS = [f"{number:04}".ljust(1023, "k") + "/" for number in range(1000)]
HOUR_SECONDS = 3600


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


def test_900_listings_of_long_keys_stay_within_the_budget(start):
    target, bucket = start(256)
    send_all(target, "PUT", [f"/{bucket.name}/{key}" for key in LONG_KEYS])
    listing = check_unread_listings(target, f"/{bucket.name}?list-type=2", 900, 256)
    assert listing.count(b"<Contents>") == 1000
    assert bucket.stored_keys() == LONG_KEYS


def test_listings_of_long_prefixes_stay_within_the_budget(start):
    target, bucket = start(32)
    send_all(target, "PUT", [f"/{bucket.name}/{key}" for key in LONG_KEYS])
    check_unread_listings(target, f"/{bucket.name}?delimiter=%2F", 100, 32)
    assert [entry["Prefix"] for entry in bucket.list_objects(Delimiter="/")["CommonPrefixes"]] == LONG_KEYS


def test_listings_of_uploads_stay_within_the_budget(start):
    target, bucket = start(32)
    send_all(target, "POST", [f"/{bucket.name}/{key}?uploads" for key in LONG_KEYS])
    check_unread_listings(target, f"/{bucket.name}?uploads", 100, 32)
    assert [entry["Key"] for entry in bucket.list_multipart_uploads()["Uploads"]] == LONG_KEYS


def test_listings_of_parts_stay_within_the_budget(start):
    target, bucket = start(32)
    upload = bucket.begin("key")
    uri = f"/{bucket.name}/key?uploadId={upload.where['UploadId']}"
    numbers = list(range(1, 1001))
    send_all(target, "PUT", [f"{uri}&partNumber={number}" for number in numbers])
    check_unread_listings(target, uri, 100, 32)
    assert [entry["PartNumber"] for entry in upload.list_parts()["Parts"]] == numbers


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


def test_large_documents_wait_their_turn_within_the_budget(start):
    target, bucket = start(32)
    upload = bucket.begin("key", b"part")
    complete = Request("POST", f"/{bucket.name}/key?uploadId={upload.where['UploadId']}")
    delete = Request("POST", f"/{bucket.name}?delete")
    requests = [complete.with_body(complete_document()), delete.with_body(delete_document())] * 20
    before = peak_mib(target)
    with ThreadPoolExecutor(len(requests)) as pool:
        responses = list(pool.map(lambda request: exchange(target, request), requests))
    assert [response.outcome for response in responses] == ["InvalidPart", 200] * 20
    assert {response.body.count(b"<Deleted>") for response in responses[1::2]} == {1000}
    assert peak_mib(target) - before < 32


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
        stalled.settimeout(10)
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


def writes_begun(target):
    """The delay bdev passes a write on at once, and holds its completion back."""
    return target.rpc("bdev_get_iostat", name="SlowBase")["bdevs"][0]["num_write_ops"]


@pytest.mark.parametrize("kind", ["put", "copy"])
def test_reads_go_on_while_more_writes_hang_than_there_are_io_buffers(launch, kind):
    target = launch(*delayed("Slow", 0, mib=512), *s3_service("Slow"), flags=["--device-timeout", str(HOUR_SECONDS)])
    bucket = Bucket(target.s3(read_timeout=30))
    data = random_bytes(MIB)
    bucket.put("stored", data)
    for latency in ("p99_write", "avg_write"):
        target.rpc("bdev_delay_update_latency", delay_bdev_name="Slow", latency_type=latency, latency_us=10**9)

    uri = f"/{bucket.name}/hung"
    requests = {
        "put": Request("PUT", uri).with_body(b"small"),
        "copy": Request("PUT", uri, {"x-amz-copy-source": f"{bucket.name}/stored"}).with_body(),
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
