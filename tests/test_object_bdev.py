"""Objects as bdevs."""

import subprocess

import pytest
from harness import PROGRAMS, RpcError, aio, call, export, malloc, random_bytes, s3_service, wait_until
from harness.examples import free_port
from harness.gusli import counts
from harness.store import flip
from harness.target import MIB

DATA = random_bytes(11 * MIB + 12_345)


@pytest.fixture
def target(launch, folder):
    disks = [aio(folder, "Disk0", 128), aio(folder, "Disk1", 128, block_size=512)]
    target = launch(*disks, *s3_service("Disk0", "Disk1"), flags=["-m", "0x3"])
    target.s3().create_bucket(Bucket="bucket")
    return target


def put(target, data, *part_sizes):
    s3, where = target.s3(), {"Bucket": "bucket", "Key": "key"}
    if not part_sizes:
        return s3.put_object(**where, Body=data)
    where["UploadId"], parts = s3.create_multipart_upload(**where)["UploadId"], []
    for number, size in enumerate([*part_sizes, len(data)], 1):
        parts.append(
            {"PartNumber": number, "ETag": s3.upload_part(**where, PartNumber=number, Body=data[:size])["ETag"]}
        )
        data = data[size:]
    return s3.complete_multipart_upload(**where, MultipartUpload={"Parts": parts})


def serve(target, **params):
    assert target.rpc("bdev_object_create", name="Object", bucket="bucket", key="key", **params) == "Object"
    target.rpc("gusli_create_export", **export("Object")["params"])


def read(target, *flags, status=0):
    printed = target.client("cp", "gusli://11", "read", "--socket", target.gusli_socket, *flags, status=status)
    return printed if status else (target.folder / "read").read_bytes()


def padded(data):
    """To a whole block, and one more."""
    return data + bytes(-len(data) % 4096 + 4096)


@pytest.mark.parametrize("verify", [False, True])
def test_objects_of_every_shape_read_whole_with_zeros_behind(target, verify):
    shapes = [(0, []), (1, []), (8192, []), (len(DATA), [])]
    shapes += [(len(DATA), [5 * MIB + odd] * 2) for odd in (0, 512, 1001)]
    for size, part_sizes in shapes:
        put(target, DATA[:size], *part_sizes)
        serve(target, verify=verify)
        assert read(target) == padded(DATA[:size]), (size, part_sizes)
        assert counts(target)["bounced_bytes"] == 0
        target.rpc("bdev_object_delete", name="Object")


def test_aligned_reads_take_from_the_device_only_what_is_asked(target):
    def bytes_read():
        return sum(bdev["bytes_read"] for bdev in target.rpc("bdev_get_iostat")["bdevs"] if "Disk" in bdev["name"])

    put(target, DATA)
    serve(target)
    before = bytes_read()
    assert read(target, "--offset", "7m", "--length", "4k") == DATA[7 * MIB :][:4096]
    assert bytes_read() - before == 4096


def test_only_verification_notices_damage(target, folder):
    put(target, DATA[:100_000])
    image = next(path for path in folder.glob("Disk?.img") if DATA[:4096] in path.read_bytes())
    flip(image, image.read_bytes().index(DATA[:4096]))
    serve(target)
    assert read(target, "--length", "64k")[1:] == DATA[1:65536]
    target.rpc("bdev_object_delete", name="Object")
    serve(target, verify=True)
    assert "the device failed" in read(target, status=1) and "fails its checksum" in target.log


def test_it_keeps_its_version_and_gives_the_space_back(target):
    def used():
        store = target.rpc("s3_get_store")
        return store["capacity_bytes"] - store["free_bytes"]

    empty = used()
    put(target, DATA)
    serve(target)
    for _ in range(25):
        put(target, bytes(10 * MIB))
    target.s3().delete_object(Bucket="bucket", Key="key")
    assert read(target) == padded(DATA) and used() > empty + len(DATA)
    target.rpc("bdev_object_delete", name="Object")
    wait_until(lambda: used() < empty + MIB, "the space")
    assert target.rpc("gusli_get_exports") == []


