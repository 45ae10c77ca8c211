"""Starting servers on their core, and repeating measurements."""

import json
import os
import re
import statistics
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from harness import Target

SERVER_CORE, LOAD_CORE = sorted(os.sched_getaffinity(0))[:2]
MIB = 1 << 20
Entry = dict[str, Any]


@dataclass
class Settings:
    seconds: int
    repeats: int
    has_peers: bool

    def medians(self, *measures: Callable[[], float]) -> list[float]:
        """They take turns, so that a change in the machine's speed meets all of them."""
        rounds = [[measure() for measure in measures] for _ in range(self.repeats)]
        return [statistics.median(results) for results in zip(*rounds, strict=True)]


def on_server_core() -> None:
    os.sched_setaffinity(0, {SERVER_CORE})


@contextmanager
def new_folder(parent: str = "/dev/shm") -> Iterator[Path]:
    with tempfile.TemporaryDirectory(prefix="kantele-bench-", dir=parent) as path:
        yield Path(path)


@contextmanager
def kantele(
    folder: Path, *entries: Entry, memory_mb: int = 4096, cores: tuple[int, ...] = (SERVER_CORE,)
) -> Iterator[Any]:
    """Its helper threads share its cores too."""
    flags = ["-s", str(memory_mb), "-m", hex(sum(1 << core for core in cores))]
    target = Target(folder, entries, flags, preexec_fn=lambda: os.sched_setaffinity(0, cores)).start()
    try:
        yield target
    finally:
        target.stop()


def bench_gusli(target: Any, settings: Settings, *flags: object, export: str = "11") -> Any:
    where = ["--socket", target.gusli_socket, "--id", export]
    return json.loads(target.client("bench", "gusli", *where, "--seconds", settings.seconds, "--json", *flags))


def number(pattern: str, text: str) -> float:
    found = re.search(pattern, text)
    if not found:
        raise ValueError(f"{pattern!r} is not in: {text}")
    return float(found[1])


def peak_memory_mib(pid: int) -> float:
    return number(r"VmHWM:\s+(\d+)", Path(f"/proc/{pid}/status").read_text()) / 1024
