"""Other people's clients, with nothing set but the endpoint and the keys."""

import io
import os
import socket
import subprocess
import sys

import pytest
from harness import ROOT, SECRET, aio, random_bytes, s3_service
from harness.javascript import run_javascript
from harness.s3 import Bucket, add_tls_listener, fixtures
from harness.target import MIB

target, bucket = fixtures()


@pytest.fixture
def aws_environment(target, monkeypatch):
    for name, value in target.environment().items():
        monkeypatch.setenv(name, value)


def test_boto3_moves_objects_of_every_size_over_http_and_tls_and_across_a_restart(folder, launch):
    target = launch(aio(folder, "Disk"), *s3_service("Disk"))
    data = random_bytes(16 * MIB + 1) * 16
    sizes = [0, 1, 4095, 4096, 65535, 65536, 65537, 256 * 1024 + 1, 8 * MIB - 1, 8 * MIB, 64 * MIB + 1, 256 * MIB]

    def clients():
        endpoint, certificate = add_tls_listener(target)
        return [target.s3(), target.s3(endpoint=endpoint, verify=certificate)]

    target.s3().create_bucket(Bucket="sizes")
    for index, s3 in enumerate(clients()):
        for size in sizes:
            s3.upload_fileobj(io.BytesIO(data[:size]), "sizes", f"{index}/{size}")
        Bucket(s3, "sizes").put(f"{index}/whole", data[: 70 * MIB])
    target.restart()
    for index, s3 in enumerate(reversed(clients())):
        for size in sizes:
            s3.download_fileobj("sizes", f"{index}/{size}", received := io.BytesIO())
            assert (size, received.getvalue() == data[:size]) == (size, True)
        assert data.startswith(whole := Bucket(s3, "sizes").get(f"{index}/whole"))
        assert len(whole) == 70 * MIB


def test_boto3_addresses_buckets_as_virtual_hosts(target, monkeypatch):
    asked = set()
    resolve = socket.getaddrinfo
    monkeypatch.setattr(socket, "getaddrinfo", lambda host, *rest: asked.add(host) or resolve("127.0.0.1", *rest))
    target.rpc("s3_set_options", domain="S3.Kantele.test")
    s3 = target.s3(
        endpoint=f"http://s3.kantele.test:{target.address.split(':')[1]}", s3={"addressing_style": "virtual"}
    )
    hosted = Bucket(s3)
    hosted.put("a/b", b"single")
    hosted.begin("/c", b"parts").complete()
    assert hosted.stored_keys() == ["/c", "a/b"]
    assert hosted.name in [entry["Name"] for entry in s3.list_buckets()["Buckets"]]
    assert asked == {f"{hosted.name}.s3.kantele.test", "s3.kantele.test"}
    assert [Bucket(target.s3(), hosted.name).get(key) for key in ("a/b", "/c")] == [b"single", b"parts"]


def test_pyarrow_writes_and_reads_parquet(target, bucket):
    import numpy
    import pyarrow.fs
    import pyarrow.parquet

    endpoint = f"http://{target.address}"
    files = pyarrow.fs.S3FileSystem(
        access_key="main", secret_key=SECRET, region="us-east-1", endpoint_override=endpoint
    )
    rows = numpy.arange(1_500_000)
    table = pyarrow.table({"row": rows, "noise": numpy.random.default_rng(0).random(len(rows)), "group": rows % 3})
    files.create_dir(f"{bucket.name}/tables")
    pyarrow.parquet.write_table(table, f"{bucket.name}/tables/large.parquet", filesystem=files)
    assert bucket.head_object(Key="tables/large.parquet", PartNumber=1)["PartsCount"] > 1
    files.move(f"{bucket.name}/tables/large.parquet", moved := f"{bucket.name}/tables/a b+c.parquet")
    assert pyarrow.parquet.read_table(moved, filesystem=files).equals(table)

    pyarrow.parquet.write_to_dataset(table[:9000], f"{bucket.name}/tables/set", ["group"], files)
    found = pyarrow.parquet.read_table(f"{bucket.name}/tables/set", filesystem=files, filters=[("group", "=", 1)])
    assert sorted(found["row"].to_pylist()) == list(range(1, 9000, 3))
    files.delete_dir(f"{bucket.name}/tables")
    assert bucket.stored_keys() == []


def test_s3fs_treats_a_bucket_as_a_file_system(target, bucket):
    import s3fs

    files = s3fs.S3FileSystem(key="main", secret=SECRET, client_kwargs={"endpoint_url": f"http://{target.address}"})
    data = random_bytes(12 * MIB)
    path = f"{bucket.name}/folder/file"
    with files.open(path, "wb", block_size=5 * MIB) as file:
        file.write(data[: 6 * MIB])
        file.write(data[6 * MIB :])
    with files.open(path, "ab") as file:
        file.write(b"appended")
    files.copy(path, f"{path} 2")
    with files.open(f"{path} 2", "rb") as file:
        file.seek(-10, os.SEEK_END)
        assert file.read() == data[-2:] + b"appended"
    assert files.ls(f"{bucket.name}/folder") == [path, f"{path} 2"]
    assert bucket.get("folder/file") == data + b"appended"
    files.rm(f"{bucket.name}/folder", recursive=True)
    assert bucket.stored_keys() == []


