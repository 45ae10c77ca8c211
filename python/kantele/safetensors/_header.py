"""Reading a safetensors header. Nothing in it is believed before it has been checked against the object's size."""

import json
import math
import re
from collections import Counter
from typing import Any, NamedTuple

from .._client import Client
from .._errors import FormatError
from ._dtypes import DTYPES, Dtype

LENGTH_BYTES = 8
# The format's own limit.
HEADER_BYTES_MAX = 100_000_000
HEADER_STEP_BYTES = 1 << 20
DIMENSIONS_MAX = 64
# Of a tensor without its dimensions of length 0. The frameworks refuse more, even if there is no element.
ELEMENTS_MAX = 1 << 56
NOT_IN_JSON = re.compile(rb"[\x00-\x08\x0b\x0c\x0e-\x1f\xf8-\xff]")


class Stored(NamedTuple):
    """A tensor in an object."""

    name: str
    dtype: Dtype
    # As the frameworks hold it: for elements of less than a byte, the last dimension counts bytes.
    shape: tuple[int, ...]
    key: str
    etag: str
    start: int
    end: int


def read_header(client: Client, bucket: str, key: str) -> list[Stored]:
    """The tensors of one version of an object, in the order of their bytes."""
    info = client.head(bucket, key)

    def read(offset: int, size: int) -> bytearray:
        data = bytearray(size)
        client.get_into(bucket, key, data, offset, etag=info.etag)
        return data

    def refuse(reason: object) -> FormatError:
        return FormatError(f"it is not a whole safetensors file: {reason}", bucket, key)

    if info.size < LENGTH_BYTES:
        raise refuse(f"it has only {info.size} bytes")
    length = int.from_bytes(read(0, LENGTH_BYTES), "little")
    data_start = LENGTH_BYTES + length
    if data_start > info.size or length > HEADER_BYTES_MAX:
        raise refuse(f"its header claims {length} bytes, of at most {HEADER_BYTES_MAX}, and the file has {info.size}")
    text = bytearray()
    for offset in range(LENGTH_BYTES, data_start, HEADER_STEP_BYTES):
        text += read(offset, min(HEADER_STEP_BYTES, data_start - offset))
        # A length that lies reaches into the tensors, which shows long before all of it has been read.
        if NOT_IN_JSON.search(text, offset - LENGTH_BYTES):
            raise refuse(f"the {length} bytes that its header claims are not JSON")
    try:
        header = json.loads(text.decode(), object_pairs_hook=_without_repeats)
        return _tensors(header, key, info.etag, range(data_start, info.size))
    except (ValueError, RecursionError) as reason:
        raise refuse(reason) from None


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    fields = dict(pairs)
    if len(fields) < len(pairs):
        ((name, _),) = Counter(name for name, _ in pairs).most_common(1)
        raise ValueError(f"its header has {name!r} twice")
    return fields


def _tensors(header: Any, key: str, etag: str, data: range) -> list[Stored]:
    if not isinstance(header, dict):
        raise ValueError("its header is not a JSON object")
    header.pop("__metadata__", None)
    tensors = []
    for name, entry in header.items():
        dtype, shape, (start, end) = _parse_entry(name, entry)
        tensors.append(Stored(name, dtype, shape, key, etag, data.start + start, data.start + end))
    tensors.sort(key=lambda tensor: (tensor.start, tensor.end))

    reached = data.start
    for tensor in tensors:
        if tensor.start != reached:
            raise ValueError(f"tensor {tensor.name!r} overlaps another, or leaves a gap")
        reached = tensor.end
    if reached != data.stop:
        raise ValueError(f"its tensors end at byte {reached}, and the file has {data.stop} bytes")
    return tensors


def _are_counts(numbers: Any) -> bool:
    return isinstance(numbers, list) and all(type(number) is int and number >= 0 for number in numbers)


def _parse_entry(name: str, entry: Any) -> tuple[Dtype, tuple[int, ...], list[int]]:
    match entry:
        case {"dtype": str(dtype_name), "shape": shape, "data_offsets": [_, _] as offsets} if _are_counts(
            shape
        ) and _are_counts(offsets):
            pass
        case _:
            raise ValueError(f"tensor {name!r} lacks a proper dtype, shape or data_offsets")
    dtype = DTYPES.get(dtype_name)
    if dtype is None:
        raise ValueError(f"tensor {name!r} has the unknown dtype {dtype_name!r}")
    if len(shape) > DIMENSIONS_MAX or math.prod(filter(None, shape)) > ELEMENTS_MAX:
        raise ValueError(f"tensor {name!r} has a shape that is too large")
    size = offsets[1] - offsets[0]
    if math.prod(shape) * dtype.bits != 8 * size:
        raise ValueError(f"tensor {name!r} has {size} bytes, which does not fit {dtype_name} of shape {shape}")
    if dtype.bits < 8:
        row_bytes, odd_bits = divmod(shape[-1] * dtype.bits, 8)
        shape = [size] if odd_bits else [*shape[:-1], row_bytes]
    return dtype, tuple(shape), offsets
