"""The cores and folders that benchmarks use, and what the kernel says of a process."""

import mmap
import os
import re
import resource
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

CORES = sorted(os.sched_getaffinity(0))
# Each server runs on the first core, and the load on the second.
SERVER_CORE, LOAD_CORE = CORES[:2]
KIB = 1 << 10
MIB = 1 << 20
# Where a server's files are kept.
IN_RAM = "/dev/shm"
ON_DISK = "/var/tmp"


def move_to_server_core() -> None:
    """Binds the calling process, and all that it starts, to the server's core."""
    os.sched_setaffinity(0, {SERVER_CORE})


def raise_descriptor_limit() -> None:
    """Lets every server that is started from now on have thousands of connections."""
    _soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))


def warm_free_memory(byte_count: int) -> None:
    """Touches and frees memory, which whoever allocates next will get.

    A virtual machine may hand memory that stays free back to its host, and is then slow to supply it again.
    """
    mmap.mmap(-1, byte_count, flags=mmap.MAP_SHARED | mmap.MAP_POPULATE).close()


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
