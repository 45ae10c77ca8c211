"""A secondary tier for vLLM's KV cache. docs/kv-cache.md has the settings."""

import itertools
import time
from collections.abc import Iterable
from typing import Any

from vllm.v1.kv_offload.base import (
    Locality,
    LookupResult,
    Medium,
    OffloadKey,
    ReqContext,
    RequestOffloadingContext,
    ScheduleEndContext,
)
from vllm.v1.kv_offload.file_mapper import FileMapper
from vllm.v1.kv_offload.tiering.async_lookup import AsyncLookupManager
from vllm.v1.kv_offload.tiering.base import JobResult, SecondaryTierManager, TransferJob

from .._kv_cache import KvCache, Task


class _Lookups(AsyncLookupManager):
    """Gathers the lookups of one step of the scheduler, and makes them on vLLM's thread for that."""

    def __init__(self, tier_type: str, cache: KvCache, mapper: FileMapper) -> None:
        super().__init__(tier_type)
        self._cache = cache
        self._mapper = mapper

    def batch_lookup(self, keys: list[OffloadKey], req_context: ReqContext) -> list[bool]:
        return self._cache.look_up([self._mapper.get_file_name(key) for key in keys]).successes()


class KanteleTier(SecondaryTierManager):
    medium = Medium.STORAGE

    def __init__(
        self,
        offloading_spec: Any,
        primary_kv_view: memoryview,
        tier_type: str,
        backpressure_detector: Any = None,
        locality: str | None = None,
        **settings: Any,
    ) -> None:
        super().__init__(offloading_spec, primary_kv_view, tier_type, backpressure_detector)
        self.locality = None if locality is None else Locality(locality)
        self._cache = KvCache(**settings)
        self._pool = primary_kv_view.cast("B")
        self._cache.register(self._pool)
        # The names have a hash of the model and of its layout, as those of vLLM's own tiers do.
        self._mapper = FileMapper.from_offloading_spec(
            "vllm", offloading_spec, offloading_spec.blocks_per_chunk, parallel_agnostic=True
        )
        self._lookups = _Lookups(tier_type, self._cache, self._mapper)
        self._jobs: dict[int, tuple[TransferJob, Task]] = {}

    def on_new_request(self, req_context: ReqContext) -> RequestOffloadingContext:
        return RequestOffloadingContext()

    def on_request_finished(self, req_context: ReqContext) -> None:
        self._lookups.cleanup(req_context.req_id)

    def on_schedule_end(self, context: ScheduleEndContext) -> None:
        self._lookups.flush()

    def lookup(self, key: OffloadKey, req_context: ReqContext) -> LookupResult:
        is_there = self._lookups.lookup(key, req_context)
        if is_there is None:
            return LookupResult.RETRY
        return LookupResult.HIT if is_there else LookupResult.MISS

    def _names_and_slots(self, job: TransferJob) -> tuple[list[str], list[memoryview]]:
        size = self.block_size_bytes
        slots = [self._pool[chunk * size : (chunk + 1) * size] for chunk in map(int, job.chunk_ids)]
        return [self._mapper.get_file_name(key) for key in job.keys], slots

    def submit_store(self, job_metadata: TransferJob) -> None:
        self._jobs[job_metadata.job_id] = job_metadata, self._cache.store(*self._names_and_slots(job_metadata))

    def submit_load(self, job_metadata: TransferJob) -> None:
        self._jobs[job_metadata.job_id] = job_metadata, self._cache.load(*self._names_and_slots(job_metadata))

    def has_pending_work(self) -> bool:
        return bool(self._jobs)

    def get_finished_jobs(self) -> Iterable[JobResult]:
        finished = [job_id for job_id, (_, task) in self._jobs.items() if task.done()]
        return [self._result_of(*self._jobs.pop(job_id)) for job_id in finished]

    def _result_of(self, job: TransferJob, task: Task) -> JobResult:
        successes = task.successes()
        result = JobResult(
            job.job_id,
            success=all(successes),
            transfer_time=time.monotonic() - job.submit_time,
            transfer_bytes=sum(successes) * self.block_size_bytes,
        )
        if job.is_promotion and not result.success:
            # Otherwise the scheduler would ask for these chunks again and again.
            self._lookups.mark_miss([key for key, is_loaded in zip(job.keys, successes, strict=True) if not is_loaded])
            result.successful_keys = tuple(itertools.compress(job.keys, successes)) or None
        return result

    def drain_jobs(self) -> None:
        for _, task in self._jobs.values():
            task.wait()

    def shutdown(self) -> None:
        self._lookups.shutdown()
        self.drain_jobs()
        self._cache.client.close()
        self._pool.release()
