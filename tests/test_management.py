"""Managing a running target."""

import json
import os
import subprocess
import sys
import threading
from pathlib import Path

import pytest
from botocore.exceptions import ClientError
from harness import PROGRAMS, ROOT, SECRET, RpcError, aio, call, export, malloc, s3_service, wait_until
from harness.gusli import Client, config_line, healthy_client

OWN = ("gusli_", "s3_", "metrics_", "bdev_object_")
LISTS = "gusli_get_exports s3_get_users s3_get_keys s3_get_grants s3_get_listeners s3_get_shm_listeners"
LISTS += " metrics_get_listeners"


def rpc_py(target, line, **options):
    done = target.rpc_py(*line.split(), cwd=target.folder, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def state(target):
    bdevs = {bdev["name"]: bdev["num_blocks"] for bdev in target.rpc("bdev_get_bdevs")}
    return [bdevs, *map(target.rpc, [*LISTS.split(), "s3_get_options", "s3_get_store"])]


def test_rpc_py_has_help_for_every_method_and_every_method_is_documented(launch):
    target = launch()
    methods = {method for method in target.rpc("rpc_get_methods") if method.startswith(OWN)}
    assert {"gusli_create_export", "s3_open_store", "metrics_add_listener", "bdev_object_create"} <= methods
    assert {word for word in rpc_py(target, "--help").split() if word.startswith(OWN)} == methods
    reference = (ROOT / "docs/configuration.md").read_text()
    assert [method for method in methods if f"`{method}`" not in reference] == []


def test_rpc_py_creates_and_deletes_an_export(launch):
    target = launch()
    rpc_py(target, "bdev_malloc_create -b Ram0 64 4096")
    rpc_py(target, "gusli_create_export 11 Ram0 gusli.sock")
    with Client(config_line(target.gusli_socket)) as client:
        client.round_trip()
    assert json.loads(rpc_py(target, "gusli_get_exports"))[0]["bdev_name"] == "Ram0"
    rpc_py(target, "gusli_delete_export 11")
    assert target.rpc("gusli_get_exports") == [] and not target.gusli_socket.exists()
    for line, expected in [("gusli_delete_export 11", "does not exist"), ("s3_get_store", "no store is open")]:
        refused = target.rpc_py(*line.split())
        assert refused.returncode != 0
        assert expected in refused.stdout + refused.stderr
        assert "Traceback" not in refused.stderr


def test_the_plugin_loads_into_spdk_rpc(launch):
    command = [Path(sys.executable).with_name("spdk-rpc"), "-s", launch().rpc_socket, "--plugin", "kantele_rpc"]
    output = subprocess.check_output([*command, "s3_get_options"], env={"PYTHONPATH": ROOT / "scripts/rpc_plugin"})
    assert json.loads(output)["etag"] == "md5"


@pytest.mark.parametrize("way", ["--json", "load_config"])
def test_a_saved_config_recreates_the_state(launch, folder, way):
    target = launch(aio(folder, "Disk0"), malloc("Ram0"), *s3_service("Disk0"))
    target.s3().create_bucket(Bucket="bucket")
    target.s3().put_object(Bucket="bucket", Key="key", Body=b"data")
    (folder / "secret").write_text(SECRET)
    for line in [
        "bdev_object_create Object0 bucket key --verify",
        "gusli_create_export 11 Ram0 gusli.sock --cookie c --write-back --allowed-uids 0 7 --socket-mode 660",
        "gusli_create_export 12 Object0 gusli.sock",
        "s3_add_user other other --secret-key-file secret",
        "s3_add_key other another --secret-key-file secret",
        "s3_add_grant bucket other read",
        "s3_add_shm_listener s3.sock",
        "s3_set_options --domain a.test --etag fast --access-log access.log",
        "metrics_add_listener 127.0.0.1:0",
    ]:
        rpc_py(target, line)
    before, saved = state(target), rpc_py(target, "save_config")
    assert '"create_if_blank": false' in saved
    target.stop()
    if way == "--json":
        target.write_config = lambda: target.config.write_text(saved)
        target.start()
    else:
        target = launch(flags=["--wait-for-rpc"])
        with pytest.raises(RpcError):
            target.rpc("s3_get_options")
        rpc_py(target, "load_config", input=saved)
    after = state(target)
    before[-1]["free_bytes"] = after[-1]["free_bytes"]
    assert after == before
    assert target.s3("other").get_object(Bucket="bucket", Key="key")["Body"].read() == b"data"


def test_everything_that_was_added_can_be_removed(launch):
    grant = {"bucket": "bucket", "user": "main"}
    entries = [call("s3_add_grant", **grant, access="read"), call("s3_add_shm_listener", socket="s3.sock")]
    entries += [call("metrics_add_listener", address="127.0.0.1:0"), export("Ram1")]
    target = launch(malloc("Ram0"), malloc("Ram1"), *s3_service("Ram0"), *entries)
    assert all(target.rpc(method) for method in LISTS.split())
    assert SECRET not in json.dumps(state(target))
    for method, params in [
        ("s3_remove_grant", grant),
        ("s3_remove_user", {"name": "main"}),
        ("s3_remove_listener", {"address": target.address}),
        ("s3_remove_shm_listener", {"socket": "s3.sock"}),
        ("metrics_remove_listener", target.rpc("metrics_get_listeners")[0]),
        ("gusli_delete_export", {"id": "11"}),
        ("s3_close_store", {}),
    ]:
        with pytest.raises(RpcError, match="unknown field `extra`"):
            target.rpc(method, **params, extra=1)
        target.rpc(method, **params)
        with pytest.raises(RpcError, match=r"\bno\b|\bnot\b"):
            target.rpc(method, **params)
    assert [target.rpc(method) for method in LISTS.split()] == [[]] * 7


class Uploads(threading.Thread):
    """Runs until a request fails or it is told to stop."""

    def __init__(self, target):
        super().__init__(daemon=True)
        self.s3, self.count, self.failure, self.is_stopping = target.s3(), 0, None, False
        self.s3.create_bucket(Bucket="bucket")
        self.start()

    def run(self):
        while not self.is_stopping and not self.failure:
            try:
                self.s3.put_object(Bucket="bucket", Key="key", Body=bytes([self.count % 256]) * 300_000)
                self.count += 1
            except ClientError as failure:
                self.failure = failure

    def wait_for_more(self):
        count = self.count
        wait_until(lambda: self.count > count + 1, "more uploads")


def test_both_front_ends_survive_a_resize_and_then_a_removal_under_load(launch):
    target = launch(malloc("Ram0", 400), call("bdev_lvol_create_lvstore", bdev_name="Ram0", lvs_name="pool"))
    for name in "ab":
        rpc_py(target, f"bdev_lvol_create -l pool {name} 64")
    for entry in [export("pool/a"), *s3_service("pool/b")]:
        target.rpc(entry["method"], **entry["params"])
    uploads = Uploads(target)
    with healthy_client(target):
        uploads.wait_for_more()
        for name in "ab":
            rpc_py(target, f"bdev_lvol_resize pool/{name} 128")
        uploads.wait_for_more()
    target.rpc("bdev_malloc_delete", name="Ram0")
    uploads.join(60)
    assert uploads.failure.response["Error"]["Code"] in ("ServiceUnavailable", "InternalError")
    assert target.rpc("gusli_get_exports") == [] and "closing the store" in target.log
    with pytest.raises(RpcError, match="no store is open"):
        target.rpc("s3_get_store")


def test_a_store_on_a_logical_volume_comes_back_from_a_saved_config(launch, folder):
    target = launch(aio(folder, "Disk0", 256), call("bdev_lvol_create_lvstore", bdev_name="Disk0", lvs_name="pool"))
    rpc_py(target, "bdev_lvol_create -l pool a 64")
    rpc_py(target, "s3_open_store pool/a --create-if-blank")
    store, saved = target.rpc("s3_get_store")["id"], rpc_py(target, "save_config")
    target.write_config = lambda: target.config.write_text(saved)
    assert target.restart().rpc("s3_get_store")["id"] == store


def cores_of_spdk_threads(target):
    """The core on whose reactor each SPDK thread is, by the thread's name."""
    reactors = target.rpc("framework_get_reactors")["reactors"]
    return {thread["name"]: reactor["lcore"] for reactor in reactors for thread in reactor["lw_threads"]}


def affinities(target, name):
    """The cores that the kernel allows to each of the target's threads with this name."""
    threads = Path(f"/proc/{target.process.pid}/task").iterdir()
    named = [thread for thread in threads if (thread / "comm").read_text().strip() == name]
    return [os.sched_getaffinity(int(thread.name)) for thread in named]


def test_our_threads_cannot_be_moved_to_another_core(launch):
    target = launch(malloc("Ram0"), export("Ram0"), flags=["-m", "0x3"])
    assert cores_of_spdk_threads(target)["kantele_1"] == 1
    (thread,) = (thread for thread in target.rpc("thread_get_stats")["threads"] if thread["name"] == "kantele_1")
    try:
        target.rpc("thread_set_cpumask", id=thread["id"], cpumask="0x1")
        refusal = None
    except RpcError as error:
        refusal = str(error)

    assert cores_of_spdk_threads(target)["kantele_1"] == 1
    assert affinities(target, "reactor_1") == [{1}]
    # On 20.07 the shim refuses the call. Current releases take the mask, and leave a bound thread where it is.
    is_fallback = "SPDK v20.07" in subprocess.check_output([PROGRAMS / "kantele", "--version"], text=True)
    assert refusal == ("Operation not supported" if is_fallback else None)
    # Sessions are dealt out in turn, so each reactor serves one.
    for _ in range(2):
        with Client(config_line(target.gusli_socket)) as client:
            client.round_trip()


def test_helpers_keep_off_the_reactors_cores(launch, folder):
    target = launch(aio(folder, "Disk0"), *s3_service("Disk0"), flags=["-m", "0x1"])
    spare = os.sched_getaffinity(0) - {0}
    for helper in ("flusher", "trimmer", "unmapper"):
        wait_until(lambda helper=helper: affinities(target, helper) == [spare], f"the {helper} to be on cores {spare}")