def test_after_a_restart_it_is_back_only_if_its_version_is(target):
    put(target, DATA)
    serve(target)
    target.rpc("bdev_split_create", base_bdev="Object", split_count=2)
    target.rpc("gusli_create_export", **export("Objectp0", id="12", read_only=True)["params"])
    saved = target.rpc_py("save_config").stdout
    target.write_config = lambda: target.config.write_text(saved)
    assert read(target.restart()) == padded(DATA)
    put(target, b"newer")
    assert "no longer exists" in target.restart().log and target.rpc("gusli_get_exports") == []
    target.s3().delete_object(Bucket="bucket", Key="key")
    assert 'bdev_object_create ("Object") is left out' in target.restart().log


def test_a_config_may_list_it_and_its_export_before_the_store(target):
    put(target, b"data")
    target.entries[:0] = [export("Object"), call("bdev_object_create", name="Object", bucket="bucket", key="key")]
    assert read(target.restart()) == padded(b"data")


def test_its_reads_leave_descriptors_for_those_under_them(launch):
    tiny = call("bdev_set_options", bdev_io_pool_size=16, bdev_io_cache_size=2)
    target = launch(tiny, malloc("Ram0"), *s3_service("Ram0"))
    target.s3().create_bucket(Bucket="bucket")
    put(target, DATA)
    serve(target, verify=True)
    target.client("bench", "gusli", "--socket", target.gusli_socket, "--id", 11, "--depth", 256, "--seconds", 0.2)
    assert counts(target)["reads"] >= 256


def test_mistakes_are_named(target, folder):
    put(target, b"data")
    serve(target)
    for params, expected in [
        ({"name": "Disk0"}, "in use"),
        ({"name": "Object"}, "in use"),
        ({"name": ""}, "1 to 255"),
        ({"key": "other"}, 'no object "other"'),
        ({"bucket": "other"}, 'bucket "other"'),
    ]:
        with pytest.raises(RpcError, match=expected):
            target.rpc("bdev_object_create", **{"name": "New", "bucket": "bucket", "key": "key"} | params)
    with pytest.raises(RpcError, match='no object bdev "Disk0"'):
        target.rpc("bdev_object_delete", name="Disk0")
    with pytest.raises(RpcError, match="cannot be written to"):
        target.rpc("s3_grow_store", bdev_name="Object")
    (folder / "file").write_bytes(bytes(4096))
    assert "read-only" in target.client("cp", "file", "gusli://11", "--socket", target.gusli_socket, status=1)


@pytest.mark.parametrize("ending", ["s3_close_store", "stop"])
@pytest.mark.parametrize("verify", [False, True])
def test_it_goes_cleanly_under_load(target, ending, verify):
    put(target, DATA)
    serve(target, verify=verify)
    flags = ["--socket", target.gusli_socket, "--id", "11", "--threads", "2", "--seconds", "600"]
    reader = subprocess.Popen([PROGRAMS / "kantele-client", "bench", "gusli", *flags])
    try:
        wait_until(lambda: counts(target)["reads"] > 500, "the reads")
        if ending == "stop":
            target.stop()
        else:
            target.rpc(ending)
            assert [bdev["name"] for bdev in target.rpc("bdev_get_bdevs")] == ["Disk0", "Disk1"]
            target.rpc("s3_open_store", bdev_names=["Disk0", "Disk1"])
    finally:
        reader.kill()
        reader.wait()


def test_nvme_of_serves_it(launch):
    nqn, address = "nqn.2016-06.io.spdk:object", {"trtype": "tcp", "adrfam": "ipv4", "traddr": "127.0.0.1"}
    address["trsvcid"] = str(free_port())
    server = launch(malloc("Ram0"), *s3_service("Ram0"), name="server", flags=["-m", "0x2"])
    server.s3().create_bucket(Bucket="bucket")
    put(server, DATA, 5 * MIB + 1)
    server.rpc("bdev_object_create", name="Object", bucket="bucket", key="key")
    server.rpc("nvmf_create_transport", trtype="tcp")
    server.rpc("nvmf_create_subsystem", nqn=nqn, allow_any_host=True)
    server.rpc("nvmf_subsystem_add_ns", nqn=nqn, namespace={"bdev_name": "Object"})
    server.rpc("nvmf_subsystem_add_listener", nqn=nqn, listen_address=address)
    target = launch(call("bdev_nvme_attach_controller", name="Far", subnqn=nqn, **address), export("Farn1"))
    assert read(target) == padded(DATA)
    server.rpc("s3_close_store")
