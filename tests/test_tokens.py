"""Tokens on a machine without RDMA: those of shared memory are served, and the others declined."""

import base64
import hashlib
import os
import socket
import threading
from pathlib import Path

import pytest
from harness import SECRET, RpcError, Target, call, malloc, s3_service, wait_until
from harness.raw_s3 import UNSIGNED_TRAILER, Request, exchange
from harness.target import MIB
from harness.tokens import DIAL_HEADER, HEADER, NIXL_HEADER, SharedWindow, confirmed, element, receive, request, send
from harness.window_cases import DATA, Service, WindowCases, crc32

CU_OBJECT = "00007f3a40000000:00000004:0001b2c3:0000:00011a:1:00000000000000000000ffff7f000001"
DIAL = "00000000000000000000ffff7f000001:4705:0001b2c3:00007f3a40000000:0000000000000004"
HIP_OBJECT_V1 = "011a01000000000000000000000000ffffc000020ac3b20100000000403a7f00000000800000000000010000"


@pytest.fixture(scope="module")
def service(tmp_path_factory):
    other = call("s3_add_user", name="other", access_key="other", secret_key=SECRET)
    entries = [malloc("Ram0", 512), *s3_service("Ram0"), other, call("s3_add_shm_listener", socket="s3.sock")]
    target = Target(tmp_path_factory.mktemp("shm"), entries, ["-m", "0x3", "-s", "1536"])
    yield Service(target.start())
    target.stop()


@pytest.fixture
def window(service):
    window = SharedWindow(service.target.folder / "s3.sock", 2 * MIB)
    yield window
    window.close()


class TestWindows(WindowCases):
    pass


@pytest.mark.parametrize(
    "token",
    [
        CU_OBJECT,
        f"{CU_OBJECT}:{1:016x}:{4:016x}",
        base64.b64encode(CU_OBJECT.encode()).decode(),
        "1:4:ofi1:verbs:a:b",
        "new",
    ],
)
def test_a_token_that_cannot_be_served_is_declined_and_stores_nothing(service, token):
    key = service.stored(b"data")
    put, get = (service(method, key, {HEADER: token}) for method in ("PUT", "GET"))
    assert (put.status, put.headers["x-amz-rdma-reply"], put.headers["etag"]) == (200, "501", None)
    assert (get.status, get.headers["x-amz-rdma-reply"], get.body) == (200, "501", b"data")


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({DIAL_HEADER: DIAL}, 501),
        ({HEADER: HIP_OBJECT_V1}, 501),
        ({"x-rdma-info": CU_OBJECT}, 501),
        ({"x-scal-rdma": CU_OBJECT}, 501),
        ({HEADER: CU_OBJECT.replace(":1:", ":x:")}, 400),
        ({DIAL_HEADER: DIAL[1:]}, 400),
        ({HEADER: CU_OBJECT, DIAL_HEADER: DIAL}, 400),
    ],
)
def test_dialects_that_read_only_the_status_get_an_error(service, headers, status):
    key = service.stored(b"data")
    assert service("PUT", key, headers).status == status
    assert service("GET", key).body == b"data"


@pytest.mark.parametrize("name", [HEADER, DIAL_HEADER, NIXL_HEADER])
@pytest.mark.parametrize("token", ["", "new", CU_OBJECT])
def test_an_upload_with_a_body_and_any_token_is_an_error(service, name, token):
    key = service.stored(b"old")
    upload = element(service("POST", f"{key}?uploads").body, "UploadId")
    for target in (key, f"{key}?partNumber=1&uploadId={upload}"):
        response = service("PUT", target, {name: token}, b"new")
        assert response.code == "InvalidRequest"
        assert b"RDMA token" in response.body
    chunked = Request("PUT", f"/bucket/{key}", {name: token}).with_http_chunks(b"new")
    assert exchange(service.target, chunked).outcome == "InvalidRequest"
    assert service("GET", key).body == b"old"


def test_an_empty_token_fails_an_upload_and_not_a_download(service):
    key = service.stored(b"old")
    assert service("PUT", key, {HEADER: ""}).code == "InvalidRDMAToken"
    assert service("GET", key, {HEADER: ""}).body == b"old"


