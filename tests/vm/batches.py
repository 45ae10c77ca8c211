"""The Python package over Soft-RoCE. This process and its targets have the stand-ins for DC and for CUDA."""

import contextlib
from concurrent.futures import ThreadPoolExecutor, wait

import kantele
import pytest
from harness import Target, call, malloc
from harness.batch_cases import POOL_BYTES, BatchCases
from harness.examples import free_port
from harness.python import BUCKET, FilePool, check_gpu_round_trip, client_of, moved_by, service
from harness.target import MIB

TRANSPORTS = ["rc", "dc", "shim"]


@pytest.fixture(scope="module")
def target(tmp_path_factory):
    device = call("s3_add_rdma_device", device="rxe0", allow_rc_shim=True)
    listener = call("s3_add_listener", address=f"192.0.2.1:{free_port()}")
    *entries, _shm_listener, _loopback = service("Ram0")
    target = Target(tmp_path_factory.mktemp("batches"), [malloc("Ram0", 200), *entries, device, listener]).start()
    yield target
    print(target.log)
    target.stop()


@pytest.fixture(scope="class", params=[*TRANSPORTS, "staged"])
def way(request):
    return request.param


@pytest.fixture(scope="class")
def client(target, way):
    transport = "rc" if way == "staged" else way
    before = moved_by(target, transport)
    with client_of(target, transport=transport, allow_fallback=False) as client:
        yield client
    assert moved_by(target, transport) > before


@pytest.fixture(scope="class")
def pool(client, way):
    memory = memoryview(bytearray(POOL_BYTES))
    if way != "staged":
        client.register(memory)
    assert (client.staging_reason(memory) is None) == (way != "staged")
    return memory


class TestEveryDialect(BatchCases):
    pass


def test_rdma_is_chosen_and_reaches_registered_gpu_memory(target):
    client = client_of(target, allow_fallback=False)
    assert (client.transport, client.transport_reason) == ("dc", "the server has no shared-memory socket")
    assert check_gpu_round_trip(client, is_registered=True) is None
    assert check_gpu_round_trip(client, is_registered=False) == "the memory has not been registered"


def test_a_pool_that_shrinks_before_a_part_is_hashed_fails_the_put(target):
    client = client_of(target, transport="rc", allow_fallback=False, part_bytes=5 * MIB)
    with contextlib.closing(FilePool(6 * MIB)) as pool, ThreadPoolExecutor() as threads:
        client.register(pool.view)
        assert client.staging_reason(pool.view) is None
        with target.frozen():
            # The put checks the pool, and then waits for the target to begin a multipart upload.
            call = threads.submit(client.put, BUCKET, "long", pool.view)
            assert not wait([call], timeout=1).done
            pool.file.truncate(0)
        with pytest.raises(kantele.Error, match="the pool's file has shrunk"):
            call.result()


def test_each_dialect_outlasts_a_time_out_and_a_restart(target):
    clients = [client_of(target, transport=transport, allow_fallback=False) for transport in TRANSPORTS]
    buffers = [client.allocate(5) for client in clients]
    for client, buffer in zip(clients, buffers, strict=True):
        client.put_many(BUCKET, ["value"], [b"first"])
        assert client.get_many(BUCKET, ["value"], [buffer]) == [5]
        buffer[:] = b"-----"
        with target.frozen(), pytest.raises(kantele.DeadlineError):
            client.get_many(BUCKET, ["value"], [buffer], timeout=0.2)
        assert client.get(BUCKET, "value") == b"first"
        assert buffer == b"-----"

    target.kill()
    target.start()
    for client, buffer in zip(clients, buffers, strict=True):
        client.put_many(BUCKET, ["value"], [b"again"])
        assert client.get_many(BUCKET, ["value"], [buffer]) == [5]
        assert buffer == b"again"
