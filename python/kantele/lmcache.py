"""An L2 adapter for LMCache. docs/kv-cache.md has its settings."""

import ctypes
import itertools
import os
from typing import Any, NamedTuple

from lmcache.lmcache_native import Bitmap
from lmcache.v1.distributed.api import MemoryResidency, MemorySegment, MemoryTags, ObjectKey
from lmcache.v1.distributed.internal_api import L1MemoryDesc, L2StoreResult
from lmcache.v1.distributed.key_codec import encode_storage_key
from lmcache.v1.distributed.l2_adapters.base import L2AdapterInterface
from lmcache.v1.memory_management import MemoryObj

from ._kv_cache import KvCache, Task

__all__ = ["KanteleL2Adapter"]


class _Running(NamedTuple):
    task: Task
    keys: list[ObjectKey]
    # Their byte arrays do not keep them alive.
    objects: list[MemoryObj]


class _Lane:
    """The tasks of one kind, and the eventfd that hears of their ends."""

    def __init__(self) -> None:
        self.event = os.eventfd(0, os.EFD_NONBLOCK | os.EFD_CLOEXEC)
        self.running: dict[int, _Running] = {}

    def take_if_done(self, task_id: int) -> _Running | None:
        running = self.running.get(task_id)
        return self.running.pop(task_id, None) if running and running.task.done() else None


def _names(keys: list[ObjectKey]) -> list[str]:
    """The names that LMCache's own S3 adapter uses, so that either can read what the other has stored."""
    return [encode_storage_key(key) for key in keys]


def _bitmap(successes: list[bool]) -> Bitmap:
    bitmap = Bitmap(len(successes))
    for index in itertools.compress(itertools.count(), successes):
        bitmap.set(index)
    return bitmap


class KanteleL2Adapter(L2AdapterInterface):
    """Keeps LMCache's chunks in a bucket. The bucket evicts by itself, so the adapter declares no capacity."""

    def __init__(self, params: dict[str, Any], l1_memory_desc: L1MemoryDesc | None = None) -> None:
        super().__init__()
        self._cache = KvCache(**params)
        self._task_ids = itertools.count()
        self._stores = _Lane()
        self._lookups = _Lane()
        self._loads = _Lane()
        self._is_closed = False
        if l1_memory_desc is not None:
            size = l1_memory_desc.stable_registration_size or l1_memory_desc.size
            self._cache.register((ctypes.c_ubyte * size).from_address(l1_memory_desc.ptr))

    def get_store_event_fd(self) -> int:
        return self._stores.event

    def get_lookup_and_lock_event_fd(self) -> int:
        return self._lookups.event

    def get_load_event_fd(self) -> int:
        return self._loads.event

    def _track(self, lane: _Lane, running: _Running) -> int:
        task_id = next(self._task_ids)
        lane.running[task_id] = running
        # Another thread may have heard of the task's end before the task could be found.
        if running.task.done():
            os.eventfd_write(lane.event, 1)
        return task_id

    def submit_store_task(self, keys: list[ObjectKey], objects: list[MemoryObj]) -> int:
        task = self._cache.store(_names(keys), [each.byte_array for each in objects], self._stores.event)
        return self._track(self._stores, _Running(task, keys, objects))

    def pop_completed_store_tasks(self) -> dict[int, L2StoreResult]:
        results = {}
        for task_id in list(self._stores.running):
            if ended := self._stores.take_if_done(task_id):
                successes = ended.task.successes()
                sizes = [each.get_size() for each in itertools.compress(ended.objects, successes)]
                if sizes:
                    self._notify_keys_stored(list(itertools.compress(ended.keys, successes)), sizes)
                results[task_id] = L2StoreResult(all(successes), sum(sizes))
        return results

    def submit_lookup_and_lock_task(self, keys: list[ObjectKey], group_layout_descs: Any = None) -> int:
        """Takes no lock: a cache bucket evicts last what has just been looked up."""
        task = self._cache.look_up(_names(keys), self._lookups.event)
        return self._track(self._lookups, _Running(task, keys, []))

    def query_lookup_and_lock_result(self, task_id: int) -> Bitmap | None:
        ended = self._lookups.take_if_done(task_id)
        return None if ended is None else _bitmap(ended.task.successes())

    def submit_unlock(self, keys: list[ObjectKey]) -> None:
        """Has nothing to do, since a lookup's shield ends by itself."""

    def submit_load_task(self, keys: list[ObjectKey], objects: list[MemoryObj]) -> int:
        task = self._cache.load(_names(keys), [each.byte_array for each in objects], self._loads.event)
        return self._track(self._loads, _Running(task, keys, objects))

    def query_load_result(self, task_id: int) -> Bitmap | None:
        ended = self._loads.take_if_done(task_id)
        if ended is None:
            return None
        successes = ended.task.successes()
        if any(successes):
            self._notify_keys_accessed(list(itertools.compress(ended.keys, successes)))
        return _bitmap(successes)

    def delete(self, keys: list[ObjectKey]) -> None:
        deleted = list(itertools.compress(keys, self._cache.delete(_names(keys)).successes()))
        self._notify_keys_deleted(deleted, [0] * len(deleted))

    def get_memory_tags(self) -> MemoryTags:
        return MemoryTags(MemorySegment.STORAGE, MemoryResidency.REMOTE)

    def report_status(self) -> dict[str, Any]:
        failure = self._cache.failure
        return {"is_healthy": failure is None, "type": "kantele", "bucket": self._cache.bucket, "failure": failure}

    def close(self) -> None:
        """Returns when nothing touches LMCache's memory any more."""
        if self._is_closed:
            return
        self._is_closed = True
        lanes = (self._stores, self._lookups, self._loads)
        tasks = [running.task for lane in lanes for running in list(lane.running.values())]
        for task in tasks:
            task.cancel()
        for task in tasks:
            task.wait()
        self._cache.client.close()
        for lane in lanes:
            os.close(lane.event)