@pytest.mark.parametrize(
    "headers",
    [
        {"x-cuobj-rdma-descr": CU_OBJECT, "x-cuobj-content-length": "4"},
        {"x-cuobj-rdma-descr": "another form"},
        {"x-scal-rdma": "another form"},
        {"x-amz-meta-rdma-token": CU_OBJECT},
        {"x-tomorrow-rdma": CU_OBJECT},
        {"x-tomorrow-rdma": DIAL},
    ],
)
def test_a_token_in_another_vendors_header_is_an_error(service, headers):
    key = service.stored(b"old")
    upload = element(service("POST", f"{key}?uploads").body, "UploadId")
    for method, target in [("PUT", key), ("PUT", f"{key}?partNumber=1&uploadId={upload}"), ("GET", key)]:
        response = service(method, target, headers)
        assert response.status == 501
        assert b"is not supported" in response.body
        chunked = Request(method, f"/bucket/{target}", headers).with_http_chunks(b"")
        assert exchange(service.target, chunked).status == 501
    assert service("GET", key).body == b"old"


@pytest.mark.parametrize(("value", "body"), [(CU_OBJECT, b"data"), ("my own text", b"")])
def test_metadata_that_only_resembles_a_token_is_stored(service, value, body):
    assert service("PUT", "resembles", {"x-amz-meta-rdma-token": value}, body).status == 200
    response = service("GET", "resembles")
    assert (response.headers["x-amz-meta-rdma-token"], response.body) == (value, body)


def test_metadata_that_resembles_a_token_is_stored_beside_a_body_of_unannounced_length(service):
    chunked = Request("PUT", "/bucket/chunked", {"x-amz-meta-rdma-token": CU_OBJECT}).with_http_chunks(b"data")
    assert exchange(service.target, chunked).status == 200
    response = service("GET", "chunked")
    assert (response.headers["x-amz-meta-rdma-token"], response.body) == (CU_OBJECT, b"data")


def as_nixl(token):
    return {NIXL_HEADER: token[HEADER]}


@pytest.mark.parametrize(
    "of_empty_body",
    [
        {},
        {"x-amz-checksum-crc64nvme": "AAAAAAAAAAA=", "x-amz-sdk-checksum-algorithm": "CRC64NVME"},
        {"content-md5": base64.b64encode(hashlib.md5().digest()).decode()},
    ],
)
def test_nixls_header_is_served_whatever_its_sdk_says_of_the_empty_body(service, window, of_empty_body):
    window.memory[: len(DATA)] = DATA
    assert service("PUT", "nixl", as_nixl(window.token(0, len(DATA))) | of_empty_body).status == 200
    assert service("GET", "nixl").body == DATA
    assert service("GET", "nixl", as_nixl(window.token(1, 500)) | {"range": "bytes=700-1199"}).status == 206
    assert window.memory[1:501] == DATA[700:1200]


def test_nixls_header_is_served_with_a_trailer_behind_the_empty_body(service, window):
    window.memory[:4] = b"data"
    framing = {"x-amz-trailer": "x-amz-checksum-crc64nvme", "x-amz-decoded-content-length": "0"}
    put = Request("PUT", "/bucket/trailer", as_nixl(window.token(0, 4)) | framing, UNSIGNED_TRAILER)
    body = put.aws_chunked(b"", "x-amz-checksum-crc64nvme:AAAAAAAAAAA=")
    assert exchange(service.target, put.with_http_chunks(body)).status == 200
    assert service("GET", "trailer").body == b"data"


def test_a_checksum_of_the_window_counts_with_nixls_header_too(service, window):
    window.memory[:4] = b"data"
    assert service("PUT", "summed", as_nixl(window.token(0, 4)) | crc32(b"else")).code == "BadDigest"
    assert service("PUT", "summed", as_nixl(window.token(0, 4)) | crc32(b"data")).status == 200


def test_every_decline_of_nixls_header_is_an_http_error(service, window):
    key = service.stored(b"data")
    small = as_nixl(window.token(0, 2))
    for method, headers, reason in [
        ("GET", small, "small_window"),
        ("GET", small | {"range": "bytes=0-2"}, "small_window"),
        *((method, {NIXL_HEADER: CU_OBJECT}, "no_device") for method in ("GET", "PUT")),
        *((method, {NIXL_HEADER: "new"}, "unknown_scheme") for method in ("GET", "PUT")),
        *((method, {NIXL_HEADER: f"shm:{0:032x}:{0:016x}:{8:016x}"}, "no_session") for method in ("GET", "PUT")),
    ]:
        response = service(method, key, headers)
        assert response.status == 501
        assert response.headers["x-kantele-rdma-declined"].startswith(reason)
    assert service("GET", key).body == b"data"
    assert window.memory[:4] == bytes(4)


