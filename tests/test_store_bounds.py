"""What one client's uploads can hold of a store's space."""

from harness import aio, random_bytes, s3_service, wait_until
from harness.raw_s3 import Request, connect, receive
from harness.s3 import free_bytes
from harness.store import fill, get
from harness.target import MIB

GIB = 1024 * MIB
CHUNK = 64 << 10


def announce(target, key, length):
    """Sends the head of a PUT, and returns its connection once the target has asked for the body."""
    connection = connect(target.address)
    connection.sendall(Request("PUT", f"/bucket/{key}", {"expect": "100-continue"}).head(length))
    expected = b"HTTP/1.1 100 Continue\r\n\r\n"
    assert connection.recv(len(expected)) == expected
    return connection


def test_slow_uploads_that_announce_the_whole_store_hold_only_what_they_have_sent(folder, launch, closing):
    target = launch(aio(folder, "disk", 16 << 10), *s3_service("disk"))
    s3 = target.s3()
    fill(s3, {})
    empty = free_bytes(target)

    slow = [closing(announce(target, f"slow{number}", 5 * GIB)) for number in range(4)]
    idle = [closing(announce(target, f"idle{number}", 5 * GIB)) for number in range(300)]
    for connection in idle:
        connection.sendall(b"x")
    assert free_bytes(target) == empty

    sent = len(slow) * 4 * CHUNK
    for connection in slow:
        connection.sendall(bytes(4 * CHUNK))
    wait_until(lambda: empty - free_bytes(target) >= sent, "the bytes to be written")
    assert empty - free_bytes(target) <= 2 * sent

    body = random_bytes(8 * MIB)
    s3.put_object(Bucket="bucket", Key="other", Body=body)
    assert get(s3, "other") == body
    s3.delete_object(Bucket="bucket", Key="other")
    for connection in slow + idle:
        connection.close()
    wait_until(lambda: free_bytes(target) == empty, "all space to be free again")


def test_an_upload_that_cannot_fit_is_refused_before_its_body(folder, launch, closing):
    target = launch(aio(folder, "disk", 32), *s3_service("disk"))
    fill(target.s3(), {})
    connection = closing(connect(target.address))
    connection.sendall(Request("PUT", "/bucket/key", {"expect": "100-continue"}).head(32 * MIB))
    response = receive(connection)
    assert (response.status, response.outcome) == (507, "StorageFull")


def test_an_upload_whose_room_another_has_taken_gets_507_and_gives_its_space_back(folder, launch, closing):
    target = launch(aio(folder, "disk", 32), *s3_service("disk"))
    s3 = target.s3()
    fill(s3, {"slow": b"the old version"})
    before = free_bytes(target)
    body = random_bytes(16 * MIB)

    slow = closing(announce(target, "slow", len(body)))
    slow.sendall(body[:CHUNK])
    wait_until(lambda: free_bytes(target) < before, "the first bytes to be written")
    s3.put_object(Bucket="bucket", Key="fast", Body=body)

    # These bytes go beyond what the upload holds. It fails without waiting for the rest, which could not fit.
    slow.sendall(body[CHUNK : 3 * CHUNK])
    response = receive(slow)
    assert (response.status, response.outcome) == (507, "StorageFull")
    assert get(s3, "slow") == b"the old version"
    assert get(s3, "fast") == body
    s3.delete_object(Bucket="bucket", Key="fast")
    wait_until(lambda: free_bytes(target) == before, "the failed upload's space to be free again")
