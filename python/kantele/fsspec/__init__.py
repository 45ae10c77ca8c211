"""The file system `kantele://bucket/key` for fsspec. A folder is a prefix of keys, as in s3fs."""

import datetime
import glob
import itertools
from typing import Any

from fsspec.compression import compr
from fsspec.core import get_compression
from fsspec.spec import AbstractFileSystem

from .._client import Client, ObjectInfo, delete_all
from .._errors import NotFoundError
from .._urls import as_folder
from ._files import CompressedFile, File, read_range

__all__ = ["KanteleFileSystem"]

# A file that is written is cut into parts of this size or more, and may have 10,000.
_PART_BYTES = 64 << 20
# S3's least size for a part that is not the last.
_PART_BYTES_MIN = 5 << 20


def _folder_entry(path: str) -> dict[str, Any]:
    return {"name": path.rstrip("/"), "size": 0, "type": "directory"}


def _file_entry(bucket: str, info: ObjectInfo) -> dict[str, Any]:
    entry = {"name": f"{bucket}/{info.key}", "size": info.size, "type": "file", "ETag": info.etag}
    return entry if info.modified is None else entry | {"mtime": info.modified}


def _raise_unless_missing(error: OSError) -> None:
    if not isinstance(error, FileNotFoundError):
        raise error