@pytest.mark.parametrize("method", ["GET", "PUT"])
def test_nixls_header_counts_only_when_signed(service, window, method):
    key = service.stored(b"old")
    response = service(method, key, unsigned=as_nixl(window.token(0, 3)))
    assert response.status == 403
    assert NIXL_HEADER.encode() in response.body
    assert service("GET", key).body == b"old"
    assert window.memory[:3] == bytes(3)


def test_pairing_calls_are_refused_as_their_clients_expect(service):
    for path in ("/.hipobj-rc/prepare", "/.s3rdma-rc/connect"):
        response = request(service.address, "POST", path, {HEADER: HIP_OBJECT_V1, "x-amz-rdma-psn": "000001"})
        assert (response.status, response.headers["x-amz-rdma-protocol-status"]) == (501, "unsupported")


def test_only_its_owner_can_name_a_window(service, window):
    assert request(service.address, "PUT", "/others", user="other").status == 200
    response = request(service.address, "PUT", "/others/stolen", window.token(), user="other")
    assert not confirmed(response)
    assert not response.headers["etag"]
    assert window.answer not in service.target.log


def test_memory_that_could_shrink_and_bad_greetings_are_refused(service):
    path = service.target.folder / "s3.sock"
    assert "F_SEAL_SHRINK" in SharedWindow(path, 4096, seals=0).answer
    for files in ([], [os.open(__file__, os.O_RDONLY)], os.pipe()):
        with socket.socket(socket.AF_UNIX) as connection:
            connection.connect(str(path))
            socket.send_fds(connection, [b"KANTSHM1".ljust(136, b"\0")], files)
            assert connection.recv(256).startswith(b"!")


def test_a_put_stores_what_was_checksummed_while_the_client_changes_it(service, window):
    versions = [letter * window.size for letter in (b"a", b"b")]
    done = threading.Event()
    window.memory[:] = versions[0]

    def flip():
        while not done.is_set():
            for version in versions:
                window.memory[:] = version

    flipper = threading.Thread(target=flip)
    flipper.start()
    try:
        for _ in range(20):
            response = service("PUT", "changing", window.token() | {"x-amz-sdk-checksum-algorithm": "CRC32"})
            assert crc32(service("GET", "changing").body).items() <= dict(response.headers).items()
    finally:
        done.set()
        flipper.join()


def test_nothing_is_written_once_the_target_has_confirmed_a_revocation(service):
    target = service.target
    size = 128 * MIB
    key = service.stored(b"\xff" * size)
    window = SharedWindow(target.folder / "s3.sock", size)
    connection = send(service.address, "GET", f"/bucket/{key}", window.token())
    while not window.memory[0]:
        pass
    window.connection.shutdown(socket.SHUT_WR)
    assert window.connection.recv(1) == b""
    written = window.memory.find(b"\0")
    assert receive(connection).status == (200 if written < 0 else 500)
    assert window.memory.find(b"\0") == written
    assert not confirmed(service("GET", key, window.token() | {"range": "bytes=0-0"}))
    with open(f"/proc/{target.process.pid}/maps") as maps:
        wait_until(lambda: maps.seek(0) == 0 and "memfd:window" not in maps.read(), "the memory to be unmapped")


def resident_window_bytes(target):
    """How much of the tests' windows counts in the target's resident set."""
    mappings = Path(f"/proc/{target.process.pid}/smaps").read_text().split("memfd:window")[1:]
    assert mappings
    return sum(int(mapping.split("Rss:")[1].split()[0]) * 1024 for mapping in mappings)


def is_moved(response):
    return response.headers["x-amz-rdma-reply"] == "200"


def is_declined_as_untouched(response):
    reason = response.headers["x-kantele-rdma-declined"] or ""
    return (response.status, response.headers["x-amz-rdma-reply"]) == (200, "501") and "untouched_pages" in reason


def service_with_client_memory(launch, mib):
    listener = call("s3_add_shm_listener", socket="s3.sock", client_memory_mib=mib)
    return Service(launch(malloc("Ram0"), *s3_service("Ram0"), listener))


def test_a_download_of_1_gib_into_untouched_memory_stays_out_of_the_targets_resident_set(launch, folder, closing):
    service = service_with_client_memory(launch, 2048)
    data = DATA[:MIB] * 32
    key = service.stored(data)
    window = closing(SharedWindow(folder / "s3.sock", 1024 * MIB))
    for offset in range(0, window.size, len(data)):
        assert confirmed(service("GET", key, window.token(offset, len(data)))) == (200, len(data))
        assert window.memory[offset : offset + len(data)] == data
    assert resident_window_bytes(service.target) == 0


