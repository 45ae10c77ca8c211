"""A program that copies 2 MiB of "theirs" to "ours" by NIXL's OBJ back end, in the bucket that it is given."""

import os
import sys
import time

import numpy
from nixl_cu12._api import nixl_agent, nixl_agent_config

BYTES = 2 << 20

agent = nixl_agent("test", nixl_agent_config(backends=[]))
settings = {
    "endpoint_override": os.environ["AWS_ENDPOINT_URL"],
    "scheme": "http",
    "region": "us-east-1",
    "access_key": os.environ["AWS_ACCESS_KEY_ID"],
    "secret_key": os.environ["AWS_SECRET_ACCESS_KEY"],
    "bucket": sys.argv[1],
}
agent.create_backend("OBJ", settings)
memory = numpy.zeros(BYTES, numpy.uint8)
local = agent.register_memory([(memory.ctypes.data, BYTES, 0, "")], "DRAM").trim()


def move(number, direction, key, offset):
    """Moves the memory to or from an object. NIXL knows each registered object by a number."""
    remote = agent.register_memory([(offset, BYTES, number, key)], "OBJ").trim()
    transfer = agent.initialize_xfer(direction, local, remote, "test")
    state = agent.transfer(transfer)
    while state == "PROC":
        time.sleep(0.01)
        state = agent.check_xfer_state(transfer)
    assert state == "DONE"
    agent.release_xfer_handle(transfer)


move(0, "READ", "theirs", offset=4096)
move(1, "WRITE", "ours", offset=0)

ours, absent = agent.query_memory([(0, 0, 0, "ours"), (0, 0, 0, "absent")], "OBJ", "OBJ")
assert ours is not None
assert absent is None
