"""Making tensors of NumPy or torch, neither of which is imported before it is asked for."""

import importlib
from typing import Any, Protocol

from .._errors import ArgumentError
from .._native import private_buffer
from ._dtypes import Dtype


class Framework(Protocol):
    is_on_gpu: bool

    def allocate(self, size: int) -> Any:
        """A vector of bytes that can be sliced."""

    def tensor(self, memory: Any, dtype: Dtype, shape: tuple[int, ...], trim: tuple[slice, ...] | None) -> Any:
        """The contiguous tensor that filled memory holds, or a part of it."""


def _ml_dtype(name: str) -> Any:
    try:
        return getattr(importlib.import_module("ml_dtypes"), name)
    except ModuleNotFoundError:
        raise ModuleNotFoundError(f'NumPy lacks {name}: install ml_dtypes, or use framework="pt"') from None


class NumPy:
    is_on_gpu = False

    def __init__(self) -> None:
        self.numpy = importlib.import_module("numpy")

    def allocate(self, size: int) -> Any:
        return private_buffer(size)

    def tensor(self, memory: Any, dtype: Dtype, shape: tuple[int, ...], trim: tuple[slice, ...] | None) -> Any:
        kind = _ml_dtype(dtype.numpy) if dtype.is_ml_dtype else dtype.numpy
        array = self.numpy.frombuffer(memory, kind).reshape(shape)
        return array if trim is None else array[trim].copy()


class Torch:
    def __init__(self, device: Any) -> None:
        self.torch = importlib.import_module("torch")
        self.device = self.torch.device(device)
        self.is_on_gpu = self.device.type == "cuda"

    def allocate(self, size: int) -> Any:
        if self.is_on_gpu:
            return self.torch.empty(size, dtype=self.torch.uint8, device=self.device)
        return private_buffer(size)

    def tensor(self, memory: Any, dtype: Dtype, shape: tuple[int, ...], trim: tuple[slice, ...] | None) -> Any:
        torch = self.torch
        kind = getattr(torch, dtype.torch)
        if len(memory) == 0:
            return torch.empty(shape, dtype=kind, device=self.device)
        data = memory if self.is_on_gpu else torch.frombuffer(memory, dtype=torch.uint8)
        if trim is not None:
            # As bytes, since torch cannot copy some of its smallest types.
            data = data.view(*shape, dtype.element_bytes)[trim].clone(memory_format=torch.contiguous_format)
            shape = data.shape[:-1]
        return data.view(-1).view(kind).view(shape).to(self.device)


def framework_named(name: str, device: Any) -> Framework:
    if name in ("pt", "torch", "pytorch"):
        return Torch(device)
    if name not in ("numpy", "np"):
        raise ArgumentError(f'framework must be "numpy" or "pt", and is {name!r}')
    if device != "cpu":
        raise ArgumentError(f'NumPy has no device {device!r}; use framework="pt"')
    return NumPy()
