"""The names of objects."""

import os

from ._errors import ArgumentError

SCHEMES = ("s3", "kantele")


def split_url(url: str | os.PathLike[str]) -> tuple[str, str]:
    """The bucket and the key of `s3://bucket/key`. The key is taken as it is, with no percent-decoding."""
    scheme, _, path = os.fspath(url).partition("://")
    bucket, _, key = path.partition("/")
    if scheme.lower() not in SCHEMES or not bucket:
        raise ArgumentError(f"{os.fspath(url)!r} is not of the form s3://bucket/key")
    return bucket, key


def as_folder(key: str) -> str:
    """The prefix of the keys in the folder of this name."""
    return key if not key or key.endswith("/") else f"{key}/"
