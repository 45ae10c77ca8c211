"""The real target, killed under load again and again, keeps every acknowledged object whole."""

import http.client
import os
import random
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import urlsplit

from botocore.exceptions import BotoCoreError
from harness import aio, random_bytes, s3_service, wait_until
from harness.store import contents, scrub, superblock
from harness.target import MIB

KILLS_MIN = int(os.environ.get("KANTELE_KILLS", 12))
NOISE = random_bytes(7 * MIB)


class Writer:
    """Changes its own keys, one request at a time, until the target dies."""

    def __init__(self, name, keys):
        self.random = random.Random(name)
        self.keys = [f"{name}/{number}" for number in range(keys)]
        self.acknowledged = dict.fromkeys(self.keys)
        self.unanswered = None
        self.changes = 0

    def body(self, size):
        start = self.random.randrange(len(NOISE) - size)
        return NOISE[start : start + size]

    def change(self, key, body, request):
        self.unanswered = key, body
        request()
        self.acknowledged[key] = body
        self.unanswered = None
        self.changes += 1

    def run(self, s3):
        try:
            self.write_for_ever(s3)
        except (ConnectionError, http.client.HTTPException, BotoCoreError):
            return

    def check(self, found):
        for key, body in self.acknowledged.items():
            is_whole = found.get(key) == body or self.unanswered == (key, found.get(key))
            assert is_whole, f"{key} is neither as acknowledged nor as last requested"
            self.acknowledged[key] = found.get(key)
        self.unanswered = None


class SingleWriter(Writer):
    """It sends presigned requests, because boto3 is too slow to be a load."""

    def write_for_ever(self, s3):
        def path(operation, key):
            url = urlsplit(s3.generate_presigned_url(operation, {"Bucket": "bucket", "Key": key}))
            return f"{url.path}?{url.query}"

        paths = {key: (path("put_object", key), path("delete_object", key)) for key in self.keys}
        connection = http.client.HTTPConnection(urlsplit(s3.meta.endpoint_url).netloc, timeout=120)

        def send(key, body):
            put_path, delete_path = paths[key]
            if body is None:
                connection.request("DELETE", delete_path)
            else:
                connection.request("PUT", put_path, body)
            response = connection.getresponse()
            assert (response.read(), response.status) == (b"", 204 if body is None else 200)

        while True:
            key = self.random.choice(self.keys)
            (size_max,) = self.random.choices([0, 9000, 200_000, 2 * MIB], [2, 40, 7, 1])
            body = None if self.random.random() < 0.25 else self.body(self.random.randint(0, size_max))
            self.change(key, body, lambda key=key, body=body: send(key, body))


class MultipartWriter(Writer):
    """After a kill, it goes on with the upload that it had begun, whose acknowledged parts must be there."""

    upload = None

    def write_for_ever(self, s3):
        while True:
            if not self.upload:
                target = {"Bucket": "bucket", "Key": self.random.choice(self.keys)}
                self.upload = target | {"UploadId": s3.create_multipart_upload(**target)["UploadId"]}
                self.parts = []
            for size in [5 * MIB + 1, 70_000][len(self.parts) :]:
                body = self.body(size)
                number = len(self.parts) + 1
                etag = s3.upload_part(**self.upload, PartNumber=number, Body=body)["ETag"]
                self.parts.append(({"PartNumber": number, "ETag": etag}, body))
            listed, bodies = zip(*self.parts, strict=True)
            request = self.upload | {"MultipartUpload": {"Parts": listed}}
            # A completion may be repeated, so it does not matter whether one without an answer took effect.
            self.change(self.upload["Key"], b"".join(bodies), lambda r=request: s3.complete_multipart_upload(**r))
            self.upload = None


def kill_under_load(target, writers, changes):
    s3 = target.s3()
    goal = sum(writer.changes for writer in writers) + changes
    with ThreadPoolExecutor(len(writers)) as pool:
        runs = [pool.submit(writer.run, s3) for writer in writers]
        try:
            wait_until(
                lambda: sum(writer.changes for writer in writers) >= goal or any(run.done() for run in runs), "the load"
            )
            ended_early = any(run.done() for run in runs)
        finally:
            target.kill()
    for run in runs:
        run.result()
    assert not ended_early


def test_every_acknowledged_object_survives_repeated_kills(folder, launch):
    disks = [aio(folder, "first", 64), aio(folder, "second", 128, block_size=512)]
    cores = ",".join(map(str, sorted(os.sched_getaffinity(0))[:2]))
    target = launch(*disks, *s3_service("first", "second"), flags=["-m", f"[{cores}]"])
    target.s3().create_bucket(Bucket="bucket")
    free_bytes = target.rpc("s3_get_store")["free_bytes"]
    writers = [*(SingleWriter(f"single{number}", 6) for number in range(4)), MultipartWriter("multipart", 2)]

    def has_covered_enough():
        state = superblock(folder / "first.img")
        log_has_wrapped = state.first_sequence > state.log_blocks
        return kills >= KILLS_MIN and log_has_wrapped and writers[-1].changes >= 3

    kills = 0
    generator = random.Random(0)
    while not has_covered_enough():
        kill_under_load(target, writers, generator.randrange(20, 800))
        kills += 1
        found = contents(target.start().s3())
        assert set(found) <= {key for writer in writers for key in writer.keys}
        for writer in writers:
            writer.check(found)
    print(f"{kills} kills, {[writer.changes for writer in writers]} acknowledged changes")

    report = scrub(target)
    assert (report["objects_checked"], report["damaged"]) == (len(found), [])
    s3 = target.s3()
    for key in found:
        s3.delete_object(Bucket="bucket", Key=key)
    for upload in s3.list_multipart_uploads(Bucket="bucket").get("Uploads", []):
        s3.abort_multipart_upload(Bucket="bucket", Key=upload["Key"], UploadId=upload["UploadId"])
    wait_until(lambda: target.rpc("s3_get_store")["free_bytes"] == free_bytes, "all space to be free again")
