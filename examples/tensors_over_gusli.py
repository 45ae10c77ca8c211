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
BUCKET, KEY, BDEV, DEVICE, BLOCK = "models", "example.safetensors", "Model0", 12, 4096
TYPES = {"F32": np.float32, "F16": np.float16, "I64": np.int64}
Tensors = dict[str, NDArray[np.generic]]


def read_tensors(socket: Path, size: int) -> Tensors:
    """What each process on the host would do. Reads start and end on blocks."""
    agent = nixl_agent("reader", nixl_agent_config(backends=[]))
    config = f"# Kantele\nversion=1\n{DEVICE} N W N {socket} none\n"
    agent.create_backend("GUSLI", {"client_name": "reader", "config_file": config})
    memory = np.frombuffer(mmap.mmap(-1, -(-size // BLOCK) * BLOCK), np.uint8)
    buffer = agent.register_memory([(memory.ctypes.data, len(memory), DEVICE, "")], "DRAM")
    blocks = agent.register_memory([(0, len(memory), DEVICE, "")], "BLOCK")

    def read(start: int, end: int) -> bytes:
        first = start // BLOCK * BLOCK
        length = -(-end // BLOCK) * BLOCK - first
        local = agent.get_xfer_descs([(memory.ctypes.data + first, length, DEVICE)], "DRAM")
        handle = agent.initialize_xfer(
            "READ", local, agent.get_xfer_descs([(first, length, DEVICE)], "BLOCK"), agent.name
        )
        state = agent.transfer(handle)
        while state == "PROC":
            state = agent.check_xfer_state(handle)
        if state != "DONE":
            raise OSError(f"a read ended with {state}")
        handle.release()
        return memory[start:end].tobytes()

    data_start = 8 + int.from_bytes(read(0, 8), "little")
    tensors: Tensors = {}
    for name, entry in json.loads(read(8, data_start)).items():
        start, end = (data_start + offset for offset in entry["data_offsets"])
        tensors[name] = np.frombuffer(read(start, end), TYPES[entry["dtype"]]).reshape(entry["shape"])
    agent.deregister_memory(blocks)
    agent.deregister_memory(buffer)
    return tensors


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("-s", dest="rpc_socket", default="/var/tmp/spdk.sock", help="the target's RPC socket")
    rpc_socket = parser.parse_args().rpc_socket

    def rpc(*arguments: str) -> None:
        subprocess.run([RPC, "-s", rpc_socket, *arguments], check=True, stdout=subprocess.DEVNULL)

    random = np.random.default_rng(1)
    tensors: Tensors = {
        "embedding": random.standard_normal((5000, 768), np.float32),
        "bias": random.standard_normal(769).astype(np.float16),
        "positions": np.arange(513),
    }
    with tempfile.TemporaryDirectory() as folder:
        file, socket, s3 = Path(folder) / KEY, Path(folder) / "gusli.sock", boto3.client("s3")
        safetensors.numpy.save_file(tensors, file)
        s3.create_bucket(Bucket=BUCKET)
        s3.upload_file(file, BUCKET, KEY)
        rpc("bdev_object_create", BDEV, BUCKET, KEY)
        try:
            rpc("gusli_create_export", str(DEVICE), BDEV, str(socket))
            found = read_tensors(socket, file.stat().st_size)
        finally:
            rpc("bdev_object_delete", BDEV)
    if found.keys() != tensors.keys() or not all(np.array_equal(found[name], tensors[name]) for name in tensors):
        raise SystemExit("the tensors differ")
    print(f"{len(found)} tensors are equal")


if __name__ == "__main__":
    main()
