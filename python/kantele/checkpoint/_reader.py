"""Loading a checkpoint. A rank reads only the part of each saved tensor that it needs."""

import io
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch.distributed.checkpoint.metadata import Metadata
from torch.distributed.checkpoint.planner import LoadItemType, LoadPlan, LoadPlanner, ReadItem
from torch.distributed.checkpoint.storage import StorageReader
from torch.futures import Future

from .._errors import FormatError
from .._native import private_buffer
from .._ranges import Box, Read, in_groups, plan_box, read_all
from ._place import Place
from ._writer import FORMAT_VERSION


class _Load(NamedTuple):
    reads: list[Read]
    # Hands what has been read to the planner.
    commit: Callable[[], None]


def _box_of(item: ReadItem) -> Box:
    return tuple(range(start, start + length) for start, length in zip(item.storage_offsets, item.lengths, strict=True))


def _copy(planner: LoadPlanner, item: ReadItem, source: torch.Tensor, target: torch.Tensor) -> None:
    target.copy_(source)
    planner.commit_tensor(item, target)


class Reader(Place, StorageReader):
    """Loads from `s3://bucket/folder` what `Writer` has saved, or torch's own writer, or s3torchconnector's."""

    def read_metadata(self, *args: Any, **kwargs: Any) -> Metadata:
        rank = kwargs.get("rank")
        # torch asks for a rank's metadata after any failure to read the common one, and that is then an older save's.
        if rank is not None and self._client.exists_many(self._bucket, [self._metadata_key(None)]) == [True]:
            raise FormatError("the folder's checkpoint is the one in .metadata", self._bucket, self._metadata_key(rank))
        return self._load_metadata(rank)

    def set_up_storage_reader(self, metadata: Metadata, is_coordinator: bool, *args: Any, **kwargs: Any) -> None:
        self._entries = metadata.storage_data

    def prepare_local_plan(self, plan: LoadPlan) -> LoadPlan:
        return plan

    def prepare_global_plan(self, plans: list[LoadPlan]) -> list[LoadPlan]:
        return plans

    def read_data(self, plan: LoadPlan, planner: LoadPlanner) -> Future[None]:
        loads = (self._plan_load(item, planner) for item in plan.items)
        for group in in_groups(loads, lambda load: sum(len(read.memory) for read in load.reads)):
            read_all(self._client, self._bucket, [read for load in group for read in load.reads])
            for load in group:
                load.commit()
        future: Future[None] = Future()
        future.set_result(None)
        return future

    def _plan_load(self, item: ReadItem, planner: LoadPlanner) -> _Load:
        entry = self._entries[item.storage_index]
        if not isinstance(entry, dict):
            return self._plan_stock_load(item, planner, entry)
        key = self._folder + entry["name"]
        if entry["version"] != FORMAT_VERSION:
            raise FormatError(f"it has format {entry['version']}, and this release {FORMAT_VERSION}", self._bucket, key)
        if item.type == LoadItemType.BYTE_IO:
            data = private_buffer(entry["size"])
            return _Load([Read(key, "", 0, data)], lambda: planner.load_bytes(item, io.BytesIO(data)))

        dtype = entry["dtype"]
        plan = plan_box(entry["shape"], dtype.itemsize, _box_of(item))
        target = self._target_of(item, planner, key)
        if math.prod(plan.shape) == 0:
            return _Load([], lambda: planner.commit_tensor(item, target))
        is_reachable = target.is_contiguous() and (target.is_cpu or target.is_cuda) and not target.is_conj()
        if is_reachable and plan.trim is None and target.dtype == dtype:
            memory = target.as_strided((target.numel(),), (1,)).view(torch.uint8)
            return _Load(list(plan.reads(key, "", 0, memory)), lambda: planner.commit_tensor(item, target))

        data = private_buffer(plan.size)
        source = torch.frombuffer(data, dtype=dtype).view(plan.shape)[plan.trim or ()]
        return _Load(list(plan.reads(key, "", 0, data)), lambda: _copy(planner, item, source, target))

    def _plan_stock_load(self, item: ReadItem, planner: LoadPlanner, entry: Any) -> _Load:
        """In torch's own format, an item is a range of a file, and a tensor is what `torch.save` makes."""
        key = self._folder + entry.relative_path
        if getattr(entry, "transform_descriptors", None):
            raise FormatError(f"it has been saved with {entry.transform_descriptors}", self._bucket, key)
        data = private_buffer(entry.length)

        def commit() -> None:
            if item.type == LoadItemType.BYTE_IO:
                planner.load_bytes(item, io.BytesIO(data))
                return
            saved = torch.load(io.BytesIO(data), map_location="cpu", weights_only=True)
            source = saved[tuple(slice(indexes.start, indexes.stop) for indexes in _box_of(item))]
            _copy(planner, item, source, self._target_of(item, planner, key))

        return _Load([Read(key, "", entry.offset, data)], commit)

    def _target_of(self, item: ReadItem, planner: LoadPlanner, key: str) -> torch.Tensor:
        target = planner.resolve_tensor(item).detach()
        if target.shape != item.lengths:
            cause = f"{item.dest_index.fqn!r} has the shape {tuple(target.shape)}, and not {tuple(item.lengths)}"
            raise FormatError(cause, self._bucket, key)
        return target