@pytest.mark.usefixtures("aws_environment")
def test_the_pytorch_connector_streams_objects(target, bucket):
    from s3torchconnectorclient._mountpoint_s3_client import MountpointS3Client

    client = MountpointS3Client("us-east-1", endpoint=f"http://{target.address}", force_path_style=True, max_attempts=1)
    objects = {"empty": b"", "large": random_bytes(20 * MIB + 3), "small": b"weights"}
    for key, data in objects.items():
        stream = client.put_object(bucket.name, key)
        stream.write(data)
        stream.close()
    assert {key: b"".join(client.get_object(bucket.name, key)) for key in objects} == objects
    assert b"".join(client.get_object(bucket.name, "large", 9 * MIB, 9 * MIB + 5)) == objects["large"][9 * MIB :][:5]
    client.copy_object(bucket.name, "small", bucket.name, "copy")
    client.delete_object(bucket.name, "small")
    listed = [
        (info.key, info.size) for page in client.list_objects(bucket.name, max_keys=2) for info in page.object_info
    ]
    assert listed == [("copy", 7), ("empty", 0), ("large", 20 * MIB + 3)]


def test_nixl_writes_queries_and_reads_objects(target, bucket):
    theirs = random_bytes(3 * MIB + 5)
    bucket.put("theirs", theirs)
    command = [sys.executable, ROOT / "tests/harness/nixl_objects.py", bucket.name]
    done = subprocess.run(command, env=target.environment(), capture_output=True, text=True, timeout=120)
    assert done.returncode == 0, done.stdout + done.stderr
    assert bucket.get("ours") == theirs[4096:][: 2 * MIB]


@pytest.mark.parametrize(("provider", "etag"), [("Other", "md5"), ("Minio", "md5"), ("Other", "fast")])
def test_rclone_syncs_and_checks_a_tree(target, folder, provider, etag):
    target.rpc("s3_set_options", etag=etag)
    settings = {"TYPE": "s3", "PROVIDER": provider, "ENDPOINT": f"http://{target.address}", "ENV_AUTH": "true"}
    environment = target.environment() | {f"RCLONE_CONFIG_KANTELE_{name}": value for name, value in settings.items()}
    tree = folder / "tree"
    name = f"rclone-{provider.lower()}-{etag}"

    def rclone(*arguments, status=0):
        flags = ["--config=", "--retries=1", "--low-level-retries=1", "--s3-upload-cutoff=6M"]
        command = ["rclone", *flags, *arguments, tree, f"kantele:{name}"]
        done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=120)
        assert done.returncode == status, done.stderr

    (tree / "deep/er").mkdir(parents=True)
    sizes = {"empty": 0, "a b+c%20&<é>": 100, "deep/er/large": 11 * MIB, "deep/touched": 70_000, "gone": 1}
    for path, size in sizes.items():
        (tree / path).write_bytes(random_bytes(size, seed=size))
    rclone("sync")
    rclone("check")

    (tree / "gone").unlink()
    os.utime(tree / "deep/touched", (1e9, 1e9))
    (tree / "a b+c%20&<é>").write_bytes(bytes(100))
    rclone("check", status=1)
    rclone("sync")
    rclone("check", "--download")
    assert Bucket(target.s3(), name).head_object(Key="deep/touched")["Metadata"]["mtime"] == "1000000000"


@pytest.mark.parametrize(("program", "kept"), [("aws", "a b+é(!)"), ("minio", "a b+é")])
def test_a_javascript_client_uploads_in_parts_presigns_and_lists(target, bucket, program, kept):
    run_javascript(program, target, bucket)
    assert bucket.stored_keys() == [kept]
    assert bucket.head_object(Key=kept)["Metadata"] == {"name": "=?UTF-8?B?VsOkaW7Dtg==?="}


@pytest.mark.usefixtures("aws_environment")
def test_obstore_writes_reads_and_lists(bucket):
    from obstore.exceptions import AlreadyExistsError
    from obstore.store import S3Store

    store = S3Store(bucket.name, client_options={"allow_http": True}, retry_config={"max_retries": 0})
    data = random_bytes(11 * MIB)
    store.put("large", data, chunk_size=5 * MIB)
    assert bucket.head_object(Key="large", PartNumber=1)["PartsCount"] == 3
    assert store.get_range("large", start=6 * MIB, length=9) == data[6 * MIB :][:9]

    store.put("a b/named", b"data", attributes={"name": "Väinö"}, mode="create")
    with pytest.raises(AlreadyExistsError):
        store.put("a b/named", b"other", mode="create")
    result = store.get("a b/named")
    assert (result.attributes["name"], result.bytes()) == ("=?UTF-8?B?VsOkaW7Dtg==?=", b"data")

    store.rename("large", "moved")
    assert [entry["path"] for entry in store.list().collect()] == ["a b/named", "moved"]
    store.delete(["a b/named", "moved"])
    assert bucket.stored_keys() == []
