"""kantele-client's commands on folders and buckets."""

import json
import os
import subprocess

from .target import PROGRAMS

LONG_AGO = 1_700_000_000


def write_tree(root, files):
    """Writes files from a dict of names and contents. They are old, so that a sync does not wait for them."""
    for name, data in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(data)
        os.utime(root / name, (LONG_AGO, LONG_AGO))


def read_tree(root):
    return {str(path.relative_to(root)): path.read_bytes() for path in root.rglob("*") if path.is_file()}


def write_objects(target, objects, bucket="bucket"):
    s3 = target.s3()
    for key, data in objects.items():
        s3.put_object(Bucket=bucket, Key=key, Body=data)


def read_objects(target, prefix="", bucket="bucket"):
    """The objects under a prefix, as boto3 reads them, by the rest of their keys."""
    s3 = target.s3()
    pages = s3.get_paginator("list_objects_v2").paginate(Bucket=bucket, Prefix=prefix)
    keys = [entry["Key"] for page in pages for entry in page.get("Contents", [])]
    return {key.removeprefix(prefix): s3.get_object(Bucket=bucket, Key=key)["Body"].read() for key in keys}


def json_lines(target, *arguments):
    return [json.loads(line) for line in target.client(*arguments, "--json").splitlines()]


def counts(target, *arguments):
    """Runs a job, and returns how many files it has copied and deleted."""
    summary = json_lines(target, *arguments)[-1]
    return summary["copied"], summary["deleted"]


def spawn(target, *arguments, wrapper=(), **popen):
    command = [*wrapper, PROGRAMS / "kantele-client", *arguments]
    return subprocess.Popen(command, **{"env": target.environment(), "cwd": target.folder} | popen)
