#!/usr/bin/env python3
"""Uploads a safetensors file once by S3, and reads its tensors through NIXL's Gusli back end.

It needs a running target, the AWS_* settings for it, and: pip install boto3 numpy safetensors nixl-cu12
"""

import argparse
import json
import mmap
import subprocess
import tempfile
from pathlib import Path

import boto3
import numpy as np
import safetensors.numpy
from nixl_cu12._api import nixl_agent, nixl_agent_config
from numpy.typing import NDArray

RPC = Path(__file__).resolve().parents[1] / "scripts/rpc.py"
BUCKET = "models"
KEY = "example.safetensors"
BDEV = "Model0"
DEVICE = 12
BLOCK = 4096
# A safetensors file starts with the length of its JSON header, in this many bytes.
LENGTH_BYTES = 8
TYPES = {"F32": np.float32, "F16": np.float16, "I64": np.int64}
Tensors = dict[str, NDArray[np.generic]]


def round_down(offset: int) -> int:
    return offset - offset % BLOCK


def round_up(offset: int) -> int:
    return round_down(offset + BLOCK - 1)


class Export:
    """A Gusli export, read through NIXL into memory of the export's size."""

    def __init__(self, socket: Path, size: int) -> None:
        self.agent = nixl_agent("reader", nixl_agent_config(backends=[]))
        config = f"# Kantele\nversion=1\n{DEVICE} N W N {socket} none\n"
        self.agent.create_backend("GUSLI", {"client_name": "reader", "config_file": config})
        self.memory = np.frombuffer(mmap.mmap(-1, round_up(size)), np.uint8)
        self.buffer = self.agent.register_memory([(self.memory.ctypes.data, len(self.memory), DEVICE, "")], "DRAM")
        self.blocks = self.agent.register_memory([(0, len(self.memory), DEVICE, "")], "BLOCK")

    def read(self, start: int, end: int) -> bytes:
        """Returns these bytes of the export. The transfer itself starts and ends on blocks."""
        first = round_down(start)
        length = round_up(end) - first
        local = self.agent.get_xfer_descs([(self.memory.ctypes.data + first, length, DEVICE)], "DRAM")
        remote = self.agent.get_xfer_descs([(first, length, DEVICE)], "BLOCK")
        handle = self.agent.initialize_xfer("READ", local, remote, self.agent.name)
        state = self.agent.transfer(handle)
        while state == "PROC":
            state = self.agent.check_xfer_state(handle)
        if state != "DONE":
            raise OSError(f"a read ended with {state}")
        handle.release()
        return self.memory[start:end].tobytes()

    def close(self) -> None:
        self.agent.deregister_memory(self.blocks)
        self.agent.deregister_memory(self.buffer)


def read_tensors(socket: Path, size: int) -> Tensors:
    """Reads a safetensors file of `size` bytes from an export, as each process on the host would."""
    export = Export(socket, size)
    header_bytes = int.from_bytes(export.read(0, LENGTH_BYTES), "little")
    data_start = LENGTH_BYTES + header_bytes
    header = json.loads(export.read(LENGTH_BYTES, data_start))
    tensors: Tensors = {}
    for name, entry in header.items():
        start, end = entry["data_offsets"]
        data = export.read(data_start + start, data_start + end)
        tensors[name] = np.frombuffer(data, TYPES[entry["dtype"]]).reshape(entry["shape"])
    export.close()
    return tensors


def example_tensors() -> Tensors:
    random = np.random.default_rng(1)
    return {
        "embedding": random.standard_normal((5000, 768), np.float32),
        "bias": random.standard_normal(769).astype(np.float16),
        "positions": np.arange(513),
    }


def are_equal(found: Tensors, expected: Tensors) -> bool:
    if found.keys() != expected.keys():
        return False
    return all(np.array_equal(found[name], expected[name]) for name in expected)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("-s", dest="rpc_socket", default="/var/tmp/spdk.sock", help="the target's RPC socket")
    rpc_socket = parser.parse_args().rpc_socket

    def rpc(*arguments: str) -> None:
        subprocess.run([RPC, "-s", rpc_socket, *arguments], check=True, stdout=subprocess.DEVNULL)

    tensors = example_tensors()
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder) / KEY
        socket = Path(folder) / "gusli.sock"
        safetensors.numpy.save_file(tensors, file)
        s3 = boto3.client("s3")
        s3.create_bucket(Bucket=BUCKET)
        s3.upload_file(file, BUCKET, KEY)
        rpc("bdev_object_create", BDEV, BUCKET, KEY)
        try:
            rpc("gusli_create_export", str(DEVICE), BDEV, str(socket))
            found = read_tensors(socket, file.stat().st_size)
        finally:
            # Deleting the bdev deletes its export too.
            rpc("bdev_object_delete", BDEV)
    if not are_equal(found, tensors):
        raise SystemExit("the tensors differ")
    print(f"{len(found)} tensors are equal")


if __name__ == "__main__":
    main()
