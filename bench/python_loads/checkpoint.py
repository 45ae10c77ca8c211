"""Saving and loading a checkpoint of one rank, in bytes a second: `kantele|s3torchconnector URL`."""

import json
import sys
import time
import warnings
from typing import Any

import torch
import torch.distributed.checkpoint as dcp

from .model import make_model


def writer_and_reader(system: str, url: str) -> tuple[Any, Any]:
    if system == "kantele":
        from kantele.checkpoint import Reader, Writer

        return Writer(url), Reader(url)

    from s3torchconnector import S3ClientConfig
    from s3torchconnector.dcp import S3StorageReader, S3StorageWriter

    settings = {"s3client_config": S3ClientConfig(force_path_style=True)}
    return S3StorageWriter("us-east-1", url, **settings), S3StorageReader("us-east-1", url, **settings)


def main() -> None:
    warnings.simplefilter("ignore")
    system, url = sys.argv[1:]
    state = make_model()
    loaded = {name: torch.ones_like(tensor) for name, tensor in state.items()}
    size = sum(tensor.nbytes for tensor in state.values())
    # A training job saves again and again, so the first time only warms up.
    for _ in range(2):
        writer, reader = writer_and_reader(system, url)
        began = time.perf_counter()
        dcp.save(state, storage_writer=writer)
        saved = time.perf_counter()
        dcp.load(loaded, storage_reader=reader)
        ended = time.perf_counter()
    if not all(torch.equal(loaded[name], tensor) for name, tensor in state.items()):
        raise RuntimeError("the tensors came back changed")
    print(json.dumps({"save": size / (saved - began), "load": size / (ended - saved)}))


main()
