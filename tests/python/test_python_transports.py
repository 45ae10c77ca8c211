"""The package by shared memory and by HTTP, and with another S3 server."""

import mmap
import os
import socket
import subprocess
import sys

import kantele
import pytest
from harness import ROOT, SECRET, random_bytes, stand_ins, wait_until
from harness.batch_cases import POOL_BYTES, BatchCases, cut
from harness.engines import ENGINES
from harness.examples import free_port
from harness.monitoring import requests_of
from harness.python import BUCKET, FilePool, client_of, moved_by, shared_target
from harness.target import MIB

target = shared_target()


@pytest.fixture(scope="module")
def minio(tmp_path_factory):
    folder, port = tmp_path_factory.mktemp("minio"), free_port()
    variables = {
        "MINIO_UPDATE": "off",
        "MINIO_BROWSER": "off",
        "MINIO_ROOT_USER": "main",
        "MINIO_ROOT_PASSWORD": SECRET,
    }
    addresses = ["--address", f"127.0.0.1:{port}", "--console-address", f"127.0.0.1:{free_port()}"]
    command = [ENGINES / "bin/minio", "--certs-dir", "certs", "server", "data", *addresses]
    server = subprocess.Popen(command, cwd=folder, env=variables | {"HOME": str(folder)})

    def is_listening():
        with socket.socket() as connection:
            return connection.connect_ex(("127.0.0.1", port)) == 0

    try:
        wait_until(is_listening, "MinIO")
        client = kantele.Client(f"http://127.0.0.1:{port}", access_key="main", secret_key=SECRET)
        wait_until(lambda: can_list(client), "MinIO's drives")
        client.create_bucket(BUCKET)
        yield client
    finally:
        server.kill()
        server.wait()


def can_list(client):
    try:
        return client.list_buckets() == []
    except kantele.UnavailableError:
        return False


@pytest.fixture(params=["allocated", "registered", "private", "http", "minio"])
def way(request):
    return request.param


@pytest.fixture
def client(way, request):
    if way == "minio":
        return request.getfixturevalue("minio")
    settings = {"transport": "http"} if way == "http" else {"allow_fallback": False}
    return client_of(request.getfixturevalue("target"), **settings)


@pytest.fixture
def pool(way, client, closing):
    if way == "allocated":
        return memoryview(client.allocate(POOL_BYTES))
    if way == "registered":
        # A pool need not start where its file does.
        view = closing(FilePool(POOL_BYTES + 8192)).view[8192:]
        client.register(view)
        return view
    return memoryview(bytearray(POOL_BYTES))


class TestEveryWay(BatchCases):
    def test_it_says_which_way_it_takes_and_why(self, way, client, pool):
        said = (client.transport, client.transport_reason, client.staging_reason(pool[5:9]))
        local = ("shm", "the server is on this machine, and takes shared memory")
        assert (
            said
            == {
                "allocated": (*local, None),
                "registered": (*local, None),
                "private": (*local, "the memory has not been registered"),
                "http": ("http", "the settings ask for it", None),
                "minio": ("http", "the server has no shared-memory socket, and the server offers no RDMA", None),
            }[way]
        )

    def test_listings_have_every_key_as_it_is(self, way, client):
        odd = ["a b", "a+b", "a%20b", "<&>", "ü/x", "ü/y"]
        many = [f"many/{number:04}" for number in range(30 if way == "minio" else 2100)]
        keys = [f"{way}/{name}" for name in odd + many]
        client.put_many(BUCKET, keys, [b"xy"] * len(keys))
        listed = list(client.list_objects(BUCKET, f"{way}/"))
        assert [(info.key, info.size) for info in listed] == [(key, 2) for key in sorted(keys, key=str.encode)]
        assert listed[0].etag == client.head(BUCKET, listed[0].key).etag
        folder = [getattr(entry, "key", entry) for entry in client.list_folder(BUCKET, f"{way}/")]
        assert sorted(folder) == sorted(f"{way}/{name}" for name in [*odd[:4], "ü/", "many/"])
        assert client.list_buckets() == [BUCKET]


