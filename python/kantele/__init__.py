"""The client of Kantele: S3 by shared memory, RDMA or HTTP. With any other S3 server it works by HTTP."""

from . import safetensors
from ._client import Client, ObjectInfo
from ._errors import (
    AccessError,
    ArgumentError,
    BatchError,
    CancelledError,
    DeadlineError,
    Error,
    FormatError,
    NotFoundError,
    UnavailableError,
)
from ._native import VERSION as __version__
from ._native import Buffer, Call

__all__ = [
    "AccessError",
    "ArgumentError",
    "BatchError",
    "Buffer",
    "Call",
    "CancelledError",
    "Client",
    "DeadlineError",
    "Error",
    "FormatError",
    "NotFoundError",
    "ObjectInfo",
    "UnavailableError",
    "__version__",
    "safetensors",
]
