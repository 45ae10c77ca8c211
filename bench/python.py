"""The Python package beside what its users would otherwise use. The store is in RAM, as the peers' data is."""

import json
import socket
import subprocess
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from harness import ROOT, call, malloc, s3_service, wait_until
from harness.engines import ENGINES, engine_environment

from .machine import MIB, SERVER_CORE, move_to_server_core
from .report import Report
from .results import Role, Row, Series
from .server import Server, kantele
from .settings import Settings

Figures = dict[str, float]
GB = 1e9
STORE_MIB = 2560
VALUE_WORKS = ["get 2 MiB", "put 2 MiB", "get 16 KiB", "put 16 KiB"]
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


def series(name: str, rounds: list[Figures], figure: str, role: Role = Role.PEER, divisor: float = GB) -> Series:
    """One of the figures of each round. Bytes a second become GB/s."""
    return Series(name, [figures[figure] / divisor for figures in rounds], role)


def own_series(rounds: list[Figures], figure: str, divisor: float = GB) -> Series:
    return series("Kantele", rounds, figure, Role.KANTELE, divisor)


def values(settings: Settings, report: Report) -> None:
    with target_with("values") as server:
        ours, theirs = settings.rounds(
            lambda: run_load(server, "values", "kantele", settings.seconds, SERVER_CORE),
            lambda: run_load(server, "values", "mooncake", settings.seconds, SERVER_CORE, wrapper=ONLY_LOOPBACK),
        )
    peer = "Mooncake Store, TCP"
    for work in VALUE_WORKS:
        references = [series(peer, theirs, work)]
        if work == "get 2 MiB":
            references.append(series("memcpy on one core", ours, "copy", Role.LIMIT))
        report.add(Row(f"Python, batches, {work}", "GB/s", own_series(ours, work), references))
    their_lookups = series(peer, theirs, "lookup", divisor=1)
    report.add(Row("Python, batches, lookups", "/s", own_series(ours, "lookup", divisor=1), [their_lookups]))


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
        ours, theirs = settings.rounds(with_kantele, with_valkey)
    for work in ("store", "load"):
        report.add(
            Row(f"lmcache bench l2, 2 MiB, {work}", "GB/s", own_series(ours, work), [series("Valkey", theirs, work)])
        )


def model(settings: Settings, report: Report) -> None:
    url = "s3://models/model.safetensors"
    with target_with("models") as server:
        file: Path = server.folder / "model.safetensors"
        run_load(server, "model", "make", file, url)
        server.client("cp", file, url)

        def loading_by(system: str) -> Callable[[], Figures]:
            return lambda: run_load(server, "model", system, file, url)

        ours, runai, local = settings.rounds(*map(loading_by, ("kantele", "runai", "safetensors")))
    references = [
        series("runai-model-streamer", runai, "load"),
        series("safetensors from the page cache", local, "load"),
    ]
    report.add(Row("Python, a model of 500 MB into torch", "GB/s", own_series(ours, "load"), references))


def checkpoint(settings: Settings, report: Report) -> None:
    with target_with("checkpoints") as server:
        ours, theirs = settings.rounds(
            lambda: run_load(server, "checkpoint", "kantele", "s3://checkpoints/ours"),
            lambda: run_load(server, "checkpoint", "s3torchconnector", "s3://checkpoints/theirs"),
        )
    for work in ("save", "load"):
        name = f"Python, a checkpoint of 500 MB, {work}"
        report.add(Row(name, "GB/s", own_series(ours, work), [series("s3torchconnector", theirs, work)]))


PARTS = {"python-values": values, "python-lmcache": lmcache, "python-model": model, "python-checkpoint": checkpoint}
