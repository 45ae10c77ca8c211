"""Loading safetensors files and sharded models, whole or one rank's slices.

Each function takes:

- `framework`: "numpy" or "pt".
- `device`: for "pt", any device of torch.
- `slices`: a dict from names to a slice or a tuple of slices, or a function from a name and a shape to one. A tensor
  that the dict lacks is loaded whole, and one for which either gives None is left out.
- `client`: by default a new one, from the `AWS_*` settings.
"""

import contextlib
import os
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeAlias

from .._client import Client
from .._errors import ArgumentError
from .._ranges import Box, BoxPlan, Read, in_groups, plan_box, read_all
from .._urls import split_url
from ._frameworks import Framework, framework_named
from ._header import Stored, read_header
from ._model import find_tensors

__all__ = ["iter_model", "load_file", "load_model"]

_Url: TypeAlias = str | os.PathLike[str]
_Index: TypeAlias = slice | tuple[slice, ...]
_Slices: TypeAlias = Mapping[str, _Index | None] | Callable[[str, tuple[int, ...]], _Index | None]


def load_file(
    url: _Url,
    framework: str = "numpy",
    device: Any = "cpu",
    *,
    slices: _Slices | None = None,
    client: Client | None = None,
) -> dict[str, Any]:
    """Loads the tensors of the file `s3://bucket/key`."""
    return dict(_load(read_header, url, framework_named(framework, device), slices, client))


def load_model(
    url: _Url,
    framework: str = "numpy",
    device: Any = "cpu",
    *,
    slices: _Slices | None = None,
    client: Client | None = None,
) -> dict[str, Any]:
    """Loads the tensors of a model. The URL names its folder, its index or its only file."""
    return dict(iter_model(url, framework, device, slices=slices, client=client))


def iter_model(
    url: _Url,
    framework: str = "numpy",
    device: Any = "cpu",
    *,
    slices: _Slices | None = None,
    client: Client | None = None,
) -> Iterator[tuple[str, Any]]:
    """As `load_model`, but it yields each name with its tensor, and holds only about 1 GiB at a time."""
    return _load(find_tensors, url, framework_named(framework, device), slices, client)


def _load(
    find: Callable[[Client, str, str], list[Stored]],
    url: _Url,
    framework: Framework,
    slices: _Slices | None,
    given_client: Client | None,
) -> Iterator[tuple[str, Any]]:
    bucket, key = split_url(url)
    with contextlib.nullcontext(given_client) if given_client else Client() as client:
        tensors = find(client, bucket, key)
        if isinstance(slices, Mapping):
            for name in slices.keys() - {tensor.name for tensor in tensors}:
                raise ArgumentError(f"slices names {name!r}, and there is no such tensor", bucket, key)
        plans = [
            (tensor, plan_box(tensor.shape, tensor.dtype.element_bytes, box))
            for tensor in tensors
            if (box := _box_of(tensor, slices)) is not None
        ]
        for group in in_groups(plans, lambda planned: planned[1].size):
            yield from _load_group(client, bucket, framework, group)


def _box_of(tensor: Stored, slices: _Slices | None) -> Box | None:
    index = slices(tensor.name, tensor.shape) if callable(slices) else (slices or {}).get(tensor.name, ())
    if index is None:
        return None
    cuts = index if isinstance(index, tuple) else (index,)
    if len(cuts) > len(tensor.shape) or not all(isinstance(cut, slice) and cut.step in (None, 1) for cut in cuts):
        wanted = "a slice with no step for each of some first dimensions"
        raise ArgumentError(f"tensor {tensor.name!r} of shape {tensor.shape} takes {wanted}, and not {index!r}")
    cuts += (slice(None),) * (len(tensor.shape) - len(cuts))
    return tuple(range(length)[cut] for length, cut in zip(tensor.shape, cuts, strict=True))


def _load_group(
    client: Client, bucket: str, framework: Framework, group: list[tuple[Stored, BoxPlan]]
) -> Iterator[tuple[str, Any]]:
    loads = [(tensor, plan, framework.allocate(plan.size)) for tensor, plan in group]
    with contextlib.ExitStack() as registrations:
        reads: list[Read] = []
        for tensor, plan, memory in loads:
            if framework.is_on_gpu:
                client.register(memory)
                registrations.callback(client.unregister, memory)
            reads += plan.reads(tensor.key, tensor.etag, tensor.start, memory)
        read_all(client, bucket, reads)
    for tensor, plan, memory in loads:
        yield tensor.name, framework.tensor(memory, tensor.dtype, plan.shape, plan.trim)
