"""The client."""

import itertools
import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal, NamedTuple, Self, TypeAlias, TypeVar

from ._errors import log_fallback
from ._native import Buffer, Call, Session, take_fallback
from ._tensors import with_exported

T = TypeVar("T")
# Anything contiguous with the buffer protocol or DLPack, or a list of such pieces that hold one value together.
Memory: TypeAlias = Any
Transport: TypeAlias = Literal["auto", "shm", "rdma", "http", "dc", "rc", "shim"]

# What one batch may have.
KEYS_MAX = 10_000


class _Terms(NamedTuple):
    timeout: float | None
    notify: int | None
    blocks: bool


@dataclass(frozen=True)
class ObjectInfo:
    key: str
    size: int
    etag: str
    # In seconds since 1970. Only a listing gives it.
    modified: float | None = None


def finish(call: Call[T]) -> T:
    """The result of a call that has blocked until its end."""
    try:
        return call.result()
    finally:
        _log_fallback()


def _log_fallback() -> None:
    if reason := take_fallback():
        log_fallback(reason)


def _listed(items: Iterable[T]) -> list[T]:
    """Enough of a batch's items to tell if they are too many."""
    if isinstance(items, str):
        raise TypeError("a batch needs a list, and this is one string")
    return items if type(items) is list else list(itertools.islice(items, KEYS_MAX + 1))


