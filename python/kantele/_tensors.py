"""Getting at the memory of an object that lacks the buffer protocol."""

import sys
from collections.abc import Callable
from typing import Any, TypeVar

from ._native import NeedsExport, has_buffer

T = TypeVar("T")

DLPACK_VERSION = (1, 0)
DLPACK_CUDA_DEVICES = (2, 13)
CUDA_DEFAULT_STREAM = 1


def with_exported(use: Callable[[Any], T], memories: Any) -> T:
    """Gives `use` a memory, or lists of them, in a form that the native module takes."""
    try:
        return use(memories)
    except NeedsExport:
        pass
    return use(_export_all(memories))


def _export_all(memories: Any) -> Any:
    if isinstance(memories, list | tuple):
        return [_export_all(memory) for memory in memories]
    return memories if has_buffer(memories) else _export(memories)


def _export(tensor: Any) -> Any:
    """Returns an object with the buffer protocol, or a DLPack capsule, that shows the tensor's memory."""
    torch = sys.modules.get("torch")
    if torch is not None and isinstance(tensor, torch.Tensor):
        if not tensor.is_contiguous():
            raise ValueError("the memory is not contiguous")
        tensor = tensor.detach().reshape(-1)
        # An empty tensor, or one of one element, can have any stride, which `view` refuses.
        tensor = tensor.as_strided(tensor.shape, (1,)).view(torch.uint8)
        if tensor.is_cpu:
            # Unlike DLPack, this makes torch refuse to resize the storage, which would free it under a transfer.
            return tensor.numpy()

    if not hasattr(tensor, "__dlpack__"):
        raise TypeError(f"memory must have the buffer protocol or DLPack, and {type(tensor).__name__} has neither")
    device_type, _ = tensor.__dlpack_device__()
    # The producer makes this stream wait for its own work, and the client waits for this stream.
    stream = {"stream": CUDA_DEFAULT_STREAM} if device_type in DLPACK_CUDA_DEVICES else {}
    try:
        return tensor.__dlpack__(max_version=DLPACK_VERSION, **stream)
    except TypeError:
        # This is how DLPack says to meet a producer from before its versions.
        return tensor.__dlpack__(**stream)
