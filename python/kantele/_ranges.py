"""Reading tensors, or boxes of them, out of objects."""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

from ._client import KEYS_MAX, Client
from ._errors import FormatError, NotFoundError

T = TypeVar("T")
# For each dimension, the indexes that are wanted. Each range has a step of 1.
Box = tuple[range, ...]

# Long ranges are cut to this size, so that staging memory stays in the processor's cache, and several move at once.
RANGE_BYTES_MAX = 2 << 20
# The target reads whole chunks of 64 KiB. So rows that are shorter than this are read with the gaps between them.
RUN_BYTES_MIN = 128 << 10
# How much is loaded or saved at a time, which bounds the temporary copies.
GROUP_BYTES = 1 << 30


class Read(NamedTuple):
    """Bytes of an object, and the memory that they fill."""

    key: str
    # Empty for any version.
    etag: str
    offset: int
    # A vector of bytes that can be sliced.
    memory: Any


class BoxPlan(NamedTuple):
    """How a box is read out of a tensor that is stored row after row."""

    # The shape of what is read, which is the box or more.
    shape: tuple[int, ...]
    # Where the box is in that, or None if it is all of it.
    trim: tuple[slice, ...] | None
    # The runs that are read, all of one length, by their offsets in the tensor.
    offsets: list[int]
    run_bytes: int

    @property
    def size(self) -> int:
        return len(self.offsets) * self.run_bytes

    def reads(self, key: str, etag: str, start: int, memory: Any) -> Iterator[Read]:
        """The reads that fill a vector of `size` bytes from a tensor that begins at `start` of an object."""
        for index, offset in enumerate(self.offsets):
            yield Read(key, etag, start + offset, memory[index * self.run_bytes : (index + 1) * self.run_bytes])


def plan_box(shape: Sequence[int], element_bytes: int, box: Box) -> BoxPlan:
    if any(len(indexes) == 0 for indexes in box):
        return BoxPlan(tuple(map(len, box)), None, [], 0)
    strides = [element_bytes * math.prod(shape[dimension + 1 :]) for dimension in range(len(shape))]
    read = list(box)
    offsets = [0]
    run_bytes = element_bytes * math.prod(shape)
    for cut in reversed(range(len(shape))):
        if len(box[cut]) == shape[cut]:
            continue
        run_count = math.prod(map(len, box[:cut]))
        if run_count > 1 and len(box[cut]) * strides[cut] < RUN_BYTES_MIN:
            read[cut] = range(shape[cut])
            continue
        corners = itertools.product(*box[:cut], box[cut][:1])
        offsets = [sum(index * stride for index, stride in zip(corner, strides, strict=False)) for corner in corners]
        run_bytes = len(box[cut]) * strides[cut]
        break
    trim = tuple(slice(own.start - all.start, own.stop - all.start) for own, all in zip(box, read, strict=True))
    return BoxPlan(tuple(map(len, read)), None if tuple(read) == box else trim, offsets, run_bytes)


def in_groups(items: Iterable[T], size_of: Callable[[T], int]) -> Iterator[list[T]]:
    """Runs of the items, each of which fits a batch, and ends once it has `GROUP_BYTES`."""
    group: list[T] = []
    size = 0
    for item in items:
        group.append(item)
        size += size_of(item)
        if size >= GROUP_BYTES or len(group) == KEYS_MAX:
            yield group
            group = []
            size = 0
    if group:
        yield group


def read_all(client: Client, bucket: str, reads: Iterable[Read]) -> None:
    """Fills the memory of each read, or raises."""
    ranges = (
        Read(read.key, read.etag, read.offset + at, read.memory[at : at + RANGE_BYTES_MAX])
        for read in reads
        for at in range(0, len(read.memory), RANGE_BYTES_MAX)
    )
    while batch := list(itertools.islice(ranges, KEYS_MAX)):
        keys, etags, offsets, memories = zip(*batch, strict=True)
        counts = client.get_many(bucket, keys, memories, offsets, etags=etags)
        for read, count in zip(batch, counts, strict=True):
            if count is None:
                raise NotFoundError("the object has been deleted", bucket, read.key)
            if count < len(read.memory):
                raise FormatError(f"the object ends too early, at byte {read.offset + count}", bucket, read.key)
