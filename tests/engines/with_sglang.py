"""The HiCache back end, made by SGLang's factory, on SGLang's own host pool. Its server needs a GPU."""

import pytest
import torch
from harness.python import BUCKET, moved_by
from sglang.srt.mem_cache.device_pool_info import KVBufferLayout, KVBuffers, MHABufferInfo
from sglang.srt.mem_cache.hicache_storage import HiCacheStorageConfig
from sglang.srt.mem_cache.pool_host.mha import MHATokenToKVPoolHost
from sglang.srt.mem_cache.storage.backend_factory import StorageBackendFactory

PAGE_TOKENS = 16
LAYERS, HEADS, HEAD_WIDTH = 3, 4, 64
KEYS = ["a", "b", "c", "d"]
SETTINGS = {
    "backend_name": "kantele",
    "module_path": "kantele.sglang",
    "class_name": "KanteleHiCache",
    "interface_v1": 1,
    "bucket": BUCKET,
    "allow_fallback": False,
}


def host_pool(layout, allocator):
    layers = tuple(torch.zeros(64, HEADS, HEAD_WIDTH, dtype=torch.float16) for _ in range(LAYERS))
    addresses = torch.tensor([layer.data_ptr() for layer in layers], dtype=torch.uint64)
    buffers = KVBuffers(k=layers, v=layers, k_data_ptrs=addresses, v_data_ptrs=addresses, layout=KVBufferLayout.NHD)
    geometry = {"head_num": HEADS, "head_dim": HEAD_WIDTH, "v_head_dim": HEAD_WIDTH, "page_size": PAGE_TOKENS}
    info = MHABufferInfo(buffers=buffers, dtype=torch.float16, device=torch.device("cpu"), **geometry)
    extent = {"device_capacity_tokens": 64, "start_layer": 0, "end_layer": LAYERS}
    return MHATokenToKVPoolHost(info, 2, 0, PAGE_TOKENS, layout, pin_memory=False, allocator_type=allocator, **extent)


def back_end(layout="page_first", allocator="shm", rank=0):
    config = HiCacheStorageConfig(rank, 2, 0, 1, 0, 1, False, False, True, "org/model", extra_config=SETTINGS)
    pool = host_pool(layout, allocator)
    storage = StorageBackendFactory.create_backend("dynamic", config, pool)
    storage.register_mem_pool_host(pool)
    return storage


def tokens_of(*pages):
    return torch.cat([torch.arange(page * PAGE_TOKENS, (page + 1) * PAGE_TOKENS) for page in pages])


def page_of(storage, page):
    return storage.mem_pool_host.get_data_page(page * PAGE_TOKENS)


@pytest.mark.parametrize("layout", ["page_first", "page_first_direct", "layer_first"])
@pytest.mark.parametrize("allocator", ["shm", "default"])
def test_pages_are_gathered_and_scattered(target, closing, layout, allocator):
    first, second = closing(back_end(layout, allocator)), closing(back_end(layout, allocator))
    first.mem_pool_host.kv_buffer.normal_()
    assert first.batch_set_v1(["a", "b", "d"], tokens_of(3, 0, 5)) == [True] * 3
    assert second.batch_exists(KEYS) == 2
    assert second.batch_get_v1(KEYS, tokens_of(1, 2, 4, 7)) == [True, True, False, True]
    for stored, loaded in [(3, 1), (0, 2), (5, 7)]:
        assert torch.equal(page_of(first, stored), page_of(second, loaded))
    assert moved_by(target, "shm") == 6 * page_of(first, 0).nbytes
    if allocator == "shm":
        assert second._cache.client.staging_reason(second.mem_pool_host.kv_buffer) is None


def test_other_ranks_and_layouts_have_pages_of_their_own(target, closing):
    storage, other_rank, other_layout = map(closing, [back_end(), back_end(rank=1), back_end("layer_first")])
    value = torch.rand(100)
    assert storage.set("a", value)
    assert other_rank.set("b", value)
    assert [each.exists("a") for each in (storage, other_rank, other_layout)] == [True, False, False]
    assert torch.equal(storage.get("a", torch.zeros(100)), value)
    storage.clear()
    assert storage.get("a", value) is None
    assert other_rank.exists("b")


def test_a_restart_of_the_target_is_misses_and_then_hits_again(target, closing):
    storage = closing(back_end())
    assert storage.batch_set_v1(KEYS, tokens_of(0, 1, 2, 3)) == [True] * 4
    target.kill()
    assert storage.batch_exists(KEYS) == 0
    assert storage.batch_get_v1(KEYS, tokens_of(4, 5, 6, 7)) == [False] * 4
    late = closing(back_end())
    target.start()
    for each in (storage, late):
        assert each.batch_exists(KEYS) == 4
        assert each.batch_get_v1(KEYS, tokens_of(4, 5, 6, 7)) == [True] * 4
