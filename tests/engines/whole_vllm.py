"""Real vLLM on the CPU, twice, with a new LMCache server each time. So only Kantele can carry the cache over."""

import json
import os
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import pytest
from harness import wait_until
from harness.engines import ENGINES
from harness.examples import free_port
from harness.python import BUCKET, moved_by
from huggingface_hub import snapshot_download

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CHUNK_TOKENS = 256
ADAPTER = {
    "type": "plugin",
    "module_path": "kantele.lmcache",
    "class_name": "KanteleL2Adapter",
    "adapter_params": {"bucket": "kv-cache"},
}


def is_listening(port):
    with socket.socket() as connection:
        return connection.connect_ex(("127.0.0.1", port)) == 0


def cache_of(target):
    (bucket,) = (bucket for bucket in target.rpc("s3_get_buckets") if bucket["name"] == "kv-cache")
    return bucket


def generate(target, folder):
    port = free_port()
    listeners = ["--host", "127.0.0.1", "--port", port, "--http-host", "127.0.0.1", "--http-port", free_port()]
    pool = ["--l1-size-gb", 1, "--no-l1-use-lazy", "--shm-name", f"kantele-test-{port}", "--eviction-policy", "LRU"]
    ways = ["--supported-transfer-mode", "auto", "--disable-observability", "--l2-adapter", json.dumps(ADAPTER)]
    with (folder / "engines.log").open("w") as log:
        quietly = {"stdout": log, "stderr": log, "env": os.environ | {"HF_HUB_OFFLINE": "1"}}
        server = subprocess.Popen([ENGINES / "bin/lmcache", "server", *map(str, listeners + pool + ways)], **quietly)
        try:
            wait_until(lambda: server.poll() is not None or is_listening(port), "LMCache's server", 200)
            arguments = [folder / "model", f"s3://{BUCKET}/model", str(port), folder / "result.json"]
            done = subprocess.run([sys.executable, Path(__file__).with_name("generate.py"), *arguments], **quietly)
            assert done.returncode == 0, (folder / "engines.log").read_text()[-20_000:]
            result = json.loads((folder / "result.json").read_text())
            wait_until(lambda: cache_of(target)["objects"] >= result["tokens"] // CHUNK_TOKENS, "the cache to fill")
        finally:
            server.terminate()
            server.wait(60)
    print(f"\n{result}")
    assert "with one more copy" not in (folder / "engines.log").read_text()
    return result


@pytest.mark.timeout(1800)
def test_the_second_process_hits_the_cache_and_says_the_same(target, folder):
    download = Path(snapshot_download(MODEL, allow_patterns=["*.json", "*.txt", "model.safetensors"]))
    target.client("cp", download / "model.safetensors", f"s3://{BUCKET}/model/")
    # vLLM gets the config and the tokenizer, and no weights.
    shutil.copytree(download, folder / "model", ignore=shutil.ignore_patterns("*.safetensors"))
    target.rpc("s3_set_bucket", bucket="kv-cache", owner="main", cache=True)

    first = generate(target, folder)
    target.restart()
    second = generate(target, folder)
    assert not first["cached"]
    assert second["cached"] == second["tokens"] // CHUNK_TOKENS * CHUNK_TOKENS > 0
    assert second["text"] == first["text"] != ""
    assert moved_by(target, "shm") >= (download / "model.safetensors").stat().st_size + cache_of(target)["bytes"]
