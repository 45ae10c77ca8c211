"""What holds for a token of every transport. A module that imports these gives the fixtures `service` and `window`."""

import base64
import hashlib
import itertools
import zlib

import pytest

from .target import MIB, random_bytes, wait_until
from .tokens import DIAL_HEADER, confirmed, element, request

DATA = random_bytes(MIB + 70_001)
names = itertools.count()


class Service:
    """A target with a bucket."""

    def __init__(self, target):
        self.target, self.address = target, target.address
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
    """For the responses to the parts of an upload."""
    listed = "".join(
        f"<Part><PartNumber>{n}</PartNumber><ETag>{part.headers['etag']}</ETag></Part>"
        for n, part in enumerate(parts, 1)
    )
    return f"<CompleteMultipartUpload>{listed}</CompleteMultipartUpload>"


def sealed_page(seed, size):
    """Bytes that end in their own CRC32C, as a database's pages do. All such pages have one CRC32C."""
    page, crc = random_bytes(size - 4, seed), 0xFFFFFFFF
    for byte in page:
        crc ^= byte
        for _ in range(8):
            crc = crc >> 1 ^ 0x82F63B78 * (crc & 1)
    return page + (crc ^ 0xFFFFFFFF).to_bytes(4, "little")


def objects_of_one_crc():
    """Pairs of different objects whose chunks have equal CRC32Cs."""
    yield sealed_page(1, 1000), sealed_page(2, 1000)
    first, second = sealed_page(1, 4096), sealed_page(2, 4096)
    yield first * 512, first * 300 + second + first * 211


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
        assert confirmed(response) == (200, len(DATA)) and response.headers["etag"].endswith('-1"')
        read = service("GET", "put")
        assert read.body == DATA and read.headers["etag"] == response.headers["etag"]

    def test_a_wrong_checksum_stores_nothing(self, service, window):
        key = service.stored(b"old")
        assert service("PUT", key, window.token(0, 1000) | crc32(b"other")).code == "BadDigest"
        assert service("GET", key).body == b"old"

    def test_a_get_fills_the_start_of_its_window_and_no_more(self, service, window):
        key, size = service.stored(DATA), len(DATA)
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
        assert response.headers["content-length"] == "5" and window.memory[:5] == bytes(5)

    def test_an_object_larger_than_the_window_is_never_truncated(self, service, window):
        response = service("GET", service.stored(DATA[:5000]), window.token(0, 4999))
        assert not confirmed(response) and response.body == DATA[:5000] and window.memory[:5000] == bytes(5000)

    def test_a_range_longer_than_the_window_fills_it_and_names_the_whole_range(self, service, window):
        token = window.token(0, 1000)
        response = service("GET", service.stored(DATA[:5000]), token | {"range": "bytes=10-9999"})
        assert response.headers["content-range"] == "bytes 10-4999/5000"
        if DIAL_HEADER in token:
            assert not confirmed(response) and response.body == DATA[10:5000]
        else:
            assert confirmed(response) == (206, 1000) and window.memory[:1001] == DATA[10:1010] + b"\0"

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
        assert service("GET", key).body == b"old" and window.memory[:3] == bytes(3)

    def test_a_window_that_runs_past_its_memory_stores_nothing(self, service, window):
        key, before = service.stored(b"old"), service.free_bytes()
        response = service("PUT", key, window.token(0, window.size + MIB))
        assert response.code in ("RDMATransferFailed", "InvalidRDMAToken") and not response.headers["etag"]
        assert service("GET", key).body == b"old"
        service.wait_for_space(before)
