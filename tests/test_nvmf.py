"""A store whose bdevs sit in two other processes, over NVMe/TCP."""

import contextlib
import threading

import botocore.exceptions
from harness import RpcError, random_bytes, wait_until
from harness.examples import example, free_port

BDEVS = ["Shelf1n1", "Shelf2n1"]


def test_no_object_is_lost_when_a_shelf_is_killed_and_comes_back(launch, folder):
    port, shelves = {"4420": free_port()}, []
    for number in (1, 2):
        own = {"shelf1": f"shelf{number}", "127.0.0.1": f"127.0.0.{number}", "store.img": f"shelf{number}.img"}
        with (folder / own["store.img"]).open("wb") as image:
            image.truncate(1 << 30)
        shelves.append(launch(*example("nvmf-shelf", folder, **port, **own), name=own["shelf1"], flags=["-m", "0x2"]))
    entries = example("nvmf-store", folder, **port)
    target = launch(*entries)
    s3, acknowledged, failures = target.s3(), [], []
    s3.create_bucket(Bucket="bucket")

    def upload():
        try:
            while True:
                s3.put_object(
                    Bucket="bucket", Key=str(len(acknowledged)), Body=random_bytes(700_001, len(acknowledged))
                )
                acknowledged.append(len(acknowledged))
        except botocore.exceptions.ClientError as failure:
            failures.append(failure.response["Error"])

    uploader = threading.Thread(target=upload, daemon=True)
    uploader.start()
    wait_until(lambda: len(acknowledged) >= 6, "some uploads")
    shelves[1].kill()
    uploader.join(120)
    assert failures[0]["Code"] in ("InternalError", "ServiceUnavailable"), failures
    assert "Shelf2n1" in failures[0]["Message"] or "closing the store" in target.log
    shelves[1].start()

    def reopen():
        """As docs/layouts.md has it."""
        for method, params in [
            ("s3_close_store", {}),
            ("bdev_nvme_detach_controller", {"name": "Shelf2"}),
            (entries[1]["method"], entries[1]["params"]),
        ]:
            with contextlib.suppress(RpcError):
                target.rpc(method, **params)
        with contextlib.suppress(RpcError):
            return target.rpc("s3_open_store", bdev_names=BDEVS)

    wait_until(reopen, "the store")
    s3.put_object(Bucket="bucket", Key="after", Body=b"data")
    for index in acknowledged:
        assert s3.get_object(Bucket="bucket", Key=str(index))["Body"].read() == random_bytes(700_001, index)
