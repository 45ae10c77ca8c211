"""The limit on the RAM of the store's index."""

import json
import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from botocore.exceptions import ClientError
from harness import RpcError, aio, needs, s3_service, wait_until
from harness.s3 import Bucket

MIB = 1 << 20
LIMIT_MIB = 32
WRITERS = 8
# The most that an object may have of each.
LONGEST_DESCRIPTION = {
    "Metadata": {"m": "v" * 2047},
    "ContentDisposition": "d" * 6000,
    "Tagging": "&".join(f"{index:k>128}={'v' * 256}" for index in range(10)),
}


def longest_key(number):
    return f"{number:k>1024}"


def start(launch, folder, **store_parameters):
    open_store, *others = s3_service("Disk")
    open_store["params"] |= store_parameters
    return launch(aio(folder, "Disk"), open_store, *others)


def reopen(target, **store_parameters):
    target.rpc("s3_close_store")
    target.rpc("s3_open_store", bdev_names=["Disk"], **store_parameters)


def resident_bytes(target):
    """The target's own memory, without the files that it maps."""
    lines = Path(f"/proc/{target.process.pid}/status").read_text().splitlines()
    (line,) = (line for line in lines if line.startswith("RssAnon:"))
    return int(line.split()[1]) * 1024


def is_stored(bucket, number):
    """Puts an empty object with the longest description. Returns false if the index has no room for it."""
    try:
        bucket.put(longest_key(number), **LONGEST_DESCRIPTION)
    except ClientError as error:
        assert error.response["ResponseMetadata"]["HTTPStatusCode"] == 507
        assert error.response["Error"]["Code"] == "StorageFull"
        assert "index_memory_mib" in error.response["Error"]["Message"]
        return False
    return True


def count_stored(bucket, numbers):
    with ThreadPoolExecutor(WRITERS) as writers:
        return sum(writers.map(lambda number: is_stored(bucket, number), numbers))


def saved_store_parameters(target):
    subsystems = json.loads(target.rpc_py("save_config").stdout)["subsystems"]
    entries = [entry for subsystem in subsystems for entry in subsystem["config"] or []]
    (entry,) = (entry for entry in entries if entry["method"] == "s3_open_store")
    return entry["params"]


@needs.plain_build
def test_empty_objects_are_refused_at_the_limit_and_the_process_grows_by_about_that_much(launch, folder):
    target = start(launch, folder, index_memory_mib=LIMIT_MIB)
    bucket = Bucket(target.s3())
    # What connections and commits allocate once is no part of the index.
    assert count_stored(bucket, [0] * 200) == 200
    resident_before = resident_bytes(target)

    # Each object has more than 12 KiB to keep.
    too_many = LIMIT_MIB * MIB // (12 << 10)
    stored = count_stored(bucket, range(too_many))
    assert too_many * 0.75 < stored < too_many

    status = target.rpc("s3_get_store")
    assert status["index_memory_mib"] == LIMIT_MIB
    assert (LIMIT_MIB - 1) * MIB < status["index_memory_bytes"] <= LIMIT_MIB * MIB
    growth_mib = (resident_bytes(target) - resident_before) / MIB
    print(f"{stored} objects made the process grow by {growth_mib:.1f} MiB")
    assert LIMIT_MIB * 0.5 < growth_mib < LIMIT_MIB * 1.5

    bucket.delete_object(Key=longest_key(0))
    assert is_stored(bucket, too_many)

    # Closing frees the index, and the allocator must give that back.
    resident_when_full = resident_bytes(target)
    target.rpc("s3_close_store")
    wait_until(lambda: resident_bytes(target) < resident_when_full - LIMIT_MIB * MIB // 4, "the heap to be trimmed")


def test_a_store_above_its_limit_opens_and_can_be_emptied(launch, folder):
    target = start(launch, folder)
    bucket = Bucket(target.s3())
    bucket.put("data", b"bytes")
    assert count_stored(bucket, range(200)) == 200

    reopen(target, index_memory_mib=1)
    status = target.rpc("s3_get_store")
    assert status["index_memory_bytes"] > 2 * MIB
    assert any("index_memory_mib" in warning for warning in status["warnings"])
    assert bucket.get("data") == b"bytes"
    assert not is_stored(bucket, 200)

    bucket.delete_object(Key=longest_key(0))
    deleted = bucket.delete_objects(Delete={"Objects": [{"Key": longest_key(number)} for number in range(1, 200)]})
    assert len(deleted["Deleted"]) == 199
    assert is_stored(bucket, 200)


def test_a_limit_that_was_given_is_saved_and_the_default_is_not(launch, folder):
    target = start(launch, folder)
    machine_mib = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // MIB
    assert 0 < target.rpc("s3_get_store")["index_memory_mib"] < machine_mib / 2
    assert "index_memory_mib" not in saved_store_parameters(target)

    target.rpc("s3_close_store")
    with pytest.raises(RpcError, match="index_memory_mib must be at least 1"):
        target.rpc("s3_open_store", bdev_names=["Disk"], index_memory_mib=0)
    opened = target.rpc_py("s3_open_store", "Disk", "--index-memory-mib", "77")
    assert opened.returncode == 0, opened.stderr
    assert target.rpc("s3_get_store")["index_memory_mib"] == 77
    assert saved_store_parameters(target)["index_memory_mib"] == 77
