"""What a Python program can do to the client: threads, forks, signals, and memory that it takes away."""

import _thread
import contextlib
import gc
import importlib.metadata
import itertools
import os
import pickle
import select
import signal
import socket
import subprocess
import sys
import threading
import time
import weakref
from pathlib import Path

import kantele
import numpy
import pytest
from harness import ROOT, SECRET, random_bytes, wait_until
from harness.python import BUCKET, FilePool, client_of, shared_target
from harness.target import MIB

target = shared_target()
VALUE = random_bytes(MIB)


@pytest.fixture
def client(target):
    with kantele.Client(allow_fallback=False) as client:
        client.put(BUCKET, "value", VALUE)
        yield client


class DlpackOnly:
    def __init__(self, array):
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__


def test_the_wheel_is_abi3_typed_installed_and_needs_nothing():
    package = Path(kantele.__file__).parent
    assert ROOT not in package.parents
    assert {"_native.abi3.so", "_native.pyi", "py.typed"} <= {path.name for path in package.iterdir()}
    assert not importlib.metadata.requires("kantele")
    program = "import sys, kantele; kantele.safetensors.load_file; print({'numpy', 'torch', 'fsspec'} & {*sys.modules})"
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "set()\n"


def test_the_stubs_are_those_of_the_native_module(folder):
    # Before Python 3.12 the buffer protocol has no method.
    (folder / "allowed").write_text("kantele._native.Buffer.__buffer__\n")
    (folder / "mypy.ini").write_text("[mypy]\nignore_errors = True\n")
    command = ["-m", "mypy.stubtest", "kantele._native", "--allowlist", "allowed", "--ignore-unused-allowlist"]
    subprocess.run([sys.executable, *command, "--mypy-config-file", "mypy.ini"], cwd=folder, check=True)


def test_any_contiguous_memory_will_do(client):
    array = numpy.arange(6, dtype="<u2").reshape(2, 3)
    for data in (array, DlpackOnly(array), array.view("V2"), array.tobytes()):
        client.put(BUCKET, "array", data)
        assert client.get(BUCKET, "array") == array.tobytes()
    times = numpy.zeros(3, "M8[s]")
    assert client.get_into(BUCKET, "array", times) == client.get_into(BUCKET, "array", DlpackOnly(array)) == 12
    assert times.tobytes()[:12] == array.tobytes()


def test_a_buffer_lives_for_as_long_as_any_view_of_it(client):
    views = [numpy.from_dlpack(client.get(BUCKET, "value")), numpy.frombuffer(client.get(BUCKET, "value"), "u1")]
    shared = numpy.from_dlpack(client.allocate(MIB))
    assert client.staging_reason(shared[5:]) is None
    client.get_into(BUCKET, "value", shared)
    client.close()
    gc.collect()
    assert [view.tobytes() for view in [*views, shared]] == [VALUE] * 3


read_only = numpy.zeros(4)
read_only.flags.writeable = False


@pytest.mark.parametrize(
    ("memory", "error", "words"),
    [
        (b"1234", TypeError, "read-only"),
        (DlpackOnly(read_only), TypeError, "read-only"),
        (numpy.zeros(8)[::2], ValueError, "not contiguous"),
        (DlpackOnly(numpy.zeros((2, 3)).T), ValueError, "not contiguous"),
        (numpy.array([None, None]), TypeError, "Python objects"),
        (numpy.zeros(2, [("Offset", "M8[s]"), ("thing", "O")]), TypeError, "Python objects"),
        ("text", TypeError, "str has neither"),
        ([[bytearray(1)]], TypeError, "must not be lists"),
    ],
)
def test_memory_that_cannot_be_filled_is_refused(client, memory, error, words):
    with pytest.raises(error, match=words):
        client.get_into(BUCKET, "value", memory)


