"""The package's exceptions, and its log."""

import functools
import logging
from typing import Any

log = logging.getLogger("kantele")


class Error(Exception):
    """A call has failed. `status` and `code` are HTTP's and S3's, if the server has refused it."""

    # The native module sets the same attributes, and does not call this.
    def __init__(
        self,
        cause: str,
        bucket: str | None = None,
        key: str | None = None,
        status: int | None = None,
        code: str | None = None,
    ) -> None:
        super().__init__(cause)
        self.cause = cause
        self.bucket = bucket
        self.key = key
        self.status = status
        self.code = code

    def __str__(self) -> str:
        named = (("bucket", self.bucket), ("key", self.key))
        subject = ", ".join(f"{what} {name!r}" for what, name in named if name is not None)
        return f"{subject}: {self.cause}" if subject else self.cause


class NotFoundError(Error, FileNotFoundError):
    """The key or the bucket does not exist."""


class AccessError(Error, PermissionError):
    """The keys are wrong, or their user may not do this."""


class UnavailableError(Error, ConnectionError):
    """The server did not answer, or cannot serve just now. It may have acted on the request."""


class DeadlineError(Error, TimeoutError):
    """The call's `timeout` has passed. The server may have acted on the request."""


class CancelledError(Error):
    """The call has been cancelled. The server may have acted on the request."""


class ArgumentError(Error, ValueError):
    """A setting or an argument is wrong, or beyond a limit."""


class FormatError(Error, ValueError):
    """An object is not the model or the checkpoint that it should be."""


class BatchError(Error):
    """Some keys of a batch have failed, and the others have been served. It names the first that failed."""

    # What the call would have returned for each key, or that key's exception.
    results: list[Any]


@functools.lru_cache(maxsize=64)
def log_fallback(reason: str) -> None:
    """Logs a reason the first time that it comes up."""
    log.warning("payloads went by HTTP: %r", reason)