class Client:
    """A client of one S3 server. Threads may share it, and it goes on working in a forked child.

    A setting that is left out comes from the `AWS_*` variables or the AWS profile. The first call connects.
    `timeout` limits each whole call, in seconds, unless the call has its own. `request_timeout` limits the time for
    which one request makes no progress.
    """

    def __init__(
        self,
        endpoint_url: str | None = None,
        *,
        access_key: str | None = None,
        secret_key: str | None = None,
        session_token: str | None = None,
        region: str | None = None,
        ca_bundle: str | os.PathLike[str] | None = None,
        transport: Transport = "auto",
        allow_fallback: bool = True,
        timeout: float | None = None,
        request_timeout: float = 60,
        part_bytes: int = 16 << 20,
        in_flight: int = 4,
        rdma_device: str | None = None,
        rdma_address: str | None = None,
        gid_index: int | None = None,
        traffic_class: int = 0,
    ) -> None:
        self.__setstate__({name: value for name, value in locals().items() if name != "self"})

    def __getstate__(self) -> dict[str, Any]:
        return self._settings

    def __setstate__(self, settings: dict[str, Any]) -> None:
        self._settings = settings
        self._session = Session(settings)

    def _terms(self, timeout: float | None = None, notify: int | None = None, *, blocks: bool = True) -> _Terms:
        # Nothing else logs for the calls that were submitted.
        _log_fallback()
        return _Terms(self._settings["timeout"] if timeout is None else timeout, notify, blocks)

    def close(self) -> None:
        """Lets go of the registered pools, and refuses further calls. Calls that have been submitted go on."""
        self._session.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    def transport(self) -> str:
        """How payloads move: "shm", "http", or by RDMA "dc", "rc" or "shim"."""
        return finish(self._session.transport(self._terms()))[0]

    @property
    def transport_reason(self) -> str:
        """Why that transport has been chosen."""
        return finish(self._session.transport(self._terms()))[1]

    def allocate(self, size: int) -> Buffer:
        """Zeroed memory that every transport reaches without a copy. Setting it up is slow, so keep it."""
        return self._session.allocate(size)

    def register(self, pool: Memory) -> None:
        """Holds someone else's memory until `unregister` or `close`, so that slices of it take the fast path."""
        with_exported(self._session.register, pool)

    def unregister(self, pool: Memory) -> None:
        with_exported(self._session.unregister, pool)

    def staging_reason(self, memory: Memory) -> str | None:
        """Why payloads are copied once more on their way to and from this memory, or None if they are not."""
        return finish(with_exported(partial(self._session.staging_reason, self._terms()), memory))

    def put(self, bucket: str, key: str, data: Memory, *, timeout: float | None = None) -> None:
        finish(with_exported(partial(self._session.put, self._terms(timeout), (bucket, key)), data))

    def get(self, bucket: str, key: str, *, timeout: float | None = None) -> Buffer:
        return finish(self._session.get(self._terms(timeout), (bucket, key)))

    def get_into(
        self,
        bucket: str,
        key: str,
        memory: Memory,
        offset: int = 0,
        *,
        etag: str | None = None,
        timeout: float | None = None,
    ) -> int:
        """Fills the memory from that byte of the object on, as far as the object goes, and returns the byte count.

        With `etag`, it fails with the status 412 if the object is another version.
        """
        submit = partial(self._session.get_into, self._terms(timeout), (bucket, key), offset=offset, etag=etag or "")
        return finish(with_exported(submit, memory))

    def head(self, bucket: str, key: str, *, timeout: float | None = None) -> ObjectInfo:
        return ObjectInfo(key, *finish(self._session.head(self._terms(timeout), (bucket, key))))

    def delete(self, bucket: str, key: str, *, timeout: float | None = None) -> None:
        finish(self._session.delete(self._terms(timeout), (bucket, key)))

    def copy(self, from_bucket: str, from_key: str, bucket: str, key: str, *, timeout: float | None = None) -> None:
        finish(self._session.copy(self._terms(timeout), (from_bucket, from_key), (bucket, key)))

    def exists_many(self, bucket: str, keys: Iterable[str], *, timeout: float | None = None) -> list[bool]:
        """Whether each key has an object. As all batches do, it takes up to 10,000 keys, and can raise `BatchError`."""
        return finish(self._session.exists_many(self._terms(timeout), (bucket, _listed(keys))))

    def put_many(
        self, bucket: str, keys: Iterable[str], memories: Iterable[Memory], *, timeout: float | None = None
    ) -> None:
        finish(self._put_many(self._terms(timeout), bucket, keys, memories))

    def get_many(
        self,
        bucket: str,
        keys: Iterable[str],
        memories: Iterable[Memory],
        offsets: Sequence[int] | None = None,
        *,
        etags: Sequence[str] | None = None,
        exact: bool = False,
        timeout: float | None = None,
    ) -> list[int | None]:
        """Does `get_into` for each key, and returns each byte count, or None for a missing key.

        With `exact`, an object also counts as missing unless it ends just where its memory does.
        """
        return finish(self._get_many(self._terms(timeout), bucket, keys, memories, offsets, etags, exact))

    def delete_many(self, bucket: str, keys: Iterable[str], *, timeout: float | None = None) -> None:
        finish(self._session.delete_many(self._terms(timeout), (bucket, _listed(keys))))

    def submit_exists_many(
        self, bucket: str, keys: Iterable[str], *, timeout: float | None = None, notify: int | None = None
    ) -> Call[list[bool]]:
        """Begins `exists_many`, and returns at once. The eventfd `notify` is incremented when the call has ended."""
        return self._session.exists_many(self._terms(timeout, notify, blocks=False), (bucket, _listed(keys)))

    def submit_put_many(
        self,
        bucket: str,
        keys: Iterable[str],
        memories: Iterable[Memory],
        *,
        timeout: float | None = None,
        notify: int | None = None,
    ) -> Call[None]:
        return self._put_many(self._terms(timeout, notify, blocks=False), bucket, keys, memories)

    def submit_get_many(
        self,
        bucket: str,
        keys: Iterable[str],
        memories: Iterable[Memory],
        offsets: Sequence[int] | None = None,
        *,
        etags: Sequence[str] | None = None,
        exact: bool = False,
        timeout: float | None = None,
        notify: int | None = None,
    ) -> Call[list[int | None]]:
        return self._get_many(self._terms(timeout, notify, blocks=False), bucket, keys, memories, offsets, etags, exact)

    def submit_delete_many(
        self, bucket: str, keys: Iterable[str], *, timeout: float | None = None, notify: int | None = None
    ) -> Call[None]:
        return self._session.delete_many(self._terms(timeout, notify, blocks=False), (bucket, _listed(keys)))

    def _put_many(self, terms: _Terms, bucket: str, keys: Iterable[str], memories: Iterable[Memory]) -> Call[None]:
        return with_exported(partial(self._session.put_many, terms, (bucket, _listed(keys))), _listed(memories))

    def _get_many(
        self,
        terms: _Terms,
        bucket: str,
        keys: Iterable[str],
        memories: Iterable[Memory],
        offsets: Sequence[int] | None,
        etags: Sequence[str] | None,
        exact: bool,
    ) -> Call[list[int | None]]:
        submit = partial(
            self._session.get_many,
            terms,
            (bucket, _listed(keys)),
            offsets=None if offsets is None else _listed(offsets),
            etags=None if etags is None else _listed(etags),
            is_exact=exact,
        )
        return with_exported(submit, _listed(memories))

    def create_bucket(self, bucket: str) -> None:
        finish(self._session.create_bucket(self._terms(), bucket))

    def delete_bucket(self, bucket: str) -> None:
        finish(self._session.delete_bucket(self._terms(), bucket))

    def list_buckets(self) -> list[str]:
        return finish(self._session.list_buckets(self._terms()))

    def list_objects(self, bucket: str, prefix: str = "") -> Iterator[ObjectInfo]:
        """The objects whose keys start with the prefix, in the order of their keys."""
        for objects, _ in self._pages(bucket, prefix, ""):
            yield from objects

    def list_folder(self, bucket: str, prefix: str = "") -> Iterator[ObjectInfo | str]:
        """As `list_objects`, but keys with a slash behind the prefix come as one string, which ends in that slash."""
        for objects, prefixes in self._pages(bucket, prefix, "/"):
            yield from prefixes
            yield from objects

    def _pages(self, bucket: str, prefix: str, delimiter: str) -> Iterator[tuple[list[ObjectInfo], list[str]]]:
        continuation = None
        while True:
            page = self._session.list_page(self._terms(), bucket, prefix, delimiter, continuation)
            objects, prefixes, continuation = finish(page)
            yield [ObjectInfo(*fields) for fields in objects], prefixes
            if continuation is None:
                return


def delete_all(client: Client, bucket: str, keys: list[str]) -> None:
    """Deletes any number of keys, batch after batch."""
    for start in range(0, len(keys), KEYS_MAX):
        client.delete_many(bucket, keys[start : start + KEYS_MAX])
