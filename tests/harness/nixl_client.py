"""NVIDIA's own Gusli client, as NIXL bundles it. It aborts on what it dislikes, so it runs as a program of its own:
`python -m harness.nixl_client ADDRESS PROCESSES ROUNDS [UID]`."""

import ctypes
import mmap
import sys
import time

from nixl_cu12._api import nixl_agent, nixl_agent_config

from .gusli import become, config_line, forking
from .target import MIB, random_bytes

# The export's id, and the size of one request.
DEVICE = 11
PIECE = 4096


def transfer(agent, operation, address, offset):
    """Moves one MiB between memory and the device, as a request for each piece."""
    local = agent.get_xfer_descs([(address + at, PIECE, DEVICE) for at in range(0, MIB, PIECE)], "DRAM")
    remote = agent.get_xfer_descs([(offset + at, PIECE, DEVICE) for at in range(0, MIB, PIECE)], "BLOCK")
    handle = agent.initialize_xfer(operation, local, remote, agent.name)
    state = agent.transfer(handle)
    while state == "PROC":
        time.sleep(0.001)
        state = agent.check_xfer_state(handle)
    assert state == "DONE"
    handle.release()


def round_trip(agent, barrier, place, seed):
    """Leaves random_bytes(MIB, seed) at MiB `place` of the device."""
    memory = mmap.mmap(-1, 2 * MIB)
    data = random_bytes(MIB, seed)
    address = ctypes.addressof(ctypes.c_char.from_buffer(memory))
    # All processes connect at once.
    barrier.wait(60)
    buffer = agent.register_memory([(address, 2 * MIB, DEVICE, "")], "DRAM")
    blocks = agent.register_memory([(place * MIB, MIB, DEVICE, "")], "BLOCK")
    memory[:MIB] = data
    transfer(agent, "WRITE", address, place * MIB)
    transfer(agent, "READ", address + MIB, place * MIB)
    assert memory[:] == data * 2
    agent.deregister_memory(blocks)
    agent.deregister_memory(buffer)


def run_child(agent, config, barrier, place, seed, uid):
    # The plug-in's files may lie where the other user cannot go. It connects only when memory is registered.
    agent.create_backend("GUSLI", {"client_name": "nixl", "config_file": config})
    if uid:
        become(int(uid))
    round_trip(agent, barrier, place, seed)


def main(server, processes, rounds, uid=None):
    agent = nixl_agent("tests", nixl_agent_config(enable_prog_thread=False, backends=[]))
    config = f"# Kantele\nversion=1\n{config_line(server, DEVICE, 'sesame')}\n"
    # This loads the plug-in once, for all children.
    assert "config_file" in agent.get_plugin_params("GUSLI")
    barrier = forking.Barrier(int(processes))
    for round_number in range(int(rounds)):
        children = []
        for place in range(int(processes)):
            seed = 100 * round_number + place
            child = forking.Process(target=run_child, args=(agent, config, barrier, place, seed, uid), daemon=True)
            child.start()
            children.append(child)
        for child in children:
            child.join(60)
        assert all(child.exitcode == 0 for child in children), f"round {round_number}: {children}"


if __name__ == "__main__":
    main(*sys.argv[1:])
