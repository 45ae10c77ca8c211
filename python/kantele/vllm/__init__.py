"""vLLM's plug-in: the secondary tier and the load format, both named `kantele`."""

import functools


@functools.cache
def register() -> None:
    """vLLM calls this in each of its processes, through the package's entry point."""
    from vllm.model_executor.model_loader import register_model_loader
    from vllm.v1.kv_offload.tiering.factory import SecondaryTierFactory

    from ._loader import KanteleLoader

    register_model_loader("kantele")(KanteleLoader)
    SecondaryTierFactory.register_tier("kantele", "kantele.vllm._tier", "KanteleTier")
