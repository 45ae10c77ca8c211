"""Saving a checkpoint.

Invariants:
- A save writes only keys that no other save has. So until its metadata is stored, the checkpoint is the one before.
- Objects are deleted only after the checkpoint that they belong to has been replaced.
"""

import io
import itertools
import pickle
import uuid
from typing import Any

from torch.distributed.checkpoint.metadata import Metadata, StorageMeta
from torch.distributed.checkpoint.planner import SavePlan, SavePlanner
from torch.distributed.checkpoint.storage import StorageWriter, WriteResult
from torch.futures import Future

from .._client import Client, delete_all
from .._errors import ArgumentError, Error, FormatError, NotFoundError, log
from .._ranges import in_groups
from ._place import CheckpointId, Place, metadata_name

FORMAT_VERSION = 1


class Writer(Place, StorageWriter):
    """Saves to `s3://bucket/folder`. Without `overwrite`, a save is refused if a checkpoint is there when it begins."""

    def __init__(self, url: CheckpointId, *, overwrite: bool = True, client: Client | None = None) -> None:
        super().__init__(url, client=client)
        self._overwrites = overwrite
        self._metadata_rank: int | None = None

    def set_up_storage_writer(self, is_coordinator: bool, *args: Any, **kwargs: Any) -> None:
        self._metadata_rank = None if kwargs.get("use_collectives", True) else kwargs.get("rank")

    def storage_meta(self) -> StorageMeta:
        return StorageMeta(checkpoint_id=self.checkpoint_id)

    def prepare_local_plan(self, plan: SavePlan) -> SavePlan:
        keys = [self._metadata_key(None), self._metadata_key(self._metadata_rank or 0)]
        has_common, has_own = self._client.exists_many(self._bucket, keys)
        if not self._overwrites and (has_common or has_own):
            raise ArgumentError("a checkpoint is there already, and overwrite is off", self._bucket, self._folder)
        if has_common and self._metadata_rank is not None:
            cause = "a checkpoint that was saved with collectives is there, and a load would prefer it to this one"
            raise ArgumentError(cause, self._bucket, self._folder)
        return plan

    def prepare_global_plan(self, plans: list[SavePlan]) -> list[SavePlan]:
        return plans

    def write_data(self, plan: SavePlan, planner: SavePlanner) -> Future[list[WriteResult]]:
        own_folder = f"data/{uuid.uuid4().hex}"
        results = []

        def describe(number: int, item: Any) -> tuple[WriteResult, Any]:
            data = planner.resolve_data(item)
            entry: dict[str, Any] = {"version": FORMAT_VERSION, "name": f"{own_folder}/{number}"}
            if isinstance(data, io.BytesIO):
                memory: Any = data.getbuffer()
            else:
                memory = data.detach().resolve_conj().resolve_neg().contiguous()
                memory = memory if memory.is_cuda else memory.cpu()
                entry |= {"shape": tuple(memory.shape), "dtype": memory.dtype}
            entry["size"] = memory.nbytes
            return WriteResult(item.index, memory.nbytes, entry), memory

        described = itertools.starmap(describe, enumerate(plan.items))
        for group in in_groups(described, lambda pair: pair[0].size_in_bytes):
            keys = [self._folder + result.storage_data["name"] for result, _ in group]
            self._client.put_many(self._bucket, keys, [memory for _, memory in group])
            results += [result for result, _ in group]

        future: Future[list[WriteResult]] = Future()
        future.set_result(results)
        return future

    def finish(self, metadata: Metadata, results: list[list[WriteResult]]) -> None:
        metadata.storage_data = {result.index: result.storage_data for of_rank in results for result in of_rank}
        metadata.storage_meta = self.storage_meta()
        replaced = self._names_saved_by(self._metadata_rank)
        if self._metadata_rank is None:
            for rank in self._ranks_with_metadata():
                replaced |= {metadata_name(rank), *self._names_saved_by(rank)}
        self._client.put(self._bucket, self._metadata_key(self._metadata_rank), pickle.dumps(metadata))

        keys = [self._folder + name for name in replaced - _names_in(metadata)]
        try:
            delete_all(self._client, self._bucket, keys)
        except Error as error:
            log.warning("the checkpoint has been saved, but some of the one that it replaced is left: %s", error)

    def _names_saved_by(self, rank: int | None) -> set[str]:
        try:
            return _names_in(self._load_metadata(rank))
        except (NotFoundError, FormatError):
            return set()


def _names_in(metadata: Metadata) -> set[str]:
    """The objects that hold a checkpoint's data, in our format or in torch's."""
    entries = (metadata.storage_data or {}).values()
    return {entry["name"] if isinstance(entry, dict) else entry.relative_path for entry in entries}
