"""A HiCache back end for SGLang. docs/kv-cache.md has its settings."""

import ctypes
import hashlib
import inspect
from typing import Any

from sglang.srt.mem_cache.hicache_storage import HiCacheStorage, HiCacheStorageConfig

from ._client import Client
from ._errors import ArgumentError
from ._kv_cache import KvCache

__all__ = ["KanteleHiCache"]

# SGLang keeps settings of its own in the same JSON object.
_SETTINGS = {"bucket", "prefix", *inspect.signature(Client).parameters}


def _shard_name(config: HiCacheStorageConfig) -> str:
    """Which part of a page this rank holds. Ranks that hold the same bytes have the same name."""
    tensor_parallel = "all" if config.is_rank_replicated else f"{config.tp_rank}of{config.tp_size}"
    return (
        f"tp{tensor_parallel}-pp{config.pp_rank}of{config.pp_size}"
        f"-cp{config.attn_cp_rank}of{config.attn_cp_size}-dcp{config.dcp_rank}of{config.dcp_size}"
    )


class KanteleHiCache(HiCacheStorage):
    """Keeps each page as one object, gathered from the places that its keys and values have in the host pool."""

    def __init__(self, storage_config: HiCacheStorageConfig, *_: Any) -> None:
        settings = storage_config.extra_config or {}
        if not settings.get("interface_v1"):
            raise ArgumentError('Kantele\'s back end needs "interface_v1": 1 among its settings')
        self._cache = KvCache(**{name: value for name, value in settings.items() if name in _SETTINGS})
        self._config = storage_config
        self._folder = self._folder_for(None)

    def _folder_for(self, layout: object) -> str:
        digest = hashlib.sha256(repr(layout).encode()).hexdigest()[:12]
        return f"sglang/{self._config.model_name}/{digest}/{_shard_name(self._config)}/"

    def register_mem_pool_host(self, mem_pool_host: Any) -> None:
        super().register_mem_pool_host(mem_pool_host)
        # Pages of one size can still differ in their type or their order.
        pool = mem_pool_host
        self._folder = self._folder_for((pool.layout, str(pool.dtype), pool.page_size, pool.storage_format_tag))
        buffers = pool.kv_buffer
        for buffer in buffers if isinstance(buffers, list | tuple) else [buffers]:
            self._cache.register(buffer)

    def _names(self, keys: list[str]) -> list[str]:
        return [self._folder + key for key in keys]

    def _pages(self, keys: list[str], host_indices: Any) -> list[list[Any]]:
        if not keys:
            return []
        addresses, sizes = self.mem_pool_host.get_page_buffer_meta(host_indices)
        pieces = [(ctypes.c_ubyte * size).from_address(at) for at, size in zip(addresses, sizes, strict=True)]
        pieces_per_page, left_over = divmod(len(pieces), len(keys))
        if left_over or not pieces_per_page:
            raise ArgumentError(f"{len(pieces)} places in the pool do not make {len(keys)} pages")
        return [pieces[at : at + pieces_per_page] for at in range(0, len(pieces), pieces_per_page)]

    def batch_exists(self, keys: list[str], extra_info: Any = None) -> int:
        """The number of leading hits."""
        return [*self._cache.look_up(self._names(keys)).successes(), False].index(False)

    def batch_get_v1(self, keys: list[str], host_indices: Any, extra_info: Any = None) -> list[bool]:
        return self._cache.load(self._names(keys), self._pages(keys, host_indices)).successes()

    def batch_set_v1(self, keys: list[str], host_indices: Any, extra_info: Any = None) -> list[bool]:
        return self._cache.store(self._names(keys), self._pages(keys, host_indices)).successes()

    def exists(self, key: str) -> bool:
        return self.batch_exists([key]) == 1

    def get(self, key: str, target_location: Any = None, target_sizes: Any = None) -> Any:
        return self.batch_get([key], [target_location])[0]

    def batch_get(self, keys: list[str], target_locations: Any = None, target_sizes: Any = None) -> list[Any]:
        successes = self._cache.load(self._names(keys), target_locations).successes()
        return [tensor if is_loaded else None for tensor, is_loaded in zip(target_locations, successes, strict=True)]

    def set(self, key: str, value: Any = None, target_location: Any = None, target_sizes: Any = None) -> bool:
        return self.batch_set([key], [value])

    def batch_set(
        self, keys: list[str], values: Any = None, target_locations: Any = None, target_sizes: Any = None
    ) -> bool:
        return all(self._cache.store(self._names(keys), [value.contiguous() for value in values]).successes())

    def clear(self) -> None:
        """Deletes the pages of this model, layout and rank."""
        cache = self._cache
        objects = cache.client.list_objects(cache.bucket, cache.prefix + self._folder)
        cache.delete([each.key.removeprefix(cache.prefix) for each in objects]).successes()

    def close(self) -> None:
        self._cache.client.close()
