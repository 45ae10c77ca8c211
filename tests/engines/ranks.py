"""One of two ranks, which save a state that is sharded by rows, and load it sharded by columns: `RANK FILE URL`."""

import sys

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from kantele.checkpoint import Reader, Writer
from torch.distributed.tensor import Replicate, Shard, distribute_tensor, init_device_mesh


def whole_state():
    generator = torch.Generator().manual_seed(16)
    shapes = {"narrow": (7, 10), "wide": (4, 80_000), "one row": (1, 3)}
    return {name: torch.rand(shape, generator=generator) for name, shape in shapes.items()}


def main(rank, file, url):
    dist.init_process_group("gloo", init_method=f"file://{file}", rank=int(rank), world_size=2)
    mesh = init_device_mesh("cpu", (2,))

    def sharded(placement, make):
        return {name: distribute_tensor(make(tensor), mesh, [placement]) for name, tensor in whole_state().items()}

    dcp.save(sharded(Shard(0), torch.clone) | {"step": 7}, storage_writer=Writer(url))
    for placement in (Shard(1), Replicate()):
        loaded = sharded(placement, torch.zeros_like) | {"step": 0}
        dcp.load(loaded, storage_reader=Reader(url))
        assert loaded.pop("step") == 7
        assert all(torch.equal(loaded[name].full_tensor(), tensor) for name, tensor in whole_state().items())
    dist.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
