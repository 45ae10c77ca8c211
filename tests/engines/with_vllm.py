"""The tier and the load format, as vLLM finds and makes them. The tier's worker needs a GPU, so it is driven alone."""

import itertools
import types

import kantele
import numpy
import pytest
import safetensors.torch
import torch
from harness import random_bytes, wait_until
from harness.python import BUCKET, FilePool, moved_by
from harness.target import MIB
from vllm.config.load import LoadConfig
from vllm.model_executor.model_loader import get_model_loader
from vllm.plugins import load_general_plugins
from vllm.v1.kv_offload import config
from vllm.v1.kv_offload.base import LookupResult, ReqContext, ScheduleEndContext, make_offload_key
from vllm.v1.kv_offload.tiering.base import TransferJob
from vllm.v1.kv_offload.tiering.factory import SecondaryTierFactory

load_general_plugins()
KEYS = [make_offload_key(bytes([number]) * 32, 0) for number in range(4)]
HIT, MISS = LookupResult.HIT, LookupResult.MISS


def spec_of(model):
    settings = config.OffloadingConfig(
        groups=(config.OffloadingGroupConfig(16, ("layer",), 0),),
        worker_kv_bytes_per_block=MIB,
        enable_kv_cache_events=False,
        extra_config={},
        engine_id="engine",
        model=config.OffloadingModelConfig(model, "bfloat16"),
        cache=config.OffloadingCacheConfig(16, 1),
        parallel=config.OffloadingParallelConfig(0, 1, 1, 1, 1, 1, 0, 1, 0, True),
    )
    return types.SimpleNamespace(config=settings, blocks_per_chunk=1)


class Scheduler:
    def __init__(self, model="org/model"):
        self.pool = FilePool(8 * MIB)
        self.chunks = self.pool.view.cast("B", (8, MIB))
        settings = {"type": "kantele", "bucket": BUCKET, "allow_fallback": False}
        self.tier = SecondaryTierFactory.create_secondary_tier(settings, self.chunks, spec_of(model))
        self.numbers = itertools.count()
        self.request = ReqContext("first")

    def begin_request(self):
        self.tier.on_request_finished(self.request)
        self.request = ReqContext(str(next(self.numbers)))
        self.tier.on_new_request(self.request)

    def look_up(self):
        def step():
            results = [self.tier.lookup(key, self.request) for key in KEYS]
            self.tier.on_schedule_end(ScheduleEndContext((), ()))
            return LookupResult.RETRY not in results and results

        return wait_until(step, "the lookups")

    def submit(self, chunk_ids, is_load):
        job = TransferJob(next(self.numbers), KEYS[: len(chunk_ids)], numpy.array(chunk_ids), is_load, self.request)
        (self.tier.submit_load if is_load else self.tier.submit_store)(job)

    def run(self, chunk_ids, is_load):
        self.submit(chunk_ids, is_load)
        self.tier.drain_jobs()
        (result,) = self.tier.get_finished_jobs()
        return result

    def close(self):
        self.tier.shutdown()
        # vLLM closes its pool next, which fails if anything still holds it.
        self.chunks.release()
        self.pool.view.release()
        self.pool.memory.close()
        self.pool.close()


def test_chunks_go_straight_from_one_engines_pool_to_anothers(target, closing):
    first, second, other_model = closing(Scheduler()), closing(Scheduler()), closing(Scheduler("org/other"))
    data = random_bytes(3 * MIB)
    first.pool.view[MIB : 4 * MIB] = data
    assert first.run([1, 2, 3], is_load=False).success
    assert second.look_up() == [HIT, HIT, HIT, MISS]
    assert other_model.look_up() == [MISS] * 4

    result = second.run([5, 6, 7, 0], is_load=True)
    assert (result.success, result.successful_keys) == (False, tuple(KEYS[:3]))
    assert second.pool.view[5 * MIB :] == data
    assert second.tier._cache.client.staging_reason(second.pool.view[:9]) is None
    assert moved_by(target, "shm") == 6 * MIB


def test_no_call_waits_for_a_stopped_target(target, closing):
    scheduler = closing(Scheduler())
    with target.frozen():
        scheduler.submit([0], is_load=False)
        assert scheduler.tier.lookup(KEYS[0], scheduler.request) == LookupResult.RETRY
        scheduler.tier.on_schedule_end(ScheduleEndContext((), ()))
        assert list(scheduler.tier.get_finished_jobs()) == []
        assert scheduler.tier.has_pending_work()
    (result,) = wait_until(scheduler.tier.get_finished_jobs, "the store")
    assert result.success


def test_a_restart_of_the_target_is_misses_and_then_hits_again(target, closing):
    scheduler = closing(Scheduler())
    scheduler.run([0, 1, 2, 3], is_load=False)
    assert scheduler.look_up() == [HIT] * 4
    target.kill()
    assert not scheduler.run([4, 5, 6, 7], is_load=True).success
    assert scheduler.look_up() == [MISS] * 4
    scheduler.begin_request()
    assert scheduler.look_up() == [MISS] * 4
    target.start()
    scheduler.begin_request()
    assert scheduler.look_up() == [HIT] * 4
    assert scheduler.run([4, 5, 6, 7], is_load=True).success


def test_the_load_format_hands_the_model_every_tensor(target):
    weights = {"a": torch.rand(3, 4).bfloat16(), "b": torch.arange(5)}
    kantele.Client().put(BUCKET, "model/model.safetensors", safetensors.torch.save(weights))
    loader = get_model_loader(LoadConfig("kantele", model_loader_extra_config={"url": f"s3://{BUCKET}/model"}))
    loaded = {}
    loader.load_weights(types.SimpleNamespace(load_weights=loaded.update), None)
    torch.testing.assert_close(loaded, weights, rtol=0, atol=0)
    with pytest.raises(ValueError, match="needs --model-loader-extra-config"):
        get_model_loader(LoadConfig("kantele"))
