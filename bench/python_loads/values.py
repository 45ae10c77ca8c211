"""Batches of puts, gets and lookups, to Kantele or to Mooncake Store: `kantele|mooncake SECONDS SERVER_CORE`.

Mooncake listens on every address, so run that case in a network namespace that has only loopback.
"""

import contextlib
import ctypes
import hashlib
import json
import mmap
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from typing import Any, Protocol

MIB = 1 << 20
# The size of a value, and how many a batch has.
BATCHES = {"2 MiB": (2 * MIB, 64), "16 KiB": (16 << 10, 512)}
LOOKUP_KEYS = 512
POOL_BYTES = 128 * MIB
# Every put writes new keys. So much is stored before it is deleted again, outside the measured time.
STORED_BYTES_MAX = 1024 * MIB
SEGMENT_BYTES = 2048 * MIB
MASTER = "127.0.0.1:50051"


class Store(Protocol):
    """The values of a batch lie one after the other in the pool. Each call returns the number of keys it has served."""

    def cut_pool(self, size: int, count: int) -> None: ...
    def put(self, keys: list[str]) -> int: ...
    def get(self, keys: list[str]) -> int: ...
    def look_up(self, keys: list[str]) -> int: ...
    def delete(self, keys: list[str]) -> None: ...


class Kantele:
    def __init__(self, pool: mmap.mmap) -> None:
        import kantele

        self.client = kantele.Client(transport="shm", allow_fallback=False)
        self.client.register(pool)
        self.pool = memoryview(pool)

    def cut_pool(self, size: int, count: int) -> None:
        self.size = size
        self.slices = [self.pool[index * size : (index + 1) * size] for index in range(count)]

    def put(self, keys: list[str]) -> int:
        self.client.put_many("values", keys, self.slices)
        return len(keys)

    def get(self, keys: list[str]) -> int:
        return self.client.get_many("values", keys, self.slices).count(self.size)

    def look_up(self, keys: list[str]) -> int:
        return self.client.exists_many("values", keys).count(True)

    def delete(self, keys: list[str]) -> None:
        self.client.delete_many("values", keys)


def join_mooncake(segment_bytes: int) -> Any:
    from mooncake.store import MooncakeDistributedStore

    store = MooncakeDistributedStore()
    if store.setup("127.0.0.1", "P2PHANDSHAKE", segment_bytes, 16 * MIB, "tcp", "", MASTER) != 0:
        raise RuntimeError("Mooncake's client did not start")
    return store


class Mooncake:
    def __init__(self, pool: mmap.mmap) -> None:
        self.store = join_mooncake(0)
        self.address = ctypes.addressof(ctypes.c_char.from_buffer(pool))
        self.store.register_buffer(self.address, len(pool))

    def cut_pool(self, size: int, count: int) -> None:
        self.sizes = [size] * count
        self.addresses = [self.address + index * size for index in range(count)]

    def put(self, keys: list[str]) -> int:
        return int(self.store.batch_put_from(keys, self.addresses, self.sizes).count(0))

    def get(self, keys: list[str]) -> int:
        return int(self.store.batch_get_into(keys, self.addresses, self.sizes).count(self.sizes[0]))

    def look_up(self, keys: list[str]) -> int:
        return int(self.store.batch_is_exist(keys).count(1))

    def delete(self, keys: list[str]) -> None:
        self.store.batch_remove(keys, True)


@contextlib.contextmanager
def mooncake_servers(core: int) -> Iterator[None]:
    """The master, and a process that holds the segment."""
    with contextlib.ExitStack() as stack:

        def start(*command: str) -> "subprocess.Popen[bytes]":
            pinned = ["taskset", "-c", str(core), *command]
            process = subprocess.Popen(pinned, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL)
            stack.callback(process.wait)
            stack.callback(process.kill)
            return process

        import mooncake

        master = os.path.join(os.path.dirname(mooncake.__file__), "mooncake_master")
        start(master)
        time.sleep(2)
        holder = start(sys.executable, __file__, "hold-segment")
        if holder.stdout is None or b"ready\n" not in iter(holder.stdout.readline, b""):
            raise RuntimeError("Mooncake's segment did not come up")
        yield


def timed(call: Callable[[list[str]], int], keys: list[str]) -> float:
    began = time.perf_counter()
    served = call(keys)
    elapsed = time.perf_counter() - began
    if served != len(keys):
        raise RuntimeError(f"only {served} of {len(keys)} keys were served")
    return elapsed


def measure(store: Store, pool: mmap.mmap, seconds: float) -> dict[str, float]:
    """Bytes a second for each size, and keys a second for the lookups. The first round of each size warms up."""
    serial = 0
    figures = {}
    for name, (size, count) in BATCHES.items():
        store.cut_pool(size, count)
        content = os.urandom(size * count)
        spent: dict[str, list[float]] = {"put": [], "get": [], "lookup": []}
        while sum(spent["put"][1:]) + sum(spent["get"][1:]) < 2 * seconds:
            batches = []
            for _ in range(STORED_BYTES_MAX // len(content)):
                batches.append([hashlib.sha256(b"%d" % (serial + index)).hexdigest() for index in range(count)])
                serial += count
            pool[: len(content)] = content
            spent["put"].append(sum(timed(store.put, keys) for keys in batches))
            pool[: len(content)] = bytes(len(content))
            spent["lookup"].append(sum(timed(store.look_up, keys) for keys in batches))
            spent["get"].append(sum(timed(store.get, keys) for keys in batches))
            if pool[: len(content)] != content:
                raise RuntimeError("the values came back changed")
            for keys in batches:
                store.delete(keys)
        rounds = len(spent["put"]) - 1
        for work in ("put", "get"):
            figures[f"{work} {name}"] = rounds * STORED_BYTES_MAX / sum(spent[work][1:])
        if count == LOOKUP_KEYS:
            figures["lookup"] = rounds * STORED_BYTES_MAX / size / sum(spent["lookup"][1:])
    return figures


def copy_rate(pool: mmap.mmap) -> float:
    """The bytes a second that one core copies from RAM to the pool, in the target's steps. It bounds a get."""
    step = 256 << 10
    source = memoryview(b"\1" * STORED_BYTES_MAX)
    with memoryview(pool) as target:
        began = time.perf_counter()
        for at in range(0, len(source), step):
            target[at % POOL_BYTES : at % POOL_BYTES + step] = source[at : at + step]
        return len(source) / (time.perf_counter() - began)


def main() -> None:
    if sys.argv[1] == "hold-segment":
        _store = join_mooncake(SEGMENT_BYTES)
        print("ready", flush=True)
        time.sleep(3600)
    system, seconds, server_core = sys.argv[1:]
    with tempfile.TemporaryFile(dir="/dev/shm") as file:
        file.truncate(POOL_BYTES)
        pool = mmap.mmap(file.fileno(), POOL_BYTES)
    if system == "kantele":
        figures = measure(Kantele(pool), pool, float(seconds)) | {"copy": copy_rate(pool)}
    else:
        with mooncake_servers(int(server_core)):
            figures = measure(Mooncake(pool), pool, float(seconds))
    print(json.dumps(figures), flush=True)
    # Mooncake's client would wait for its master.
    os._exit(0)


main()
