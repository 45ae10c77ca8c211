"""What holds for a token of every transport. A module that imports these gives the fixtures `service` and `window`."""

import base64
import hashlib
import itertools
import select
import signal
import time
import zlib

import pytest

from .target import MIB, random_bytes, wait_until
from .tokens import DIAL_HEADER, SharedWindow, confirmed, element, receive, request, send

DATA = random_bytes(MIB + 70_001)
names = itertools.count()


class Service:
    """A target with a bucket."""

    def __init__(self, target):
        self.target = target
        self.address = target.address
        assert request(self.address, "PUT", "/bucket").status == 200

    def __call__(self, method, key, *arguments, **options):
        return request(self.address, method, f"/bucket/{key}", *arguments, **options)

    def stored(self, data):
        key = f"key-{next(names)}"
        assert self("PUT", key, body=data).status == 200
        return key

    def free_bytes(self):
        return self.target.rpc("s3_get_store")["free_bytes"]

    def wait_for_space(self, before):
        """The log may have grown meanwhile."""
        wait_until(lambda: self.free_bytes() >= before - 64 * 1024, "the space to come back")


def crc32(data):
    return {"x-amz-checksum-crc32": base64.b64encode(zlib.crc32(data).to_bytes(4)).decode()}


def manifest(parts):
    """The body that completes an upload, from the responses to its parts."""
    listed = "".join(
        f"<Part><PartNumber>{n}</PartNumber><ETag>{part.headers['etag']}</ETag></Part>"
        for n, part in enumerate(parts, 1)
    )
    return f"<CompleteMultipartUpload>{listed}</CompleteMultipartUpload>"


def sealed_page(seed, size):
    """Bytes that end in their own CRC32C, as a database's pages do. All such pages have one CRC32C."""
    page = random_bytes(size - 4, seed)
    crc = 0xFFFFFFFF
    for byte in page:
        crc ^= byte
        for _ in range(8):
            crc = crc >> 1 ^ 0x82F63B78 * (crc & 1)
    return page + (crc ^ 0xFFFFFFFF).to_bytes(4, "little")


def objects_of_one_crc():
    """Pairs of different objects whose chunks have equal CRC32Cs."""
    yield sealed_page(1, 1000), sealed_page(2, 1000)
    first = sealed_page(1, 4096)
    second = sealed_page(2, 4096)
    yield first * 512, first * 300 + second + first * 211


def assert_stalled_clients_hold_up_nobody(service, method, stalled_windows, healthy_window, requests_each):
    """Stops each window's process with that many requests on a target of one core, which has the socket `s3.sock`.

    HTTP, shared memory and a healthy client of RDMA must be served before any of those requests has been given up.
    Returns the seconds until the last of them was.
    """
    small = DATA[:300_000]
    small_key = service.stored(small)
    large_key = service.stored(bytes(stalled_windows[0].size))
    shm_window = SharedWindow(service.target.folder / "s3.sock", len(small))
    assert confirmed(service("GET", small_key, healthy_window.token()))

    # The target is frozen meanwhile, so that all deadlines begin together however slowly the requests are sent.
    with service.target.frozen():
        stalled = []
        for window in stalled_windows:
            window.process.send_signal(signal.SIGSTOP)
            for _ in range(requests_each):
                stalled.append(send(service.address, method, f"/bucket/{large_key}", window.token()))
    began = time.monotonic()
    # Time for the stalled requests to take whatever they can.
    time.sleep(1)

    probes = [send(service.address, method, f"/bucket/{small_key}", body=small if method == "PUT" else b"")]
    for window in (shm_window, healthy_window):
        window.memory[: len(small)] = small
        probes.append(send(service.address, method, f"/bucket/{small_key}", window.token(0, len(small))))
    by_http, *by_token = map(receive, probes)
    given_up, _, _ = select.select([connection.sock for connection in stalled], [], [], 0)
    print(f"the others were served after {time.monotonic() - began:.1f} s")
    assert by_http.status == 200
    assert [confirmed(response) for response in by_token] == [(200, len(small))] * 2
    assert not given_up

    assert {receive(connection).code for connection in stalled} == {"RDMATransferFailed"}
    shm_window.close()
    return time.monotonic() - began