def test_wrong_arguments_are_named(client, monkeypatch):
    mistakes = [
        (lambda: client.exists_many(BUCKET, "key"), "is one string"),
        (lambda: client.put_many(BUCKET, ["a", "b"], [b""]), "2 keys and 1 memories"),
        (lambda: client.get_many(BUCKET, ["a"], [bytearray(1)], []), "1 keys and 0 offsets"),
        (lambda: client.get_many(BUCKET, ["a"], [bytearray(1)], range(1 << 45)), "1 keys and 10001 offsets"),
        (lambda: client.exists_many(BUCKET, ["k" * MIB] * 10_000), "more than 64 MiB"),
        (lambda: client.get(BUCKET, "value", timeout=float("nan")), "timeout must be"),
        (lambda: client.get(BUCKET, ""), "needs a bucket and a key"),
        (lambda: client.get_into(BUCKET, "value", bytearray(9), 2**64 - 1), "range"),
        (lambda: client.create_bucket(f"{BUCKET}/value"), "is no bucket's name"),
        (lambda: client.delete_bucket(f"{BUCKET}/value"), "is no bucket's name"),
        (lambda: client.put(f"{BUCKET}/", "key", b""), "is no bucket's name"),
        (lambda: client.put_many(f"{BUCKET}/folder", ["key"], [b""]), "is no bucket's name"),
        (lambda: kantele.Client(timeout="10"), "timeout"),
        (lambda: client.allocate(2**62), "cannot allocate"),
        (lambda: client.allocate(2**64 - 1), "cannot allocate"),
        (lambda: kantele.Client(transport="tcp"), "transport must be one of auto"),
        (lambda: kantele.Client("localhost:9000"), "must be http://"),
        (lambda: kantele.Client(in_flight=0), "may be in flight"),
    ]
    for mistake, words in mistakes:
        with pytest.raises((TypeError, ValueError, MemoryError), match=words):
            mistake()
    monkeypatch.delenv("AWS_ENDPOINT_URL")
    with pytest.raises(ValueError, match="set AWS_ENDPOINT_URL"):
        kantele.Client()


def test_wrong_keys_are_a_permission_error_that_survives_pickling(target):
    with pytest.raises(PermissionError, match="SignatureDoesNotMatch") as caught:
        client_of(target, secret_key="wrong" + SECRET).get(BUCKET, "value")
    copy = pickle.loads(pickle.dumps(caught.value))
    assert (type(copy), str(copy), copy.status) == (kantele.AccessError, str(caught.value), 403)
    assert SECRET not in str(copy) + repr(copy)


def test_memory_is_held_while_a_forgotten_call_runs_and_not_after(target, client):
    array = numpy.zeros(MIB, "u1")
    reference = weakref.ref(array)
    growing = bytearray(MIB)
    with target.frozen():
        client.submit_get_many(BUCKET, ["value"] * 2, [array, growing])
        del array
        gc.collect()
        assert reference() is not None
        with pytest.raises(BufferError):
            growing.append(0)
    wait_until(lambda: client.exists_many(BUCKET, ["value"]) and reference() is None, "the memory to be let go")
    assert growing == VALUE


def test_a_pool_is_held_until_it_is_unregistered(client, closing):
    pool = closing(FilePool())
    client.register(pool.view[: 2 * MIB])
    client.register(pool.view[:MIB])
    with pytest.raises(ValueError, match="overlaps"):
        client.register(pool.view[MIB:])
    client.get_into(BUCKET, "value", pool.view[:MIB])
    with pytest.raises(BufferError):
        pool.memory.close()
    client.unregister(pool.view[: 2 * MIB])
    pool.view.release()
    pool.memory.close()


def test_calls_do_not_block_and_notify_when_they_end(target, client):
    event = os.eventfd(0)
    with target.frozen():
        call = client.submit_exists_many(BUCKET, ["value", "other"], notify=event)
        assert not call.wait(0.05)
        assert not select.select([event], [], [], 0)[0]
    assert os.eventfd_read(event) == 1
    assert call.done()
    assert call.result() == call.result() == [True, False]
    os.close(event)


def test_no_thread_is_started_for_a_call(client):
    def threads_after(calls):
        seen = set()
        for _ in range(calls):
            client.get_many(BUCKET, ["value"] * 8, [bytearray(MIB) for _ in range(8)])
            seen |= set(os.listdir("/proc/self/task"))
        return seen

    warm = threads_after(20)
    assert len(threads_after(100) - warm) < 10


@pytest.fixture
def ctrl_c_raises():
    """A shell's background job inherits an ignored SIGINT, and Python then installs no handler."""
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, previous)


class PiecesWithCtrlC(list):
    """Ctrl-C comes while the native module goes through these, and no Python code runs that would notice it."""

    def __iter__(self):
        return itertools.chain(super().__iter__(), filter(None, map(_thread.interrupt_main, [signal.SIGINT])))


