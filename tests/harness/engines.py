"""The environment that has torch, LMCache, vLLM and SGLang, and where the wheel is installed."""

from .target import CACHE

ENGINES = CACHE / "engines"
NO_TELEMETRY = {
    "DO_NOT_TRACK": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "LMCACHE_TRACK_USAGE": "false",
    "VLLM_NO_USAGE_STATS": "1",
}


def engine_environment(environment):
    """For a program of that environment. It must find the installed package, and nothing of the checkout."""
    kept = {name: value for name, value in environment.items() if name != "PYTHONPATH"}
    return kept | NO_TELEMETRY | {"GLOO_SOCKET_IFNAME": "lo", "VLLM_HOST_IP": "127.0.0.1"}
