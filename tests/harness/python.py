"""Targets, clients and memory for the tests of the Python package."""

import ctypes
import mmap
import tempfile
from pathlib import Path
from typing import ClassVar

import kantele
import pytest

from .examples import free_port
from .target import MIB, SECRET, Target, aio, call, s3_service

BUCKET = "bucket"


def service(*bdev_names):
    """S3 with shared memory and the bucket, on a port that stays the same over a restart."""
    store, user, _ = s3_service(*bdev_names)
    bucket = call("s3_set_bucket", bucket=BUCKET, owner="main")
    listener = call("s3_add_listener", address=f"127.0.0.1:{free_port()}")
    return [store, user, bucket, call("s3_add_shm_listener", socket="s3.sock"), listener]


def settings_of(target):
    return {"endpoint_url": f"http://{target.address}", "access_key": "main", "secret_key": SECRET}


def client_of(target, **settings):
    return kantele.Client(**settings_of(target) | settings)


def shared_target():
    """Makes a module's fixture `target`, whose store is on a file, and which the AWS_* variables name."""

    @pytest.fixture(scope="module")
    def target():
        with (
            tempfile.TemporaryDirectory(prefix="kantele-", dir="/var/tmp") as path,
            pytest.MonkeyPatch.context() as patch,
        ):
            running = Target(Path(path), [aio(Path(path), "Disk", 2048), *service("Disk")]).start()
            for name, value in running.environment().items():
                patch.setenv(name, value)
            yield running
            running.stop()

    return target


def moved_by(target, transport):
    """The payload bytes that the target has received and sent by a transport."""
    traffic = target.rpc("s3_get_stats")["transports"].get(transport, {})
    return traffic.get("received_bytes", 0) + traffic.get("sent_bytes", 0)


class FilePool:
    """A file in /dev/shm, as vLLM has."""

    def __init__(self, size=8 * MIB):
        self.file = tempfile.NamedTemporaryFile(dir="/dev/shm")  # noqa: SIM115
        self.file.truncate(size)
        self.memory = mmap.mmap(self.file.fileno(), size)
        self.view = memoryview(self.memory)

    def close(self):
        self.file.close()


class DlTensor(ctypes.Structure):
    """DLPack's DLManagedTensor, without a version."""

    _fields_ = (
        ("data", ctypes.c_uint64),
        ("device_type", ctypes.c_int32),
        ("device_id", ctypes.c_int32),
        ("dimensions", ctypes.c_int32),
        ("type_code", ctypes.c_uint8),
        ("type_bits", ctypes.c_uint8),
        ("type_lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.c_void_p),
        ("byte_offset", ctypes.c_uint64),
        ("context", ctypes.c_void_p),
        ("deleter", ctypes.c_void_p),
    )


class GpuTensor:
    """Bytes on GPU 0, straight from CUDA's driver or its stand-in. A slice of it is a tensor too."""

    # A description must outlive its capsule's consumer, and has no deleter that would say when that is.
    exported: ClassVar = []

    def __init__(self, size, address=None):
        self.cuda = ctypes.CDLL("libcuda.so.1")
        context, pointer = ctypes.c_void_p(), ctypes.c_uint64(address or 0)
        assert self.cuda.cuInit(0) == self.cuda.cuDevicePrimaryCtxRetain(ctypes.byref(context), 0) == 0
        assert self.cuda.cuCtxSetCurrent(context) == 0
        if address is None:
            assert self.cuda.cuMemAlloc_v2(ctypes.byref(pointer), ctypes.c_size_t(size)) == 0
        self.pointer, self.size = pointer, size
        self.tensor = DlTensor(pointer, 2, 0, 1, 1, 8, 1, (ctypes.c_int64 * 1)(size))

    def __getitem__(self, cut):
        start, stop, _ = cut.indices(self.size)
        return GpuTensor(stop - start, self.pointer.value + start)

    def __dlpack_device__(self):
        return 2, 0

    def __dlpack__(self, stream):
        assert stream == 1
        self.exported.append(self.tensor)
        new_capsule = ctypes.PYFUNCTYPE(ctypes.py_object, *[ctypes.c_void_p] * 3)(("PyCapsule_New", ctypes.pythonapi))
        return new_capsule(ctypes.addressof(self.tensor), b"dltensor", None)

    def fill(self, data):
        assert self.cuda.cuMemcpyHtoD_v2(self.pointer, data, ctypes.c_size_t(len(data))) == 0

    def __bytes__(self):
        copy = ctypes.create_string_buffer(self.size)
        assert self.cuda.cuMemcpyDtoH_v2(copy, self.pointer, ctypes.c_size_t(self.size)) == 0
        return copy.raw


def check_gpu_round_trip(client, is_registered):
    """Returns why the GPU's memory was staged, if it was."""
    data = bytes(range(251)) * 4000
    source, target = GpuTensor(MIB), GpuTensor(MIB)
    if is_registered:
        client.register(source)
        client.register(target)
    source.fill(data)
    target.fill(bytes(MIB))
    client.put(BUCKET, "gpu/whole", source[: len(data)])
    assert client.get(BUCKET, "gpu/whole") == data
    client.put_many(BUCKET, ["gpu/joined"], [[source[100:70_000], source[:100]]])
    counts = client.get_many(BUCKET, ["gpu/joined", "gpu/whole"], [[target[500:70_000], target[:500]], target[70_000:]])
    assert counts == [70_000, MIB - 70_000]
    joined = data[100:70_000] + data[:100]
    assert bytes(target) == joined[69_500:] + joined[:69_500] + data[: MIB - 70_000]
    return client.staging_reason(target)
