"""A program that moves objects by NIXL's RDMA engine, with that engine's default settings.

It reads the file "up" into memory, writes that as the object "ours", and reads as many bytes of "theirs", from
OFFSET on, into the file "down". It then reads an absent object and, once the test has sent a line, writes and reads
again. It prints how each transfer ended.
"""

import ctypes
import mmap
import os
import sys
import time
from pathlib import Path

from nixl_cu13._api import nixl_agent, nixl_agent_config
from nixl_cu13._bindings import nixlBackendError

bucket = sys.argv[1]
offset = int(sys.argv[2])
data = Path("up").read_bytes()

agent = nixl_agent("test", nixl_agent_config(backends=[]))
settings = {
    "accelerated": "true",
    "type": "dell",
    "endpoint_override": os.environ["AWS_ENDPOINT_URL"],
    "scheme": "http",
    "region": "us-east-1",
    "access_key": os.environ["AWS_ACCESS_KEY_ID"],
    "secret_key": os.environ["AWS_SECRET_ACCESS_KEY"],
    "bucket": bucket,
}
agent.create_backend("OBJ", settings)
memory = mmap.mmap(-1, len(data), mmap.MAP_PRIVATE)
memory[:] = data
address = ctypes.addressof(ctypes.c_char.from_buffer(memory))
local = agent.register_memory([(address, len(data), 0, "")], "DRAM").trim()


def move(number, direction, key, start):
    """Moves the memory to or from an object, and prints how that ended. NIXL knows each object by a number."""
    remote = agent.register_memory([(start, len(data), number, key)], "OBJ").trim()
    transfer = agent.initialize_xfer(direction, local, remote, "test")
    try:
        state = agent.transfer(transfer)
        while state == "PROC":
            time.sleep(0.01)
            state = agent.check_xfer_state(transfer)
    except nixlBackendError:
        state = "ERR"
    agent.release_xfer_handle(transfer)
    print(f"outcome of {direction} {key}: {state}", flush=True)


move(0, "WRITE", "ours", 0)
move(1, "READ", "theirs", offset)
Path("down").write_bytes(memory)
move(2, "READ", "absent", 0)
# The same again, to a target that declines. The test says when.
print("waiting", flush=True)
sys.stdin.readline()
move(3, "WRITE", "declined", 0)
move(4, "READ", "theirs", 0)
