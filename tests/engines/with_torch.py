"""Tensors, safetensors and checkpoints with torch."""

import json
import subprocess
import sys

import kantele
import pytest
import ranks
import safetensors.torch
import torch
import torch.distributed.checkpoint as dcp
from harness import random_bytes
from harness.python import BUCKET
from kantele.checkpoint import Reader, Writer
from kantele.safetensors import load_file
from kantele.safetensors._dtypes import DTYPES
from s3torchconnector import S3ClientConfig
from s3torchconnector.dcp import S3StorageWriter
from torch.distributed.checkpoint.api import CheckpointException

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
URL = f"s3://{BUCKET}/run"


@pytest.fixture
def client(target):
    return kantele.Client()


def bytes_of(tensor):
    return tensor.contiguous().reshape(-1).view(torch.uint8).numpy().tobytes()


def test_tensors_go_in_and_out_and_buffers_become_tensors(client):
    weight = torch.nn.Parameter(torch.rand(3, 5).bfloat16())
    client.put(BUCKET, "weight", weight)
    copy = torch.zeros(3, 5, dtype=torch.bfloat16)
    assert client.get_into(BUCKET, "weight", copy) == 30
    assert torch.equal(copy, weight)
    assert bytes_of(torch.from_dlpack(client.get(BUCKET, "weight"))) == bytes_of(weight.detach())
    with pytest.raises(ValueError, match="not contiguous"):
        client.get_into(BUCKET, "weight", copy.T)
    with pytest.raises((BufferError, ValueError), match="meta"):
        client.put(BUCKET, "weight", copy.to("meta"))


def test_a_tensors_storage_cannot_be_freed_under_a_transfer(target, client):
    client.put(BUCKET, "ones", torch.ones(1 << 20))
    tensor = torch.zeros(1 << 20)
    with target.frozen():
        call = client.submit_get_many(BUCKET, ["ones"], [tensor])
        with pytest.raises(RuntimeError, match="not resizable"):
            tensor.untyped_storage().resize_(0)
    assert call.result() == [tensor.nbytes]
    assert tensor.sum() == 1 << 20


def test_every_dtype_loads_as_safetensors_itself_loads_it(client, folder):
    header, data = {}, b""
    for name, dtype in DTYPES.items():
        content = bytes([0, 1] * 12) if name == "BOOL" else random_bytes(3 * dtype.bits, len(data))
        header[name] = {"dtype": name, "shape": [3, 8], "data_offsets": [len(data), len(data) + len(content)]}
        data += content
    text = json.dumps(header).encode()
    (folder / "file").write_bytes(len(text).to_bytes(8, "little") + text + data)
    client.put(BUCKET, "file", (folder / "file").read_bytes())

    tensors = load_file(f"s3://{BUCKET}/file", "pt")
    arrays = load_file(f"s3://{BUCKET}/file", "numpy")
    cut = (slice(1, 3), slice(1, 3))
    parts = load_file(f"s3://{BUCKET}/file", "pt", slices=lambda *_: cut)
    with safetensors.safe_open(folder / "file", "pt") as reference:
        for name, tensor in tensors.items():
            assert bytes_of(tensor) == arrays[name].tobytes() == data[slice(*header[name]["data_offsets"])]
            assert parts[name].shape == (2, 2)
            assert bytes_of(parts[name]) == arrays[name][cut].tobytes()
            # torch has no types of six bits.
            if not name.startswith("F6"):
                expected = reference.get_tensor(name)
                assert (tensor.dtype, tensor.shape) == (expected.dtype, expected.shape)
    assert len(tensors) == 22
    assert {tensor.device.type for tensor in load_file(f"s3://{BUCKET}/file", "pt", "meta").values()} == {"meta"}


def state_of(value):
    tensors = {"matrix": torch.full((300, 7), value), "scalar": torch.tensor(value), "empty": torch.zeros(0, 3)}
    return tensors | {"turned": torch.arange(6.0).reshape(2, 3).T * value, "settings": {"rate": value}}


def load(url=URL, into=None):
    state = into or state_of(0.0)
    dcp.load(state, storage_reader=Reader(url))
    return state