@pytest.mark.parametrize("method", ["GET", "PUT"])
def test_memory_that_is_reused_stays_mapped_up_to_its_part_of_the_limit(launch, folder, closing, method):
    service = service_with_client_memory(launch, 8)
    data = DATA[:MIB] * 12
    key = service.stored(data)
    window = closing(SharedWindow(folder / "s3.sock", len(data)))
    window.memory[:] = data

    resident = []
    for _ in range(3):
        assert confirmed(service(method, key, window.token())) == (200, len(data))
        resident.append(resident_window_bytes(service.target))
    assert resident[0] == 0
    assert all(5 * MIB < size <= 6 * MIB for size in resident[1:])
    assert service("GET", key).body == window.memory[:] == data


@pytest.mark.parametrize("method", ["GET", "PUT"])
def test_the_target_allocates_only_so_much_for_clients_that_touch_nothing(launch, folder, closing, method):
    service = service_with_client_memory(launch, 8)
    size = 6 * MIB
    key = service.stored(b"\xff" * size)
    first, second, third = (closing(SharedWindow(folder / "s3.sock", size)) for _ in range(3))
    assert confirmed(service(method, key, first.token())) == (200, size)

    declined = service(method, key, second.token())
    assert is_declined_as_untouched(declined)
    assert len(declined.body) == (size if method == "GET" else 0)
    # A client that pays for its own pages is served all the same.
    second.memory[:] = bytes(size)
    assert confirmed(service(method, key, second.token())) == (200, size)

    first.close()
    wait_until(lambda: is_moved(service(method, key, third.token())), "the first client's part to come back")


def test_one_client_that_touches_nothing_leaves_room_for_another(launch, folder, closing):
    service = service_with_client_memory(launch, 16)
    key = service.stored(bytes(2 * MIB))
    greedy, other = (closing(SharedWindow(folder / "s3.sock", 16 * MIB)) for _ in range(2))
    moved = [is_moved(service("GET", key, greedy.token(index * 2 * MIB, 2 * MIB))) for index in range(8)]
    assert moved == [True] * 6 + [False] * 2
    assert is_moved(service("GET", key, other.token()))


def test_a_refused_upload_keeps_nothing_of_the_limit(launch, folder, closing):
    service = service_with_client_memory(launch, 12 * 1024)
    for _ in range(2):
        window = closing(SharedWindow(folder / "s3.sock", 8192 * MIB))
        assert service("PUT", "huge", window.token()).code == "EntityTooLarge"


def test_handing_memory_over_anew_after_a_decline_does_not_wipe_out_its_count(launch, folder, closing):
    service = service_with_client_memory(launch, 8)
    size = 6 * MIB
    key = service.stored(bytes(size))
    window = closing(SharedWindow(folder / "s3.sock", 2 * size))
    assert is_moved(service("GET", key, window.token(0, size)))
    for _ in range(3):
        assert is_declined_as_untouched(service("GET", key, window.token(size, size)))
        window.hand_over_anew()


def test_a_segment_stays_mapped_after_a_few_small_requests(launch, folder, closing):
    service = service_with_client_memory(launch, 8)
    key = service.stored(DATA[:4096])
    window = closing(SharedWindow(folder / "s3.sock", 2 * MIB))
    window.memory[:] = bytes(window.size)
    is_resident = []
    for index in range(4):
        assert is_moved(service("GET", key, window.token(index * 300_000, 4096)))
        is_resident.append(resident_window_bytes(service.target) > 0)
    assert is_resident == [False, False, False, True]


def test_only_the_bytes_that_are_sent_count_as_untouched(launch, folder, closing):
    service = service_with_client_memory(launch, 4)
    window = closing(SharedWindow(folder / "s3.sock", 1024 * MIB))
    assert confirmed(service("GET", service.stored(b"data"), window.token())) == (200, 4)


def test_listeners_come_and_go(launch, folder):
    target = launch()
    target.rpc("s3_add_shm_listener", socket="s3.sock", socket_mode="600")
    assert (folder / "s3.sock").stat().st_mode & 0o777 == 0o600
    window = SharedWindow(folder / "s3.sock", 1)
    with pytest.raises(RpcError, match="listening there already"):
        target.rpc("s3_add_shm_listener", socket="./s3.sock")
    target.rpc("s3_remove_shm_listener", socket=str(folder / "s3.sock"))
    assert window.connection.recv(1) == b""
    assert target.rpc("s3_get_shm_listeners") == []
    assert not (folder / "s3.sock").exists()
