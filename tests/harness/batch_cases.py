"""What the Python client must do by every transport.

The class's user gives the fixtures `client`, and `pool`, a writable memoryview of `POOL_BYTES`.
"""

import random

import kantele
import pytest

from .python import BUCKET
from .target import MIB, random_bytes

POOL_BYTES = 8 * MIB
SIZES = [0, 1, 4096, 16_384, 65_535, 65_537, 262_144, 300_001, MIB + 4096]
GUARD = 0xA5


def cut(pool, sizes, gap=0):
    """Slices of these sizes, with a gap before each."""
    slices, end = [], 0
    for size in sizes:
        slices.append(pool[end + gap : end + gap + size])
        end += gap + size
    return slices


def store(client, pool, values):
    slices = cut(pool, map(len, values.values()))
    for memory, value in zip(slices, values.values(), strict=True):
        memory[:] = value
    client.put_many(BUCKET, values, slices)
    pool[:] = bytes([GUARD]) * len(pool)


class BatchCases:
    @pytest.mark.parametrize("gap", [0, 4096, 3])
    def test_values_come_back_and_nothing_beside_them_is_written(self, client, pool, gap):
        values = {f"sizes/{size}": random_bytes(size, size + gap) for size in SIZES}
        store(client, pool, values)
        keys = [*values, "missing"]
        rooms = [size + -size % 4096 + 4096 for size in [*SIZES, 100]]
        expected = bytearray(pool)
        for memory, value in zip(cut(memoryview(expected), rooms, gap), values.values(), strict=False):
            memory[: len(value)] = value

        assert client.exists_many(BUCKET, keys) == [True] * len(SIZES) + [False]
        assert client.get_many(BUCKET, keys, cut(pool, rooms, gap)) == [*SIZES, None]
        assert bytes(pool) == expected
        client.delete_many(BUCKET, keys[1:])
        assert client.exists_many(BUCKET, keys) == [True] + [False] * len(SIZES)

    def test_values_are_gathered_and_scattered_in_ranges(self, client, pool):
        generator = random.Random(16)
        for _ in range(4):
            pool[: 2 * MIB] = generator.randbytes(2 * MIB)
            sizes = [generator.choice([0, 7, 4096, 65_536, 262_144, 270_001]) for _ in range(6)]
            pieces = cut(pool, sizes, gap=generator.choice([0, 5, 4096]))
            generator.shuffle(pieces)
            value = b"".join(pieces)
            client.put_many(BUCKET, ["joined"], [pieces])
            assert client.get(BUCKET, "joined") == value

            offset = generator.choice([0, 1, 65_536, len(value)]) % (len(value) + 1)
            generator.shuffle(pieces)
            assert client.get_many(BUCKET, ["joined"], [pieces], [offset]) == [len(value) - offset]
            assert b"".join(pieces)[: len(value) - offset] == value[offset:]

    def test_a_bad_key_fails_alone(self, client, pool):
        pool[:4] = b"abcd"
        keys = ["first", "", "k" * 1025, "last <&> ü+%"]
        with pytest.raises(kantele.BatchError, match="2 of 4 keys failed") as caught:
            client.put_many(BUCKET, keys, cut(pool, [1] * 4))
        assert [getattr(result, "key", None) for result in caught.value.results] == [None, "", keys[2], None]

        etags = ['"0"', "", client.head(BUCKET, "first").etag, ""]
        with pytest.raises(kantele.BatchError) as caught:
            client.get_many(BUCKET, ["first"] * 3 + keys[3:], cut(pool, [9] * 4), [0, 2, 0, 0], etags=etags)
        assert [getattr(result, "status", result) for result in caught.value.results] == [412, 416, 1, 1]
        assert (pool[18], pool[27]) == tuple(b"ad")

    def test_exact_takes_an_object_of_another_size_for_missing(self, client, pool):
        client.put(BUCKET, "five", b"12345")
        assert client.get_many(BUCKET, ["five"] * 3, cut(pool, [4, 5, 6]), exact=True) == [None, 5, None]

    def test_one_object_goes_in_and_out(self, client, pool):
        value = random_bytes(700_000)
        pool[: len(value)] = value
        client.put(BUCKET, "one", pool[: len(value)])
        assert client.get(BUCKET, "one") == value
        assert client.get_into(BUCKET, "one", pool[MIB:], offset=11) == len(value) - 11
        assert pool[MIB : MIB + len(value) - 11] == value[11:]
        assert client.get_into(BUCKET, "one", pool, offset=len(value)) == 0

    def test_errors_name_the_bucket_the_key_and_the_cause(self, client, pool):
        with pytest.raises(FileNotFoundError, match=r"bucket 'bucket', key 'nothing': .*NoSuchKey"):
            client.get(BUCKET, "nothing")
        with pytest.raises(kantele.NotFoundError, match=r"bucket 'nowhere': .*NoSuchBucket"):
            client.get_many("nowhere", ["a"], [pool[:10]])