def test_two_ranks_save_and_other_shardings_load(target, folder):
    command = [sys.executable, ranks.__file__]
    processes = [subprocess.Popen([*command, str(rank), folder / "meeting", URL]) for rank in range(2)]
    try:
        assert [process.wait(200) for process in processes] == [0, 0]
    finally:
        for process in processes:
            process.kill()
    expected = ranks.whole_state()
    alone = load(into={name: torch.zeros_like(tensor, dtype=torch.float64) for name, tensor in expected.items()})
    torch.testing.assert_close(alone, expected, rtol=0, atol=0, check_dtype=False)


def test_a_checkpoint_is_replaced_whole_or_not_at_all(target, client):
    dcp.save(state_of(1.0), storage_writer=Writer(URL))
    object_count = len(list(client.list_objects(BUCKET)))
    dcp.async_save(state_of(2.0), storage_writer=Writer(URL)).result()
    torch.testing.assert_close(load(), state_of(2.0))
    assert len(list(client.list_objects(BUCKET))) == object_count

    with pytest.raises(CheckpointException, match="overwrite is off"):
        dcp.save(state_of(3.0), storage_writer=Writer(URL, overwrite=False))
    (usage,) = target.rpc("s3_get_buckets")
    target.rpc("s3_set_bucket", bucket=BUCKET, quota_bytes=usage["bytes"] + 5000)
    with pytest.raises(CheckpointException, match="QuotaExceeded"):
        dcp.save(state_of(4.0), storage_writer=Writer(URL))
    assert len(list(client.list_objects(BUCKET))) > object_count
    target.kill()
    target.start()
    torch.testing.assert_close(load(), state_of(2.0))


def test_a_checkpoint_that_is_not_whole_is_named(client):
    with pytest.raises(CheckpointException, match="NoSuchKey"):
        load()
    dcp.save(state_of(1.0), storage_writer=Writer(URL))
    (matrix,) = (info.key for info in client.list_objects(BUCKET) if info.size == 300 * 7 * 4)
    client.put(BUCKET, matrix, b"short")
    with pytest.raises(CheckpointException, match="ends too early"):
        load()
    client.delete(BUCKET, matrix)
    with pytest.raises(CheckpointException, match="has been deleted"):
        load()


def test_ranks_can_save_without_collectives(target):
    dcp.save(state_of(5.0), storage_writer=Writer(URL), use_collectives=False)
    torch.testing.assert_close(load(), state_of(5.0))
    with pytest.raises(CheckpointException, match="overwrite is off"):
        dcp.save(state_of(6.0), storage_writer=Writer(URL, overwrite=False))
    dcp.save(state_of(7.0), storage_writer=Writer(URL))
    with pytest.raises((CheckpointException, ValueError), match="a load would prefer it"):
        dcp.save(state_of(8.0), storage_writer=Writer(URL), use_collectives=False)
    torch.testing.assert_close(load(), state_of(7.0))


def test_a_save_with_collectives_ends_the_one_without(client):
    dcp.save(state_of(1.0), storage_writer=Writer(URL), use_collectives=False)
    older = {info.key: client.get(BUCKET, info.key) for info in client.list_objects(BUCKET)}
    dcp.save(state_of(2.0), storage_writer=Writer(URL))
    assert not any(client.exists_many(BUCKET, older))

    # A crash before the deletion leaves the older save, which must not stand in for damaged metadata.
    client.put_many(BUCKET, older, older.values())
    client.put(BUCKET, "run/.metadata", b"damaged")
    with pytest.raises(CheckpointException, match="not a checkpoint's metadata"):
        load()


def test_a_checkpoint_of_s3torchconnector_loads(target):
    writer = S3StorageWriter("us-east-1", URL, s3client_config=S3ClientConfig(force_path_style=True))
    dcp.save(state_of(6.0), storage_writer=writer)
    torch.testing.assert_close(load(), state_of(6.0))
    dcp.save(state_of(7.0), storage_writer=Writer(URL))
    assert [info.key for info in kantele.Client().list_objects(BUCKET) if "/data/" not in info.key] == ["run/.metadata"]
