"""The L2 adapter, made by LMCache's own factory, and driven by its benchmark."""

import json
import select
import subprocess

import pytest
import torch
from harness.engines import ENGINES
from harness.python import BUCKET, FilePool, moved_by
from harness.target import MIB
from lmcache.cli.commands.bench.l2_adapter_bench.data import (
    create_l1_memory_desc,
    make_memory_objects,
    make_object_keys,
)
from lmcache.v1.distributed.l2_adapters import create_l2_adapter
from lmcache.v1.distributed.l2_adapters.plugin_l2_adapter import PluginL2AdapterConfig

PLUGIN = {
    "type": "plugin",
    "module_path": "kantele.lmcache",
    "class_name": "KanteleL2Adapter",
    "adapter_params": {"bucket": BUCKET, "allow_fallback": False},
}
KEYS = make_object_keys(4, "org/model")


class Driver:
    """Uses an adapter as LMCache's controllers do: it asks for a result only after the eventfd has fired."""

    def __init__(self, pool):
        self.pool = torch.frombuffer(pool.memory, dtype=torch.uint8)
        self.adapter = create_l2_adapter(PluginL2AdapterConfig.from_dict(PLUGIN), create_l1_memory_desc(self.pool))
        self.sources = make_memory_objects(self.pool, len(KEYS), MIB, 0, fill_offset=1)
        self.targets = make_memory_objects(self.pool, len(KEYS), MIB, 4 * MIB, fill_offset=100)

    def wait(self, descriptor, query):
        while True:
            assert select.select([descriptor], [], [], 60)[0]
            open(descriptor, "rb", buffering=0, closefd=False).read(8)  # noqa: SIM115
            if (result := query()) is not None:
                return result

    def store(self, count):
        adapter = self.adapter
        task = adapter.submit_store_task(KEYS[:count], self.sources[:count])
        return self.wait(adapter.get_store_event_fd(), lambda: adapter.pop_completed_store_tasks().get(task))

    def look_up(self, keys=KEYS):
        adapter = self.adapter
        task = adapter.submit_lookup_and_lock_task(keys, {})
        hits = self.wait(adapter.get_lookup_and_lock_event_fd(), lambda: adapter.query_lookup_and_lock_result(task))
        assert adapter.query_lookup_and_lock_result(task) is None
        return hits.get_indices_list()

    def load(self):
        adapter = self.adapter
        task = adapter.submit_load_task(KEYS, self.targets)
        return self.wait(adapter.get_load_event_fd(), lambda: adapter.query_load_result(task)).get_indices_list()

    def close(self):
        self.adapter.close()


@pytest.fixture
def driver(target, closing):
    return closing(Driver(closing(FilePool(8 * MIB))))


def test_chunks_go_straight_to_and_from_the_pool(target, driver):
    assert driver.adapter._cache.client.staging_reason(driver.sources[1].byte_array) is None
    assert driver.store(3).bytes_transferred() == 3 * MIB
    assert driver.look_up() == driver.load() == [0, 1, 2]
    assert torch.equal(driver.pool[: 3 * MIB], driver.pool[4 * MIB : 7 * MIB])
    assert moved_by(target, "shm") == 6 * MIB
    driver.adapter.delete(KEYS[1:2])
    assert driver.look_up() == [0, 2]
    assert driver.look_up([]) == []
    assert driver.look_up(make_object_keys(10_001, "other") + KEYS) == [10_001, 10_003]


def test_a_restart_of_the_target_is_misses_and_then_hits_again(target, driver):
    driver.store(2)
    target.kill()
    assert driver.look_up() == driver.load() == []
    assert not driver.store(4).is_successful()
    assert not driver.adapter.report_status()["is_healthy"]
    target.start()
    assert driver.look_up() == driver.load() == [0, 1]
    assert driver.adapter.report_status()["is_healthy"]


def test_lmcaches_benchmark_verifies_every_key(target, folder):
    work = ["--data-size-kb", "256", "--num-keys", "8", "--rounds", "2", "--no-skip-verify"]
    command = [ENGINES / "bin/lmcache", "bench", "l2", "--l2-adapter", json.dumps(PLUGIN), *work]
    subprocess.run([*command, "--format", "json", "--output", folder / "results.json"], check=True)
    sections = json.loads((folder / "results.json").read_text())["metrics"].values()
    served = {
        each["operation"]: (each["total_success"], each["total_keys"]) for each in sections if "operation" in each
    }
    assert served["Store"] == served["Load"] == (16, 16)
