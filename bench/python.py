"""The Python package beside what its users would otherwise use. The store is in RAM, as the peers' data is."""

import json
import socket
import statistics
import subprocess
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from harness import ROOT, call, malloc, s3_service, wait_until
from harness.engines import ENGINES, engine_environment

from .machine import MIB, SERVER_CORE, move_to_server_core
from .report import Report, Row
from .server import Server, kantele
from .settings import Settings

Figures = dict[str, float]
GB = 1e9
STORE_MIB = 2560
VALUE_TARGETS = {"get 2 MiB": 6, "put 2 MiB": 4, "get 16 KiB": 10, "put 16 KiB": 8}
ONLY_LOOPBACK = ["unshare", "--map-root-user", "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
LMCACHE_KEYS = 64
LMCACHE_ROUNDS = 12


@contextmanager
def target_with(bucket: str) -> Iterator[Server]:
    entries = [malloc("Ram", STORE_MIB), *s3_service("Ram"), call("s3_add_shm_listener", socket="s3.sock")]
    with kantele(*entries, call("s3_set_bucket", bucket=bucket, owner="main")) as server:
        yield server


def output_of(server: Server, *command: object) -> str:
    environment = engine_environment(server.target.environment()) | {"OMP_NUM_THREADS": "1"}
    done = subprocess.run(list(map(str, command)), env=environment, cwd=ROOT, capture_output=True, text=True)
    if done.returncode != 0:
        raise RuntimeError(f"{command} failed:\n{done.stdout}{done.stderr}")
    return done.stdout


def run_load(server: Server, name: str, *arguments: object, wrapper: list[str] | None = None) -> Figures:
    python = [ENGINES / "bin/python", "-m", f"bench.python_loads.{name}"]
    lines = output_of(server, *(wrapper or []), *python, *arguments).splitlines()
    figures: Figures = json.loads(lines[-1]) if lines else {}
    return figures


def medians(settings: Settings, *measures: Callable[[], Figures]) -> list[Figures]:
    """The median of each figure of each measure. The measures take turns."""
    runs = [[measure() for measure in measures] for _ in range(settings.repeats)]
    return [{name: statistics.median(run[name] for run in own) for name in own[0]} for own in zip(*runs, strict=True)]


def values(settings: Settings, report: Report) -> None:
    with target_with("values") as server:
        ours, theirs = medians(
            settings,
            lambda: run_load(server, "values", "kantele", settings.seconds, SERVER_CORE),
            lambda: run_load(server, "values", "mooncake", settings.seconds, SERVER_CORE, wrapper=ONLY_LOOPBACK),
        )
    peer = "Mooncake Store, TCP"
    for work, target in VALUE_TARGETS.items():
        report.add(Row(f"Python, batches, {work}", ours[work] / GB, "GB/s", peer, theirs[work] / GB, target))
    get_rate = ours["get 2 MiB"] / GB
    report.add(Row("Python, batches, get 2 MiB", get_rate, "GB/s", "memcpy on one core", ours["copy"] / GB))
    report.add(Row("Python, batches, lookups", ours["lookup"], "/s", peer, theirs["lookup"], 2))


@contextmanager
def valkey() -> Iterator[int]:
    """Runs Valkey without persistence on the server's core, and gives its port."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = [str(ENGINES / "bin/valkey-server"), "--bind", "127.0.0.1", "--port", str(port), "--save", ""]
    process = subprocess.Popen(command, stdout=subprocess.DEVNULL, preexec_fn=move_to_server_core)

    def is_listening() -> bool:
        with socket.socket() as connection:
            return connection.connect_ex(("127.0.0.1", port)) == 0

    try:
        wait_until(is_listening, "Valkey")
        yield port
    finally:
        process.kill()
        process.wait()


def lmcache_bench(server: Server, adapter: dict[str, object]) -> Figures:
    """The median rate of the rounds, in bytes a second."""
    work = ["--data-size-kb", 2048, "--num-keys", LMCACHE_KEYS, "--rounds", LMCACHE_ROUNDS, "--no-skip-verify"]
    results = server.folder / "lmcache.json"
    command = [ENGINES / "bin/lmcache", "bench", "l2", "--l2-adapter", json.dumps(adapter), *work]
    output_of(server, *command, "--format", "json", "--output", results)
    figures = {}
    for section in json.loads(results.read_text())["metrics"].values():
        if isinstance(section, dict) and section.get("operation") in ("Store", "Load"):
            # The program succeeds even if every request has failed.
            if section["total_success"] != section["total_keys"]:
                raise RuntimeError(f"{adapter} served only a part: {section}")
            figures[section["operation"].lower()] = section["throughput_avg_mbps"] * MIB
    return figures


def lmcache(settings: Settings, report: Report) -> None:
    def with_kantele() -> Figures:
        plugin = {"type": "plugin", "module_path": "kantele.lmcache", "class_name": "KanteleL2Adapter"}
        return lmcache_bench(server, plugin | {"adapter_params": {"bucket": "cache"}})

    def with_valkey() -> Figures:
        with valkey() as port:
            return lmcache_bench(server, {"type": "resp", "host": "127.0.0.1", "port": port})

    with target_with("cache") as server:
        ours, theirs = medians(settings, with_kantele, with_valkey)
    for work in ("store", "load"):
        report.add(Row(f"lmcache bench l2, 2 MiB, {work}", ours[work] / GB, "GB/s", "Valkey", theirs[work] / GB, 2))


def model(settings: Settings, report: Report) -> None:
    url = "s3://models/model.safetensors"
    with target_with("models") as server:
        file: Path = server.folder / "model.safetensors"
        run_load(server, "model", "make", file, url)
        server.client("cp", file, url)

        def loading_by(system: str) -> Callable[[], Figures]:
            return lambda: run_load(server, "model", system, file, url)

        ours, runai, local = medians(settings, *map(loading_by, ("kantele", "runai", "safetensors")))
    work = "Python, a model of 500 MB into torch"
    report.add(Row(work, ours["load"] / GB, "GB/s", "runai-model-streamer", runai["load"] / GB, 5))
    report.add(Row(work, ours["load"] / GB, "GB/s", "safetensors from the page cache", local["load"] / GB, 1))


def checkpoint(settings: Settings, report: Report) -> None:
    with target_with("checkpoints") as server:
        ours, theirs = medians(
            settings,
            lambda: run_load(server, "checkpoint", "kantele", "s3://checkpoints/ours"),
            lambda: run_load(server, "checkpoint", "s3torchconnector", "s3://checkpoints/theirs"),
        )
    for work in ("save", "load"):
        name = f"Python, a checkpoint of 500 MB, {work}"
        report.add(Row(name, ours[work] / GB, "GB/s", "s3torchconnector", theirs[work] / GB, 3))


PARTS = {"python-values": values, "python-lmcache": lmcache, "python-model": model, "python-checkpoint": checkpoint}
