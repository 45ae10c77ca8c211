"""What the serving engines' adapters share: a bucket as a cache, in which every failure is a miss."""

import os
import time
from collections.abc import Callable, Sequence
from typing import Any

from ._client import KEYS_MAX, Client, Memory
from ._errors import ArgumentError, BatchError, Error, log
from ._native import Call
from ._urls import as_folder

# An engine can compute its values anew, so it should not wait for long.
TIMEOUT_SECONDS = 10.0
LOG_INTERVAL_SECONDS = 10.0


class Task:
    """A lookup, a load or a store of any number of keys, which runs in the background."""

    def __init__(
        self,
        cache: "KvCache",
        submit: Callable[[slice], Call[Any]],
        key_count: int,
        is_success: Callable[[Any], bool],
        notify: int | None,
    ) -> None:
        self._cache = cache
        self._is_success = is_success
        # Each batch's call, or None if it could not be submitted, and the number of its keys.
        self._batches: list[tuple[Call[Any] | None, int]] = []
        # Even a task without keys makes a call, since its caller waits to be notified.
        for start in range(0, max(key_count, 1), KEYS_MAX):
            try:
                call = submit(slice(start, start + KEYS_MAX))
            except Error as error:
                cache.note_failure(error)
                call = None
                if notify is not None:
                    os.eventfd_write(notify, 1)
            self._batches.append((call, min(KEYS_MAX, key_count - start)))

    def _calls(self) -> list[Call[Any]]:
        return [call for call, _ in self._batches if call is not None]

    def done(self) -> bool:
        """Whether the task has ended. From then on nothing touches its memory."""
        return all(call.done() for call in self._calls())

    def cancel(self) -> None:
        for call in self._calls():
            call.cancel()

    def wait(self) -> None:
        for call in self._calls():
            call.wait()

    def successes(self) -> list[bool]:
        """Waits for the task, and returns whether each key has been found, loaded or stored."""
        return [success for call, count in self._batches for success in self._successes_of(call, count)]

    def _successes_of(self, call: Call[Any] | None, count: int) -> list[bool]:
        if call is None:
            return [False] * count
        try:
            # A store or a delete that has succeeded gives no list.
            results = call.result() or [None] * count
            self._cache.failure = None
        except BatchError as error:
            self._cache.note_failure(error)
            results = error.results
        except Error as error:
            self._cache.note_failure(error)
            return [False] * count
        return [self._is_success(result) for result in results]


class KvCache:
    def __init__(self, bucket: str | None = None, prefix: str = "", **client_settings: Any) -> None:
        if not bucket or "/" in bucket:
            raise ArgumentError(
                "Kantele's adapter needs a bucket's name as the setting bucket; a folder goes in prefix"
            )
        client_settings.setdefault("timeout", TIMEOUT_SECONDS)
        self.client = Client(**client_settings)
        self.bucket = bucket
        self.prefix = as_folder(prefix)
        # Why the last task that ended had a failure, or None if it had none.
        self.failure: str | None = None
        self._logged_at = -LOG_INTERVAL_SECONDS

    def register(self, pool: Memory) -> None:
        """Registers the engine's pool, and logs the way that values will take."""
        self.client.register(pool)
        try:
            transport = f"{self.client.transport} ({self.client.transport_reason})"
            reason = self.client.staging_reason(pool)
        except Error as error:
            self.note_failure(error)
            return
        if reason:
            log.warning("values move by %s, with one more copy: %s", transport, reason)
        else:
            log.info("values move by %s, straight to and from the pool", transport)

    def note_failure(self, error: Error) -> None:
        self.failure = str(error)
        if time.monotonic() - self._logged_at >= LOG_INTERVAL_SECONDS:
            self._logged_at = time.monotonic()
            log.warning("the cache misses for now: %s", error)

    def _keys(self, names: Sequence[str]) -> Sequence[str]:
        return [self.prefix + name for name in names] if self.prefix else names

    def look_up(self, names: Sequence[str], notify: int | None = None) -> Task:
        def submit(part: slice) -> Call[Any]:
            return self.client.submit_exists_many(self.bucket, self._keys(names[part]), notify=notify)

        return Task(self, submit, len(names), lambda is_there: is_there is True, notify)

    def load(self, names: Sequence[str], memories: Sequence[Memory], notify: int | None = None) -> Task:
        """A value of another size than its memory is of another layout, and is a miss."""

        def submit(part: slice) -> Call[Any]:
            keys = self._keys(names[part])
            return self.client.submit_get_many(self.bucket, keys, memories[part], exact=True, notify=notify)

        return Task(self, submit, len(names), lambda count: isinstance(count, int), notify)

    def store(self, names: Sequence[str], memories: Sequence[Memory], notify: int | None = None) -> Task:
        def submit(part: slice) -> Call[Any]:
            return self.client.submit_put_many(self.bucket, self._keys(names[part]), memories[part], notify=notify)

        return Task(self, submit, len(names), lambda result: result is None, notify)

    def delete(self, names: Sequence[str]) -> Task:
        def submit(part: slice) -> Call[Any]:
            return self.client.submit_delete_many(self.bucket, self._keys(names[part]))

        return Task(self, submit, len(names), lambda result: result is None, None)
