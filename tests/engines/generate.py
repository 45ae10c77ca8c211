"""Runs vLLM once, and writes what it answered, and how much of the prompt was cached: `MODEL URL PORT RESULT`."""

import json
import sys
import time
from pathlib import Path

from vllm import LLM, SamplingParams
from vllm.config import KVTransferConfig

PROMPT = "".join(f"Shelf {number} holds {number * 7 % 31} strings for the kantele. " for number in range(90))


def main(model, url, port, result):
    cache = KVTransferConfig(
        kv_connector="LMCacheMPConnector",
        kv_connector_module_path="lmcache.integration.vllm.lmcache_mp_connector",
        kv_role="kv_both",
        kv_connector_extra_config={"lmcache.mp.host": "tcp://127.0.0.1", "lmcache.mp.port": int(port)},
    )
    weights = {"load_format": "kantele", "model_loader_extra_config": {"url": url}}
    small = {"enforce_eager": True, "max_model_len": 2048, "kv_cache_memory_bytes": 1 << 29}
    engine = LLM(model, kv_transfer_config=cache, enable_prefix_caching=False, **weights, **small)
    began = time.monotonic()
    (answer,) = engine.generate(PROMPT + "Shelf 3 holds", SamplingParams(temperature=0, max_tokens=12))
    figures = {"tokens": len(answer.prompt_token_ids), "cached": answer.num_cached_tokens}
    Path(result).write_text(json.dumps(figures | {"seconds": time.monotonic() - began, "text": answer.outputs[0].text}))


if __name__ == "__main__":
    main(*sys.argv[1:])
