"""The cores and folders that benchmarks use, and what the kernel says of a process."""

import os
import re
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

# Each server runs on the first core, and the load on the second.
SERVER_CORE, LOAD_CORE = sorted(os.sched_getaffinity(0))[:2]
KIB = 1 << 10
MIB = 1 << 20
# Where a server's files are kept.
IN_RAM = "/dev/shm"
ON_DISK = "/var/tmp"


def move_to_server_core() -> None:
    """Binds the calling process, and all that it starts, to the server's core."""
    os.sched_setaffinity(0, {SERVER_CORE})


@contextmanager
def new_folder(parent: str = IN_RAM) -> Iterator[Path]:
    with tempfile.TemporaryDirectory(prefix="kantele-bench-", dir=parent) as path:
        yield Path(path)


def find_number(pattern: str, text: str) -> float:
    """The number that the pattern's first group matches in the text."""
    found = re.search(pattern, text)
    if not found:
        raise ValueError(f"{pattern!r} is not in: {text}")
    return float(found[1])


def peak_memory_mib(pid: int) -> float:
    status = Path(f"/proc/{pid}/status").read_text()
    return find_number(r"VmHWM:\s+(\d+)", status) / 1024


def cpu_seconds(pid: int) -> float:
    """The processor time of all threads of a process, so far."""
    nanoseconds = 0
    for path in Path(f"/proc/{pid}/task").glob("*/schedstat"):
        nanoseconds += int(path.read_text().split()[0])
    return nanoseconds / 1e9
