"""The files that the file system opens."""

import functools
import io
from typing import TYPE_CHECKING, Any

from fsspec.spec import AbstractBufferedFile

from .._client import Client, finish
from .._errors import ArgumentError
from .._native import Upload

if TYPE_CHECKING:
    from . import KanteleFileSystem


def read_range(client: Client, bucket: str, key: str, etag: str, wanted: range) -> bytes:
    data = bytearray(len(wanted))
    if wanted:
        client.get_into(bucket, key, data, wanted.start, etag=etag)
    return bytes(data)


class File(AbstractBufferedFile):
    """Reads one version of an object. What is written appears as a whole, when the file is closed."""

    fs: "KanteleFileSystem"
    # None while the file fits one part.
    _upload: Upload | None = None
    # What is left to be sent by `_publish`.
    _last_part = b""
    # Whether the file has been published or given up. A transaction commits or discards it even then.
    _is_settled = False

    @functools.cached_property
    def _object(self) -> tuple[str, str]:
        return self.fs._split(self.path)

    def _fetch_range(self, start: int, end: int) -> bytes:
        return read_range(self.fs.client, *self._object, self.details["ETag"], range(start, min(end, self.size)))

    def _upload_chunk(self, final: bool = False) -> bool:
        if final:
            self._last_part = self.buffer.getvalue()
            if self.autocommit:
                self._publish()
            return True
        client = self.fs.client
        try:
            self._upload = self._upload or finish(client._session.begin_upload(client._terms(), self._object))
            finish(client._session.add_part(client._terms(), self._upload, self.buffer.getvalue()))
        except BaseException:
            self.discard()
            raise
        return True

    def _publish(self) -> None:
        client = self.fs.client
        try:
            if self._upload is None:
                client.put(*self._object, self._last_part)
            else:
                if self._last_part:
                    finish(client._session.add_part(client._terms(), self._upload, self._last_part))
                finish(client._session.end_upload(client._terms(), self._upload, completes=True))
        except BaseException:
            self.discard()
            raise
        self._is_settled = True

    def commit(self) -> None:
        if self._is_settled:
            return
        # A text or compressing wrapper may still hold the file's end.
        if not self.closed:
            self.discard()
            raise ArgumentError("the file has not been stored, since it was still open at its commit", *self._object)
        self._publish()

    def discard(self) -> None:
        """Gives the file up, so that neither closing nor committing it stores anything."""
        if self._is_settled:
            return
        self.closed = self._is_settled = True
        if self._upload is not None:
            client = self.fs.client
            finish(client._session.end_upload(client._terms(), self._upload, completes=False))

    def __exit__(self, error_type: object, *_: object) -> None:
        # Half a file must not replace a whole one.
        if error_type is not None and self.mode != "rb":
            self.discard()
        self.close()


class CompressedFile(io.BufferedIOBase):
    """Closes a file with its compressor. fsspec leaves that to the garbage collector, which hides a failure."""

    def __init__(self, compressor: Any, file: File) -> None:
        self._compressor = compressor
        self._file = file

    def writable(self) -> bool:
        return True

    def write(self, data: Any) -> int:
        return int(self._compressor.write(data))

    def tell(self) -> int:
        return int(self._compressor.tell())

    def close(self) -> None:
        super().close()
        if self._file.closed:
            return
        try:
            self._compressor.close()
        except BaseException:
            self._file.discard()
            raise
        self._file.close()