class KanteleFileSystem(AbstractFileSystem):
    """Takes the keywords of `kantele.Client`. It caches no listings."""

    protocol = "kantele"

    def __init__(self, use_listings_cache: bool = False, **client_settings: Any) -> None:
        super().__init__()
        self.client = Client(**client_settings)

    def _split(self, path: str) -> tuple[str, str]:
        bucket, _, key = self._strip_protocol(path).lstrip("/").partition("/")
        return bucket, key

    def ls(self, path: str, detail: bool = True, **kwargs: Any) -> list[Any]:
        bucket, key = self._split(path)
        if bucket:
            folder = as_folder(key)
            entries = [
                _folder_entry(f"{bucket}/{entry}") if isinstance(entry, str) else _file_entry(bucket, entry)
                for entry in self.client.list_folder(bucket, folder)
                # Other tools mark a folder by an object of its name.
                if isinstance(entry, str) or entry.key != folder
            ]
            if not entries and (own := self.info(path))["type"] == "file":
                entries = [own]
        else:
            entries = [_folder_entry(name) for name in self.client.list_buckets()]
        entries.sort(key=lambda entry: entry["name"])
        return entries if detail else [entry["name"] for entry in entries]

    def info(self, path: str, **kwargs: Any) -> dict[str, Any]:
        bucket, key = self._split(path)
        if not bucket:
            return _folder_entry("")
        if key:
            try:
                return _file_entry(bucket, self.client.head(bucket, key))
            except NotFoundError:
                pass
        first = next(self.client.list_folder(bucket, as_folder(key)), None)
        if key and first is None:
            raise NotFoundError("there is no such file or folder", bucket, key)
        return _folder_entry(f"{bucket}/{key}")

    def _type_of(self, path: str) -> str | None:
        try:
            return str(self.info(path)["type"])
        except FileNotFoundError:
            return None

    # fsspec's own versions of the next four take every failure for an absence, and so an outage for an empty bucket.

    def exists(self, path: str, **kwargs: Any) -> bool:
        return self._type_of(path) is not None

    def isfile(self, path: str) -> bool:
        return self._type_of(path) == "file"

    def isdir(self, path: str) -> bool:
        return self._type_of(path) == "directory"

    def walk(
        self, path: str, maxdepth: int | None = None, topdown: bool = True, on_error: Any = None, **kwargs: Any
    ) -> Any:
        return super().walk(path, maxdepth, topdown, on_error or _raise_unless_missing, **kwargs)

    def modified(self, path: str) -> datetime.datetime:
        bucket, key = self._split(path)
        first = next(self.client.list_objects(bucket, key), None)
        if first is None or first.key != key or first.modified is None:
            raise NotFoundError("there is no such file", bucket, key)
        return datetime.datetime.fromtimestamp(first.modified, datetime.UTC)

    def mkdir(self, path: str, create_parents: bool = True, **kwargs: Any) -> None:
        """Makes the path's bucket. A folder in it exists for as long as it has files."""
        bucket, key = self._split(path)
        if not self.exists(bucket):
            if key and not create_parents:
                raise NotFoundError("the bucket does not exist", bucket)
            self.client.create_bucket(bucket)
        elif not key:
            raise FileExistsError(path)

    def makedirs(self, path: str, exist_ok: bool = False) -> None:
        if not exist_ok and self.exists(path):
            raise FileExistsError(path)
        bucket, _ = self._split(path)
        if not self.exists(bucket):
            self.client.create_bucket(bucket)

    def rmdir(self, path: str) -> None:
        bucket, key = self._split(path)
        if not key:
            self.client.delete_bucket(bucket)
        elif self.ls(path):
            raise OSError(f"{path!r} is not an empty folder")
        else:
            self.client.delete(bucket, as_folder(key))

    def _rm(self, path: str) -> None:
        self.client.delete(*self._split(path))

    def rm(self, path: str | list[str], recursive: bool = False, maxdepth: int | None = None) -> None:
        if not recursive and isinstance(path, str) and not glob.has_magic(path) and self.info(path)["type"] != "file":
            raise IsADirectoryError(path)
        paths = sorted(map(self._split, self.expand_path(path, recursive=recursive, maxdepth=maxdepth)))
        for bucket, of_bucket in itertools.groupby(paths, lambda split: split[0]):
            keys = [key for _, key in of_bucket]
            is_whole_bucket = "" in keys
            keys = [key for key in keys if key]
            if recursive:
                keys += [as_folder(key) for key in keys]
            delete_all(self.client, bucket, keys)
            if is_whole_bucket:
                self.client.delete_bucket(bucket)

    def cp_file(self, path1: str, path2: str, **kwargs: Any) -> None:
        if self.info(path1)["type"] == "file":
            self.client.copy(*self._split(path1), *self._split(path2))

    def cat_file(self, path: str, start: int | None = None, end: int | None = None, **kwargs: Any) -> bytes:
        bucket, key = self._split(path)
        if start is None and end is None:
            return bytes(self.client.get(bucket, key))
        info = self.client.head(bucket, key)
        wanted = range(info.size)[start:end]
        return read_range(self.client, bucket, key, info.etag, wanted)

    def pipe_file(self, path: str, value: Any, mode: str = "overwrite", **kwargs: Any) -> None:
        if mode == "create" and self.exists(path):
            raise FileExistsError(path)
        if self._intrans:
            with self.open(path, "wb") as file:
                file.write(value)
        else:
            self.client.put(*self._split(path), value)

    def open(
        self,
        path: str,
        mode: str = "rb",
        block_size: int | None = None,
        cache_options: Any = None,
        compression: str | None = None,
        **kwargs: Any,
    ) -> Any:
        # For text, fsspec calls this again in the binary mode.
        if compression is None or mode not in ("wb", "xb"):
            return super().open(path, mode, block_size, cache_options, compression, **kwargs)
        compress = compr[get_compression(path, compression)]
        file = super().open(path, mode, block_size, cache_options, **kwargs)
        return CompressedFile(compress(file, mode="w"), file)

    def _open(self, path: str, mode: str = "rb", block_size: int | None = None, **kwargs: Any) -> File:
        if mode == "ab":
            raise NotImplementedError("an object cannot be appended to")
        if mode == "xb" and self.exists(path):
            raise FileExistsError(path)
        if mode != "rb":
            block_size = max(block_size or _PART_BYTES, _PART_BYTES_MIN)
        file = File(self, path, mode, block_size or "default", **kwargs)
        if mode == "rb" and file.details["type"] != "file":
            raise IsADirectoryError(path)
        return file
