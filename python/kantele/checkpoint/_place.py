"""Where a checkpoint's objects are."""

import os
import pickle
import re

from torch.distributed.checkpoint.metadata import Metadata

from .._client import Client
from .._errors import ArgumentError, FormatError
from .._urls import as_folder, split_url

CheckpointId = str | os.PathLike[str]


def metadata_name(rank: int | None) -> str:
    """The names are torch's. Ranks that save without collectives each have their own metadata."""
    return ".metadata" if rank is None else f"__{rank}.metadata"


class Place:
    """What the writer and the reader share: a client, and a folder in a bucket."""

    def __init__(self, url: CheckpointId, *, client: Client | None = None) -> None:
        self._client = client or Client()
        self._move_to(url)

    def _move_to(self, url: CheckpointId) -> None:
        self._bucket, key = split_url(url)
        self._folder = as_folder(key)
        self.checkpoint_id = url

    def reset(self, checkpoint_id: CheckpointId | None = None) -> None:
        if checkpoint_id:
            self._move_to(checkpoint_id)

    @classmethod
    def validate_checkpoint_id(cls, checkpoint_id: CheckpointId) -> bool:
        try:
            split_url(checkpoint_id)
        except ArgumentError:
            return False
        return True

    def _metadata_key(self, rank: int | None) -> str:
        return self._folder + metadata_name(rank)

    def _ranks_with_metadata(self) -> list[int]:
        objects = self._client.list_objects(self._bucket, self._folder + "__")
        matches = (re.fullmatch(r"__([0-9]+)\.metadata", info.key.removeprefix(self._folder)) for info in objects)
        return [int(match[1]) for match in matches if match]

    def _load_metadata(self, rank: int | None) -> Metadata:
        key = self._metadata_key(rank)
        pickled = self._client.get(self._bucket, key)
        try:
            metadata = pickle.loads(pickled)
        except Exception as reason:
            raise FormatError(f"it is not a checkpoint's metadata: {reason}", self._bucket, key) from reason
        if not isinstance(metadata, Metadata):
            raise FormatError("it is not a checkpoint's metadata", self._bucket, key)
        return metadata