@pytest.mark.parametrize("transport", ["shm", "http"])
def test_ten_thousand_keys_are_one_request_and_one_more_is_refused(target, transport):
    client = client_of(target, transport=transport)
    keys = [f"{number:01024}" for number in range(10_000)]
    pool = memoryview(client.allocate(40_000))
    pool[:] = content = random_bytes(len(pool))
    operations = ["BatchPut", "BatchLookup", "BatchGet", "BatchDelete"]
    before = [requests_of(target, name) for name in operations]

    client.put_many(BUCKET, keys, cut(pool, [4] * len(keys)))
    pool[:] = bytes(len(pool))
    assert all(client.exists_many(BUCKET, keys))
    assert client.get_many(BUCKET, keys, cut(pool, [4] * len(keys))) == [4] * len(keys)
    assert pool == content
    client.delete_many(BUCKET, keys)
    with pytest.raises(ValueError, match="may have 10000 keys, and this one has 10001"):
        client.exists_many(BUCKET, [*keys, "more"])
    assert [requests_of(target, name) for name in operations] == [count + 1 for count in before]


def test_values_beyond_one_request_and_memories_beyond_its_limit_are_split(target):
    client = client_of(target, allow_fallback=False)
    large = random_bytes(70 * MIB)
    buffers = [client.allocate(10) for _ in range(70)]
    for number, buffer in enumerate(buffers):
        buffer[0] = number
    crumbs = [buffers[1][:1], buffers[2][:1]] * 600
    keys = ["large", "crumbs", "buffers", *map(str, range(70))]
    values = [[large[:5], large[5:]], crumbs, buffers, *buffers]
    client.put_many(BUCKET, keys, values)

    expected = [large, b"\1\2" * 600, b"".join(buffers), *map(bytes, buffers)]
    copies = [bytearray(len(value)) for value in expected]
    assert client.get_many(BUCKET, keys, copies) == [len(value) for value in expected]
    assert copies == expected


def test_pools_of_every_kind_are_shared_or_say_why_not(target, closing, folder):
    client = client_of(target, allow_fallback=False)
    client.put(BUCKET, "value", random_bytes(MIB))
    unsealed = os.memfd_create("pool")
    os.ftruncate(unsealed, MIB)
    unlinked = FilePool(MIB)
    unlinked.close()
    (folder / "file").write_bytes(bytes(MIB))
    on_disk = closing((folder / "file").open("r+b"))
    reasons = [
        (mmap.mmap(unsealed, MIB), None),
        (unlinked.memory, None),
        (bytearray(MIB), "the memory is private to this process"),
        (mmap.mmap(on_disk.fileno(), MIB), "the memory's file is not on tmpfs, nor a memfd of ordinary pages"),
    ]
    os.close(unsealed)
    for pool, reason in reasons:
        client.register(pool)
        assert client.staging_reason(pool) == reason
        before = moved_by(target, "shm")
        assert client.get_many(BUCKET, ["value"], [pool]) == [MIB]
        assert pool[:] == random_bytes(MIB)
        assert moved_by(target, "shm") == before + MIB


@pytest.mark.parametrize("transport", ["shm", "http"])
def test_gpu_memory_is_staged(target, transport):
    stand_ins.build()
    program = f"""
import kantele
from harness.python import check_gpu_round_trip
for is_registered in (False, True):
    print(check_gpu_round_trip(kantele.Client(transport={transport!r}), is_registered))
"""
    environment = os.environ | {"LD_LIBRARY_PATH": stand_ins.GPU["LD_LIBRARY_PATH"]}
    output = subprocess.check_output([sys.executable, "-c", program], cwd=ROOT / "tests", env=environment, text=True)
    assert "GPU memory" in output.splitlines()[1]
