"""What the tests of the programs share."""

from .target import (
    PROGRAMS,
    ROOT,
    SECRET,
    RpcError,
    Target,
    aio,
    call,
    delayed,
    export,
    malloc,
    random_bytes,
    s3_service,
    wait_until,
)

__all__ = [
    "PROGRAMS",
    "ROOT",
    "SECRET",
    "RpcError",
    "Target",
    "aio",
    "call",
    "delayed",
    "export",
    "malloc",
    "random_bytes",
    "s3_service",
    "wait_until",
]
