"""Loading a model into torch tensors, once, in this fresh process: `make|kantele|runai|safetensors FILE URL`."""

import json
import os
import sys
import time
from collections.abc import Callable

import torch

Tensors = dict[str, torch.Tensor]
LAYERS = 12
WIDTH = 768
VOCABULARY = 50257


def make_model() -> Tensors:
    """Random weights in GPT-2's shapes, 498 MB in 148 tensors."""
    shapes: dict[str, tuple[int, ...]] = {"wte": (VOCABULARY, WIDTH), "wpe": (1024, WIDTH)}
    matrices = {"qkv": (1, 3), "projection": (1, 1), "up": (1, 4), "down": (4, 1)}
    for layer in range(LAYERS):
        for name, (rows, columns) in matrices.items():
            shapes[f"{layer}.{name}.weight"] = (rows * WIDTH, columns * WIDTH)
            shapes[f"{layer}.{name}.bias"] = (columns * WIDTH,)
    for norm in range(2 * LAYERS + 1):
        shapes |= {f"norm{norm}.weight": (WIDTH,), f"norm{norm}.bias": (WIDTH,)}
    generator = torch.Generator().manual_seed(16)
    return {name: torch.rand(shape, generator=generator) for name, shape in shapes.items()}


def loader(system: str, file: str, url: str) -> Callable[[], Tensors]:
    """Imports what the system needs, which is not measured."""
    if system == "kantele":
        import kantele

        return lambda: kantele.safetensors.load_file(url, "pt")
    if system == "safetensors":
        from safetensors.torch import load_file

        return lambda: {name: tensor.clone() for name, tensor in load_file(file).items()}

    os.environ["RUNAI_STREAMER_S3_ENDPOINT"] = os.environ["AWS_ENDPOINT_URL"]
    os.environ["RUNAI_STREAMER_S3_USE_VIRTUAL_ADDRESSING"] = "0"
    from runai_model_streamer import SafetensorsStreamer

    def stream() -> Tensors:
        with SafetensorsStreamer() as streamer:
            streamer.stream_file(url)
            # Its tensors are views of a buffer that it reuses.
            return {name: tensor.clone() for name, tensor in streamer.get_tensors()}

    return stream


def main() -> None:
    system, file, url = sys.argv[1:]
    if system == "make":
        from safetensors.torch import save_file

        save_file(make_model(), file)
        return
    load = loader(system, file, url)
    began = time.perf_counter()
    tensors = load()
    elapsed = time.perf_counter() - began
    expected = make_model()
    if not all(torch.equal(tensors[name], tensor) for name, tensor in expected.items()):
        raise RuntimeError("the tensors came back changed")
    print(json.dumps({"load": sum(tensor.nbytes for tensor in expected.values()) / elapsed}))


if __name__ == "__main__":
    main()