@pytest.mark.usefixtures("ctrl_c_raises")
@pytest.mark.parametrize("ending", ["timeout", "cancel", "signal", "early signal"])
@pytest.mark.parametrize("way", ["pool", "private", "http"])
def test_a_call_to_a_stopped_target_can_be_ended_and_writes_nothing_later(target, closing, way, ending):
    client = client_of(target, transport="http" if way == "http" else "shm", allow_fallback=False)
    memory = closing(FilePool(MIB)).view
    if way == "pool":
        client.register(memory)
    client.put(BUCKET, "value", VALUE)
    client.get_many(BUCKET, ["value"], [memory])
    memory[:] = bytes(MIB)
    with target.frozen():
        if ending == "timeout":
            with pytest.raises(TimeoutError, match=r"bucket 'bucket': .*not finished in time"):
                client.get_many(BUCKET, ["value"], [memory], timeout=0.1)
        elif ending == "cancel":
            call = client.submit_get_many(BUCKET, ["value"], [memory])
            assert not call.wait(0.1)
            call.cancel()
            with pytest.raises(kantele.CancelledError):
                call.result()
        elif ending == "early signal":
            with pytest.raises(KeyboardInterrupt):
                client.get_many(BUCKET, ["value"], [PiecesWithCtrlC([memory])])
        else:
            # The timer's thread runs only if the call has released the interpreter's lock.
            threading.Timer(0.1, os.kill, [os.getpid(), signal.SIGINT]).start()
            with pytest.raises(KeyboardInterrupt):
                client.get_many(BUCKET, ["value"], [memory])
    assert client.get(BUCKET, "value") == VALUE
    assert memory == bytes(MIB)
    assert client.get_many(BUCKET, ["value"], [memory]) == [MIB]


def test_cancelling_one_call_spoils_no_other_on_the_same_pool(client):
    pool = memoryview(client.allocate(32 * MIB))
    slices = [pool[at : at + MIB] for at in range(0, len(pool), MIB)]
    for round_number in range(10):
        pool[:] = bytes(len(pool))
        kept = client.submit_get_many(BUCKET, ["value"] * 16, slices[:16])
        cancelled = client.submit_get_many(BUCKET, ["value"] * 16, slices[16:])
        time.sleep(round_number / 2000)
        cancelled.cancel()
        cancelled.wait()
        pool[16 * MIB :] = bytes(16 * MIB)
        assert kept.result() == [MIB] * 16
        assert bytes(pool) == VALUE * 16 + bytes(16 * MIB)


def test_a_forked_child_goes_on_and_leaves_its_parent_alone(target, client):
    buffer = client.allocate(2 * MIB)
    client.get_into(BUCKET, "value", buffer)
    is_over = threading.Event()

    def keep_busy():
        while not is_over.is_set():
            assert client.get_many(BUCKET, ["value"], [buffer[:MIB]]) == [MIB]

    busy = threading.Thread(target=keep_busy)
    busy.start()
    try:
        for _ in range(10):
            parents_call = client.submit_exists_many(BUCKET, ["value"])
            if (child := os.fork()) == 0:
                status = 1
                try:
                    signal.alarm(30)
                    with pytest.raises(RuntimeError, match="forked"):
                        parents_call.result()
                    buffer[MIB:] = bytes(MIB)
                    assert client.get_into(BUCKET, "value", buffer[MIB:]) == MIB
                    assert buffer[MIB:] == VALUE
                    client.close()
                    status = 0
                finally:
                    os._exit(status)
            assert os.waitpid(child, 0)[1] == 0
            assert parents_call.result() == [True]
    finally:
        is_over.set()
        busy.join()
    assert pickle.loads(pickle.dumps(client)).get(BUCKET, "value") == VALUE


@pytest.mark.parametrize(
    "work",
    [
        'client.submit_get_many("bucket", ["value"] * 4, [bytearray(1 << 20) for _ in range(4)]).wait(0.001)',
        'client.put_many("bucket", ["a"] * 50, (time.sleep(0.001) or b"" for _ in range(50)))',
        'client.exists_many("bucket", [""] * 5000)',
    ],
)
def test_a_program_can_end_in_the_middle_of_its_calls(client, work):
    program = f"""
import contextlib, threading, time, kantele
client = kantele.Client()
def work():
    while True:
        with contextlib.suppress(kantele.BatchError):
            {work}
for _ in range(4):
    threading.Thread(target=work, daemon=True).start()
time.sleep(0.2)
"""
    for _ in range(3):
        done = subprocess.run([sys.executable, "-c", program], capture_output=True, timeout=60)
        assert (done.returncode, done.stderr) == (0, b"")


def test_calls_end_in_time_although_a_stopped_target_takes_no_more_connections(target, client):
    buffer = client.allocate(10)
    with target.frozen():
        with contextlib.suppress(BlockingIOError):
            while True:
                with socket.socket(socket.AF_UNIX, socket.SOCK_STREAM | socket.SOCK_NONBLOCK) as connection:
                    connection.connect(str(target.folder / "s3.sock"))
        with pytest.raises(TimeoutError):
            client.put(BUCKET, "key", buffer, timeout=0.1)