class WindowCases:
    def test_objects_of_one_crc_have_etags_of_their_own(self, service, window):
        def put(data):
            window.memory[: len(data)] = data
            return service("PUT", "pages", window.token(0, len(data))).headers["etag"]

        for old, new in objects_of_one_crc():
            stale = put(old)
            assert put(old) == stale != put(new)
            assert service("HEAD", "pages", {"if-match": stale}).status == 412
            assert service("HEAD", "pages", {"if-none-match": stale}).status == 200

    def test_a_put_at_an_odd_offset_is_read_back_by_http(self, service, window):
        window.memory[13 : 13 + len(DATA)] = DATA
        # Stock signers put in the hash of the empty body.
        empty = {"x-amz-content-sha256": hashlib.sha256().hexdigest()}
        response = service("PUT", "put", window.token(13, len(DATA)) | crc32(DATA) | empty)
        assert confirmed(response) == (200, len(DATA))
        assert response.headers["etag"].endswith('-1"')
        read = service("GET", "put")
        assert read.body == DATA
        assert read.headers["etag"] == response.headers["etag"]

    def test_a_wrong_checksum_stores_nothing(self, service, window):
        key = service.stored(b"old")
        assert service("PUT", key, window.token(0, 1000) | crc32(b"other")).code == "BadDigest"
        assert service("GET", key).body == b"old"

    def test_a_get_fills_the_start_of_its_window_and_no_more(self, service, window):
        key = service.stored(DATA)
        size = len(DATA)
        for wanted, start, end in [
            (None, 0, size),
            ("65537-300000", 65537, 300001),
            (f"{size - 5}-{size + 99}", size - 5, size),
            ("-3", size - 3, size),
        ]:
            window.memory[:] = bytes(window.size)
            response = service(
                "GET", key, window.token(7, size + 100) | ({"range": f"bytes={wanted}"} if wanted else {})
            )
            assert confirmed(response) == (206 if wanted else 200, end - start)
            assert response.headers["content-range"] == (wanted and f"bytes {start}-{end - 1}/{size}")
            assert window.memory[:] == (bytes(7) + DATA[start:end]).ljust(window.size, b"\0")
        assert service("GET", key, window.token() | {"range": f"bytes={size}-"}).status == 416

    def test_empty_objects_go_both_ways(self, service, window):
        assert confirmed(service("PUT", "empty", window.token(0, 0))) == (200, 0)
        assert confirmed(service("GET", "empty", window.token())) == (200, 0)

    def test_head_ignores_a_token(self, service, window):
        response = service("HEAD", service.stored(b"12345"), window.token())
        assert response.headers["content-length"] == "5"
        assert window.memory[:5] == bytes(5)

    def test_an_object_larger_than_the_window_is_never_truncated(self, service, window):
        response = service("GET", service.stored(DATA[:5000]), window.token(0, 4999))
        assert not confirmed(response)
        assert response.body == DATA[:5000]
        assert window.memory[:5000] == bytes(5000)

    def test_a_range_longer_than_the_window_fills_it_and_names_the_whole_range(self, service, window):
        token = window.token(0, 1000)
        response = service("GET", service.stored(DATA[:5000]), token | {"range": "bytes=10-9999"})
        assert response.headers["content-range"] == "bytes 10-4999/5000"
        if DIAL_HEADER in token:
            assert not confirmed(response)
            assert response.body == DATA[10:5000]
        else:
            assert confirmed(response) == (206, 1000)
            assert window.memory[:1001] == DATA[10:1010] + b"\0"

    def test_parts_by_token_and_by_http_mix(self, service, window):
        first = random_bytes(5 * MIB + 1, 1)
        upload = element(service("POST", "parts?uploads").body, "UploadId")
        window.memory[:3000] = DATA[:3000]
        parts = [
            service("PUT", f"parts?partNumber=1&uploadId={upload}", body=first),
            service("PUT", f"parts?partNumber=2&uploadId={upload}", window.token(1000, 2000)),
        ]
        assert service("POST", f"parts?uploadId={upload}", body=manifest(parts)).status == 200
        assert confirmed(service("GET", "parts?partNumber=2", window.token())) == (206, 2000)
        assert window.memory[:2000] == DATA[1000:3000]
        across = {"range": f"bytes={len(first) - 9}-{len(first) + 8}"}
        assert confirmed(service("GET", "parts", window.token() | across)) == (206, 18)
        assert window.memory[:18] == first[-9:] + DATA[1000:1009]

    @pytest.mark.parametrize("method", ["GET", "PUT"])
    def test_a_token_counts_only_when_signed(self, service, window, method):
        key = service.stored(b"old")
        assert service(method, key, unsigned=window.token(0, 3)).status == 403
        assert service("GET", key).body == b"old"
        assert window.memory[:3] == bytes(3)

    def test_a_window_that_runs_past_its_memory_stores_nothing(self, service, window):
        key = service.stored(b"old")
        before = service.free_bytes()
        response = service("PUT", key, window.token(0, window.size + MIB))
        assert response.code in ("RDMATransferFailed", "InvalidRDMAToken")
        assert not response.headers["etag"]
        assert service("GET", key).body == b"old"
        service.wait_for_space(before)
