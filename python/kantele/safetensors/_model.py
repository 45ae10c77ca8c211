"""Finding the tensors of a model that may be in several files."""

import json
import posixpath

from .._client import Client
from .._errors import FormatError, NotFoundError
from .._urls import as_folder
from ._header import HEADER_BYTES_MAX, Stored, read_header

SUFFIX = ".safetensors"
INDEX_SUFFIX = ".safetensors.index.json"
USUAL_NAME = "model"


def find_tensors(client: Client, bucket: str, key: str) -> list[Stored]:
    """The tensors of a file, of the files that an index names, or of a folder."""
    if key.endswith(SUFFIX):
        return read_header(client, bucket, key)
    if key.endswith(INDEX_SUFFIX):
        return _of_index(client, bucket, key)

    folder = as_folder(key)
    keys = [entry.key for entry in client.list_folder(bucket, folder) if not isinstance(entry, str)]
    for usual in (folder + USUAL_NAME + INDEX_SUFFIX, folder + USUAL_NAME + SUFFIX):
        if usual in keys:
            return find_tensors(client, bucket, usual)
    indexes = [key for key in keys if key.endswith(INDEX_SUFFIX)]
    if len(indexes) > 1:
        raise FormatError(f"the folder has several indexes; name one of {indexes}", bucket, folder)
    if indexes:
        return _of_index(client, bucket, indexes[0])
    return _of_files(client, bucket, folder, [key for key in keys if key.endswith(SUFFIX)])


def _of_files(client: Client, bucket: str, folder: str, keys: list[str]) -> list[Stored]:
    if not keys:
        raise NotFoundError(f"the folder has no {SUFFIX} file", bucket, folder)
    tensors: dict[str, Stored] = {}
    for key in keys:
        for tensor in read_header(client, bucket, key):
            other = tensors.setdefault(tensor.name, tensor)
            if other is not tensor:
                raise FormatError(f"tensor {tensor.name!r} is in {other.key!r} too, and there is no index", bucket, key)
    return list(tensors.values())


def _of_index(client: Client, bucket: str, key: str) -> list[Stored]:
    try:
        if client.head(bucket, key).size > HEADER_BYTES_MAX:
            raise ValueError(f"it has more than {HEADER_BYTES_MAX} bytes")
        files = json.loads(bytes(client.get(bucket, key)))["weight_map"]
        key_of = {name: posixpath.join(posixpath.dirname(key), file) for name, file in files.items()}
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as reason:
        raise FormatError(f"it is not JSON with a weight_map of names and files: {reason}", bucket, key) from None
    tensors = [
        tensor
        for file in sorted(set(key_of.values()))
        for tensor in read_header(client, bucket, file)
        if key_of.get(tensor.name) == file
    ]
    for name in key_of.keys() - {tensor.name for tensor in tensors}:
        raise FormatError(f"it lacks tensor {name!r}, which {key!r} puts there", bucket, key_of[name])
    return tensors
