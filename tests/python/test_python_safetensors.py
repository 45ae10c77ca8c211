"""Loading safetensors into NumPy. tests/engines has torch."""

import json
import random
import tracemalloc

import kantele
import numpy
import pytest
import safetensors.numpy
from harness.python import BUCKET, moved_by, shared_target
from harness.target import MIB
from kantele.safetensors import load_file, load_model

target = shared_target()
URL = f"s3://{BUCKET}/file.safetensors"
TENSOR = {"dtype": "F32", "shape": [2], "data_offsets": [0, 8]}


@pytest.fixture
def client(target):
    return kantele.Client()


def same(loaded, expected):
    def describe(tensors):
        return {name: (array.dtype, array.shape, array.tobytes()) for name, array in tensors.items()}

    return describe(loaded) == describe(expected) and all(array.flags.c_contiguous for array in loaded.values())


def file_of(header, data=bytes(8)):
    text = header if isinstance(header, bytes) else json.dumps(header).encode()
    return len(text).to_bytes(8, "little") + text + data


def test_a_file_loads_as_safetensors_itself_loads_it(client):
    generator = numpy.random.default_rng(16)
    kinds = ["bool", "u1", "i1", "u2", "i2", "u4", "i4", "u8", "i8", "f2", "f4", "f8", "c8"]
    tensors = {kind: generator.integers(0, 100, (3, 5)).astype(kind) for kind in kinds}
    tensors |= {"scalar": numpy.array(1.5), "empty": numpy.zeros((0, 4)), "large": generator.random(700_001)}
    file = safetensors.numpy.save(tensors, metadata={"format": "np"})
    client.put(BUCKET, "file.safetensors", file)
    assert same(load_file(URL), safetensors.numpy.load(file))


def test_any_box_is_what_numpy_cuts(client):
    generator = random.Random(16)
    whole = numpy.arange(3 * 4 * 70_000, dtype="u4").reshape(3, 4, 70_000)
    client.put(BUCKET, "file.safetensors", safetensors.numpy.save({"whole": whole, "other": whole[0, 0]}))
    for _ in range(60):
        bounds = [[generator.choice([None, None, 0, 1, 2, -1, 40_000]) for _ in range(2)] for _ in range(3)]
        index = tuple(slice(*pair) for pair in bounds[: generator.randint(0, 3)])
        loaded = load_file(URL, slices={"whole": index, "other": None}, client=client)
        assert same(loaded, {"whole": whole[index]}), index


def test_a_rank_reads_only_its_rows(target, client):
    weight = numpy.arange(MIB, dtype="u4").reshape(1024, 1024)
    client.put(BUCKET, "file.safetensors", safetensors.numpy.save({"weight": weight}))
    before = moved_by(target, "shm")
    loaded = load_file(URL, slices=lambda name, shape: slice(shape[0] // 4, shape[0] // 2))
    assert same(loaded, {"weight": weight[256:512]})
    assert MIB < moved_by(target, "shm") - before < MIB + 1000
    for slices, words in [({"wieght": slice(1)}, "no such tensor"), ({"weight": slice(0, 4, 2)}, "no step")]:
        with pytest.raises(ValueError, match=words):
            load_file(URL, slices=slices)


def test_a_sharded_model_loads_by_its_folder_or_its_index(client):
    tensors = {name: numpy.full(3, number) for number, name in enumerate("abc")}
    files = {"a": "one.safetensors", "b": "two.safetensors", "c": "two.safetensors"}
    for file in set(files.values()):
        own = {name: tensors[name] for name in files if files[name] == file}
        client.put(BUCKET, f"model/{file}", safetensors.numpy.save(own))
    assert same(load_model(f"s3://{BUCKET}/model"), tensors)

    client.put(BUCKET, "model/consolidated.safetensors", safetensors.numpy.save(tensors))
    with pytest.raises(kantele.FormatError, match="there is no index"):
        load_model(f"s3://{BUCKET}/model")
    index = "model/model.safetensors.index.json"
    for encoding in ("utf-8", "utf-8-sig", "utf-16"):
        client.put(BUCKET, index, json.dumps({"weight_map": files}).encode(encoding))
        assert same(load_model(f"kantele://{BUCKET}/model/"), tensors)
    assert same(load_model(f"s3://{BUCKET}/{index}"), tensors)

    for text, words in [
        (json.dumps({"weight_map": files | {"d": files["a"]}}), "lacks tensor 'd'"),
        ("[]", "weight_map"),
    ]:
        client.put(BUCKET, index, text.encode())
        with pytest.raises(kantele.FormatError, match=words):
            load_model(f"s3://{BUCKET}/model")
    with pytest.raises(FileNotFoundError, match=r"no \.safetensors file"):
        load_model(f"s3://{BUCKET}/elsewhere")


BAD_FILES = {
    "only 0 bytes": b"",
    "claims 18446744073709551615 bytes": b"\xff" * 16,
    "the file has 20": file_of({"a": TENSOR})[:20],
    "its tensors end at byte": file_of({"a": TENSOR})[:-1],
    "are not JSON": (30 * MIB).to_bytes(8, "little") + file_of({"a": TENSOR})[8:] + bytes(30 * MIB),
    "Expecting": file_of(b"{,}"),
    "recursion": file_of(b"[" * 100_000),
    "not a JSON object": file_of([]),
    "has 'a' twice": file_of(b'{"a": 1, "a": 1}'),
    "lacks a proper": file_of({"a": TENSOR | {"shape": [-2, -1]}}),
    "proper dtype": file_of({"a": TENSOR | {"data_offsets": [False, 8]}}),
    "unknown dtype 'F33'": file_of({"a": TENSOR | {"dtype": "F33"}}),
    "does not fit F32": file_of({"a": TENSOR | {"shape": [1 << 40]}}),
    "too large": file_of({"a": TENSOR | {"shape": [0, 1 << 70], "data_offsets": [0, 0]}}, b""),
    "end at byte 43980": file_of({"a": TENSOR | {"shape": [1 << 40], "data_offsets": [0, 1 << 42]}}),
    "overlaps another": file_of({"a": TENSOR, "b": TENSOR}),
}


@pytest.mark.parametrize("words", BAD_FILES)
def test_a_truncated_or_lying_header_is_named_and_allocates_little(client, words):
    client.put(BUCKET, "file.safetensors", BAD_FILES[words])
    tracemalloc.start()
    try:
        with pytest.raises(kantele.FormatError, match=rf"key 'file\.safetensors': .*{words}"):
            load_file(URL, client=client)
        assert tracemalloc.get_traced_memory()[1] < 4 * MIB
    finally:
        tracemalloc.stop()
