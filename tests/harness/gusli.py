"""Our own Gusli client through its C interface, and what else the Gusli tests share."""

import contextlib
import ctypes
import functools
import multiprocessing
import os
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from ctypes import POINTER, Structure, byref, c_char_p, c_int32, c_size_t, c_uint32, c_uint64, c_void_p

from .target import MIB, PROGRAMS, random_bytes, wait_until

READ, WRITE, FLUSH, UNMAP = range(4)
DONE, ABANDONED, RELEASED = range(3)
NOBODY = 65534
forking = multiprocessing.get_context("fork")
# A child must not inherit a lock of the library from the healthy client's thread.
in_library = threading.Lock()
os.register_at_fork(before=in_library.acquire, after_in_parent=in_library.release, after_in_child=in_library.release)


class Options(Structure):
    _fields_ = [(name, c_uint32) for name in ("flags", "open_timeout_ms", "reconnect_timeout_ms", "requests_max")]
    _fields_ += [("bytes_max", c_uint64), ("ranges_max", c_uint64), ("callback", c_void_p)]


class Range(Structure):
    _fields_ = (("memory", c_void_p), ("bytes", c_uint64), ("offset", c_uint64))


class Request(Structure):
    _fields_ = [("operation", c_uint32), ("timeout_ms", c_uint32), ("ranges", POINTER(Range))]
    _fields_ += [("range_count", c_size_t), ("context", c_size_t)]


class Event(Structure):
    _fields_ = (("context", c_size_t), ("status", c_int32), ("kind", c_uint32))


@functools.cache
def library():
    loaded = ctypes.CDLL(PROGRAMS / "libkantele_gusli.so")
    loaded.kantele_alloc.restype, loaded.kantele_last_error.restype = c_void_p, c_char_p
    return loaded


def config_line(address, id="11", cookie="-"):
    return f"{id} N W N {address} {cookie}"


class Client:
    """An open device with one allocation. A range is (place in the allocation, bytes, offset on the device)."""

    def __init__(self, line, size=2 * MIB, stock=False, **options):
        self.device, self.size = c_void_p(), size
        options = byref(Options(flags=2 * stock, **options))
        if status := library().kantele_open(line.encode(), line.split()[0].encode(), options, byref(self.device)):
            raise OSError(-status, library().kantele_last_error().decode())
        self.address = library().kantele_alloc(self.device, c_size_t(size))
        self.bytes = memoryview((ctypes.c_char * size).from_address(self.address)).cast("B")

    def __enter__(self):
        return self

    def __exit__(self, *_):
        library().kantele_close(self.device)
        library().kantele_free(c_void_p(self.address))

    def request(self, operation, ranges, context=0, timeout_ms=60_000):
        array = (Range * len(ranges))(*((self.address + at, size, offset) for at, size, offset in ranges))
        return byref(Request(operation, timeout_ms, array, len(ranges), context))

    def run(self, operation, *ranges, **options):
        return library().kantele_run(self.device, self.request(operation, ranges, **options))

    def submit(self, operation, *ranges, **options):
        assert library().kantele_submit(self.device, self.request(operation, ranges, **options)) == 0

    def cancel(self, context):
        library().kantele_cancel(self.device, c_size_t(context))

    def poll(self, timeout_ms=-1):
        events = (Event * 512)()
        count = library().kantele_poll(self.device, events, c_size_t(512), timeout_ms)
        return [(event.context, event.status, event.kind) for event in events[:count]]

    def statuses(self):
        """Of everything that is outstanding."""
        return [status for events in iter(self.poll, []) for _, status, _ in events]

    def round_trip(self, offset=0, seed=0):
        half = self.size // 2
        self.bytes[:half] = data = random_bytes(half, seed)
        assert (self.run(WRITE, (0, half, offset)), self.run(READ, (half, half, offset))) == (0, 0)
        assert self.bytes[half:].tobytes() == data


def sessions(target):
    return target.rpc("gusli_get_sessions")


def counts(target, id="11"):
    return next(entry for entry in target.rpc("gusli_get_exports") if entry["id"] == id)


@contextlib.contextmanager
def healthy_client(target, offset=32 * MIB):
    """Verifies its data throughout. In the end its first session must be the only one."""
    stop, rounds = threading.Event(), []

    def work():
        while not stop.wait(0.002):
            with in_library:
                client.round_trip(offset, seed=len(rounds))
            rounds.append(True)

    with Client(config_line(target.gusli_socket), size=MIB // 8) as client, ThreadPoolExecutor() as pool:
        (own,) = (session["id"] for session in sessions(target))
        working = pool.submit(work)
        try:
            yield
            wait_until(lambda: [session["id"] for session in sessions(target)] == [own], "the other sessions' end")
            goal = len(rounds) + 2
            wait_until(lambda: len(rounds) >= goal or working.done(), "the healthy client")
        finally:
            stop.set()
            working.result()


@contextlib.contextmanager
def other_process(function):
    """Runs `function(report)` in a child, and gives its first report. The child lives on until it is killed."""
    reader, writer = forking.Pipe()

    def report(value):
        writer.send(value)
        writer.recv()

    child = forking.Process(target=function, args=(report,))
    child.start()
    writer.close()
    try:
        yield reader.recv()
    finally:
        child.kill()
        child.join()


def become(uid):
    """Leaves the process as open to its new user as one that the user had started."""
    os.setgroups([])
    os.setgid(uid)
    os.setuid(uid)
    set_dumpable = 4
    assert ctypes.CDLL(None).prctl(set_dumpable, 1, 0, 0, 0) == 0


def as_nobody(folder):
    """Options for `launch`. The build may lie where that user cannot go."""
    os.chown(folder, NOBODY, NOBODY)
    return {"executable": shutil.copy(PROGRAMS / "kantele", folder), "user": NOBODY, "group": NOBODY}
