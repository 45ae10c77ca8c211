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

# The constants and structures of kantele_gusli.h.
READ, WRITE, FLUSH, UNMAP = range(4)
DONE, ABANDONED, RELEASED = range(3)
NO_FAST_PATHS = 2

NOBODY = 65534
EVENTS_PER_POLL = 512
forking = multiprocessing.get_context("fork")
# A child must not inherit a lock of the library from the healthy client's thread.
in_library = threading.Lock()
os.register_at_fork(before=in_library.acquire, after_in_parent=in_library.release, after_in_child=in_library.release)


class Options(Structure):
    _fields_ = (
        ("flags", c_uint32),
        ("open_timeout_ms", c_uint32),
        ("reconnect_timeout_ms", c_uint32),
        ("requests_max", c_uint32),
        ("bytes_max", c_uint64),
        ("ranges_max", c_uint64),
        ("callback", c_void_p),
    )


class Range(Structure):
    _fields_ = (("memory", c_void_p), ("bytes", c_uint64), ("offset", c_uint64))


class Request(Structure):
    _fields_ = (
        ("operation", c_uint32),
        ("timeout_ms", c_uint32),
        ("ranges", POINTER(Range)),
        ("range_count", c_size_t),
        ("context", c_size_t),
    )


class Event(Structure):
    _fields_ = (("context", c_size_t), ("status", c_int32), ("kind", c_uint32))


@functools.cache
def library():
    loaded = ctypes.CDLL(PROGRAMS / "libkantele_gusli.so")
    loaded.kantele_alloc.restype = c_void_p
    loaded.kantele_last_error.restype = c_char_p
    return loaded


def config_line(address, id="11", cookie="-"):
    """The line of a Gusli config for a server's export."""
    return f"{id} N W N {address} {cookie}"


class Client:
    """An open device with one allocation, whose contents are `bytes`.

    A range is (place in the allocation, bytes, offset on the device).
    """

    def __init__(self, line, size=2 * MIB, stock=False, **options):
        self.device = c_void_p()
        self.size = size
        id = line.split()[0]
        options = Options(flags=NO_FAST_PATHS if stock else 0, **options)
        status = library().kantele_open(line.encode(), id.encode(), byref(options), byref(self.device))
        if status != 0:
            raise OSError(-status, library().kantele_last_error().decode())
        self.address = library().kantele_alloc(self.device, c_size_t(size))
        self.bytes = memoryview((ctypes.c_char * size).from_address(self.address)).cast("B")

    def __enter__(self):
        return self

    def __exit__(self, *_):
        library().kantele_close(self.device)
        library().kantele_free(c_void_p(self.address))

    def request(self, operation, ranges, context=0, timeout_ms=60_000):
        in_memory = [Range(self.address + place, size, offset) for place, size, offset in ranges]
        array = (Range * len(ranges))(*in_memory)
        return byref(Request(operation, timeout_ms, array, len(ranges), context))

    def run(self, operation, *ranges, **options):
        """Runs a request, and returns its status."""
        return library().kantele_run(self.device, self.request(operation, ranges, **options))

    def submit(self, operation, *ranges, **options):
        assert library().kantele_submit(self.device, self.request(operation, ranges, **options)) == 0

    def cancel(self, context):
        library().kantele_cancel(self.device, c_size_t(context))

    def poll(self, timeout_ms=-1):
        """The next events, each as (context, status, kind). There are none once nothing is outstanding."""
        events = (Event * EVENTS_PER_POLL)()
        count = library().kantele_poll(self.device, events, c_size_t(EVENTS_PER_POLL), timeout_ms)
        assert count >= 0
        return [(event.context, event.status, event.kind) for event in events[:count]]

    def events(self):
        """Waits for everything that is outstanding, and returns its events."""
        events = []
        while more := self.poll():
            events += more
        return events

    def statuses(self):
        """Waits for everything that is outstanding, and returns its statuses."""
        return [status for _, status, _ in self.events()]

    def round_trip(self, offset=0, seed=0):
        """Writes random bytes from the first half of the allocation, and reads them back into the second."""
        half = self.size // 2
        data = random_bytes(half, seed)
        self.bytes[:half] = data
        assert self.run(WRITE, (0, half, offset)) == 0
        assert self.run(READ, (half, half, offset)) == 0
        assert self.bytes[half:].tobytes() == data


def sessions(target):
    return target.rpc("gusli_get_sessions")


def counts(target, id="11"):
    """One export's entry of gusli_get_exports."""
    return next(entry for entry in target.rpc("gusli_get_exports") if entry["id"] == id)


@contextlib.contextmanager
def healthy_client(target, offset=32 * MIB):
    """Runs a client beside the block, which verifies its data throughout.

    After the block, that client must still have its first session, and no other session may be left.
    """
    stop = threading.Event()
    rounds = 0

    def work():
        nonlocal rounds
        while not stop.wait(0.002):
            with in_library:
                client.round_trip(offset, seed=rounds)
            rounds += 1

    def session_ids():
        return [session["id"] for session in sessions(target)]

    with Client(config_line(target.gusli_socket), size=MIB // 8) as client, ThreadPoolExecutor() as pool:
        (own,) = session_ids()
        working = pool.submit(work)
        try:
            yield
            wait_until(lambda: session_ids() == [own], "the other sessions' end")
            # The second round from now has begun after the block's end.
            goal = rounds + 2
            wait_until(lambda: rounds >= goal or working.done(), "the healthy client")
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
    """Changes this process's user, and leaves it as open to that user as a process that the user had started."""
    os.setgroups([])
    os.setgid(uid)
    os.setuid(uid)
    set_dumpable = 4
    assert ctypes.CDLL(None).prctl(set_dumpable, 1, 0, 0, 0) == 0


def as_nobody(folder):
    """Options with which `launch` runs a target as nobody. It runs a copy, since that user may not reach the build."""
    os.chown(folder, NOBODY, NOBODY)
    return {"executable": shutil.copy(PROGRAMS / "kantele", folder), "user": NOBODY, "group": NOBODY}
