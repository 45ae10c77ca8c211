"""Making a cluster, growing it, and what is refused."""

import json
import os
import shutil
import signal
import subprocess

import pytest
from harness import PROGRAMS, ROOT, RpcError, Target, aio, call, malloc, needs, s3_service, wait_until
from harness.cluster import NAME, USER, Cluster, keys_on, local_shard, membership, shard, shards_of, wait_for_shard
from harness.etcd import Etcd
from harness.examples import free_port
from harness.monitoring import METRICS, fetch
from harness.s3 import Bucket, bucket_status, error_code, make_certificate, rule
from harness.store import describe_store, digest


@pytest.fixture
def etcd(folder, closing):
    return closing(Etcd(folder))


def refusal(target, method, /, **params):
    with pytest.raises(RpcError) as caught:
        target.rpc(method, **params)
    return str(caught.value)


def test_wrong_settings_are_named_and_join_nothing(etcd, launch, folder):
    target = launch(aio(folder, "disk", 64), METRICS)
    nowhere = f"http://127.0.0.1:{free_port()}"
    usual = {"etcd": etcd.urls, "cluster": NAME, "address": "http://127.0.0.1:9"}
    for change, words in [
        ({"etcd": []}, "at least one member"),
        ({"etcd": ["127.0.0.1:2379"]}, "must be http://HOST:PORT"),
        ({"etcd": [nowhere]}, f"etcd cannot be used: {nowhere}: Connection refused"),
        ({"etcd": [nowhere, "https://127.0.0.1:9"]}, "must all start with"),
        ({"cluster": "a/b"}, "cluster must have 1 to 63 letters"),
        ({"address": "http://0.0.0.0:9000"}, "a host that others can reach"),
        ({"lease_seconds": 1}, "from 2 to 60"),
        ({"etcd_user": "root"}, "both etcd_user and etcd_password_file"),
        ({"etcd_ca_cert": "ca.pem"}, "start with https://"),
        ({"address_ca_cert": "missing.pem"}, 'cannot read "missing.pem"'),
    ]:
        assert words in refusal(target, "s3_join_cluster", **usual | change)
    assert refusal(target, "s3_join_cluster", **usual | {"etcd": [nowhere]}).count(nowhere) == 1
    assert "in no cluster" in refusal(target, "s3_add_shard", **shard("a", "disk")["params"])
    assert etcd.etcdctl("get", "--prefix", "/").stdout == b""
    assert not (folder / "disk.img").stat().st_blocks

    target.rpc("s3_join_cluster", **usual | {"etcd": [nowhere, *etcd.urls], "lease_seconds": 2})
    assert "warning: no listener has the port of http://127.0.0.1:9," in fetch(target, "/health")[1]
    assert "can be in only one" in refusal(target, "s3_join_cluster", **usual)
    assert "opened by s3_add_shard" in refusal(target, "s3_open_store", bdev_names=["disk"])
    assert "is blank" in refusal(target, "s3_add_shard", name="a", bdev_names=["disk"])
    assert target.rpc("s3_get_shards") == []
    twin = Target(folder, [call("s3_join_cluster", **usual, lease_seconds=2)], name="twin")
    assert "another live target has the address http://127.0.0.1:9" in twin.refusal()
    target.rpc("s3_leave_cluster")
    target.rpc("s3_open_store", bdev_names=["disk"], create_if_blank=True)
    assert "a store is open" in refusal(target, "s3_join_cluster", **usual)


def test_etcd_and_the_targets_are_reached_by_tls_and_with_a_password(folder, closing, launch):
    tls = make_certificate(folder, "everyone", is_authority=False)
    etcd = Etcd(folder, tls=tls)
    try:
        for command in ["user add root:root", "user add kantele:password", "role add kantele"]:
            etcd.etcdctl(*command.split())
        etcd.etcdctl("role", "grant-permission", "kantele", "--prefix", "readwrite", f"/kantele/{NAME}/")
        etcd.etcdctl("user", "grant-role", "kantele", "kantele")
        etcd.etcdctl("auth", "enable")
        (folder / "password").write_text("password\n")
        (folder / "wrong").write_text("a-wrong-password")
        access = {"etcd_user": "kantele", "etcd_password_file": "password", "etcd_ca_cert": tls["tls_cert"]}
        access |= {"etcd_cert": tls["tls_cert"], "etcd_key": tls["tls_key"], "address_ca_cert": tls["tls_cert"]}

        targets = []
        for name in "ab":
            address = f"localhost:{free_port()}"
            listener = call("s3_add_listener", address=address.replace("localhost", "127.0.0.1"), **tls)
            target = launch(aio(folder, name, 64), USER, listener, name=name)
            joining = {"etcd": etcd.urls, "cluster": NAME, "address": f"https://{address}"} | access
            if name == "a":
                wrong = refusal(target, "s3_join_cluster", **joining | {"etcd_password_file": "wrong"})
                assert "authentication failed" in wrong and "a-wrong-password" not in wrong + target.log
                assert "permission denied" in refusal(target, "s3_join_cluster", **joining | {"cluster": "other"})
                assert "certificate" in refusal(target, "s3_join_cluster", **joining | {"etcd_ca_cert": None})
            target.rpc("s3_join_cluster", **joining)
            target.rpc("s3_add_shard", **shard(name, name)["params"])
            targets.append(target)

        bucket = Bucket(targets[0].s3(endpoint=f"https://{targets[0].address}", verify=tls["tls_cert"]))
        key = next(keys_on("b", bucket.name, "ab"))
        bucket.put(key, bytes(1 << 20))
        assert (bucket.get(key), bucket.stored_keys()) == (bytes(1 << 20), [key])
        for target in targets:
            target.stop()
    finally:
        etcd.close()


def test_an_existing_store_becomes_a_shard_with_its_buckets_and_later_shards_serve_new_ones(etcd, launch, folder):
    first = launch(aio(folder, "disk", 256), *s3_service("disk"), name="first")
    old = Bucket(first.s3())
    for number in range(10):
        old.put(f"key-{number}", bytes(number))
    old.begin("unfinished", b"part")
    old.set_rules(rule(ID="kept", Expiration={"Days": 9}))
    first.rpc("s3_set_bucket", bucket=old.name, quota_bytes=12_345)
    before = describe_store(first.s3())
    free_bytes = first.rpc("s3_get_store")["free_bytes"]

    first.entries = [aio(folder, "disk"), *membership(etcd), shard("a", "disk", create_if_blank=False)]
    first.restart()
    second = launch(*local_shard(folder, "b"), *membership(etcd), name="second")
    assert describe_store(second.s3()) == before
    assert second.s3().get_bucket_lifecycle_configuration(Bucket=old.name)["Rules"][0]["ID"] == "kept"
    assert first.rpc("s3_get_store")["free_bytes"] > free_bytes - (1 << 20)
    new = Bucket(first.s3())
    described = [bucket_status(second, bucket.name) for bucket in (old, new)]
    assert [(each["shards"], each["quota_bytes"]) for each in described] == [(["a"], 12_345), (["a", "b"], 0)]

    alone = launch(aio(folder, "clash", 64), *s3_service("clash"), name="alone")
    alone.s3().create_bucket(Bucket=old.name)
    alone.rpc("s3_close_store")
    alone.rpc("s3_join_cluster", **membership(etcd)[0]["params"])
    assert "the cluster has another of that name" in refusal(alone, "s3_add_shard", name="c", bdev_names=["clash"])
    assert list(shards_of(first)) == ["a", "b"]
    for target in (first, second, alone):
        target.stop()


def test_a_store_that_is_not_the_shards_is_refused_until_the_shard_is_forgotten(folder, closing):
    cluster = closing(Cluster(folder, "ab"))
    first, second = cluster.targets
    bucket = Bucket(first.s3())
    for name in "ab":
        cluster.targets["ab".index(name)].rpc("s3_remove_shard", name=name)
    first.rpc("bdev_aio_create", **aio(folder, "blank", 64)["params"])
    before = {path: digest(path) for path in folder.glob("*.img")}
    assert "hold no store, and were left untouched" in refusal(first, "s3_add_shard", **shard("b", "blank")["params"])
    assert "hold the store" in refusal(first, "s3_add_shard", **shard("b", "disk-a")["params"])
    assert 'which is shard "a"' in refusal(first, "s3_add_shard", **shard("new", "disk-a")["params"])
    assert {path: digest(path) for path in before} == before

    first.rpc("s3_add_shard", name="a", bdev_names=["disk-a"])
    for target in (first, second):
        assert "is still on" in refusal(target, "s3_remove_shard", name="a", forget=True)
    assert error_code(bucket.stored_keys) == "ServiceUnavailable"
    second.rpc("s3_remove_shard", name="b", forget=True)
    first.rpc("s3_add_shard", **shard("b", "blank")["params"])
    key = next(cluster.keys_on("b", bucket.name))
    bucket.put(key)
    assert bucket.stored_keys() == [key]
    assert "several shards are open here" in refusal(first, "s3_get_store")

    first.rpc("bdev_aio_create", **aio(folder, "more", 64)["params"])
    first.rpc("s3_grow_store", bdev_name="more", shard="b")
    assert first.rpc("s3_get_store", shard="b")["bdev_names"] == ["blank", "more"]
    first.rpc("bdev_aio_delete", name="more")
    wait_for_shard(second, "b", "down")


def test_a_saved_config_joins_again_and_no_config_brings_a_removed_user_back(etcd, launch, folder):
    guest = call("s3_add_user", name="guest", access_key="guest", secret_key="secret")
    target = launch(*local_shard(folder, "a"), malloc("Ram"), shard("ram", "Ram"), *membership(etcd), guest)
    bucket = Bucket(target.s3())
    on_file, in_memory = (next(keys_on(name, bucket.name, ["a", "ram"])) for name in ("a", "ram"))
    bucket.put(on_file, b"data")
    bucket.put(in_memory, b"data")
    target.rpc("s3_remove_user", name="guest")
    target.restart()
    assert [user["name"] for user in target.rpc("s3_get_users")] == ["main"]
    assert "the cluster wins over the config" in target.log

    saved = target.rpc("framework_get_config", name="s3")
    assert "secret" not in json.dumps(saved)
    target.entries = [aio(folder, "disk-a"), malloc("Ram"), *saved]
    target.restart()
    assert target.rpc("framework_get_config", name="s3") == saved
    assert bucket.stored_keys() == [on_file]
    target.stop()


def test_the_stores_alone_make_the_cluster_again_after_the_loss_of_etcd(folder, closing):
    cluster = closing(Cluster(folder, "ab", lease_seconds=2))
    first, second = cluster.targets
    bucket = Bucket(first.s3())
    first.rpc("s3_set_bucket", bucket=bucket.name, quota_bytes=10_000)
    keys = sorted(f"key-{number}" for number in range(10))
    for key in keys:
        bucket.put(key, b"data")

    cluster.etcd.close()
    shutil.rmtree(folder / "etcd0")
    cluster.etcd.start()
    wait_until(
        lambda: "etcd has lost the cluster" in str(first.rpc("s3_get_cluster")["etcd_error"]), "the loss to be named"
    )
    first.restart()
    # The shard that is still away may have any other bucket.
    other = [bucket.s3.create_bucket, bucket.s3.list_objects_v2]
    assert {error_code(bucket.stored_keys), *(error_code(each, Bucket="other") for each in other)} == {
        "ServiceUnavailable"
    }
    first.rpc("bdev_aio_create", **aio(folder, "blank", 64)["params"])
    assert "has keys of the cluster's buckets" in refusal(first, "s3_add_shard", **shard("b", "blank")["params"])
    second.restart()
    assert bucket.stored_keys() == keys
    assert bucket_status(second, bucket.name)["quota_bytes"] == 10_000

    second.rpc("s3_leave_cluster")
    assert 'is a shard of cluster "test"' in refusal(second, "s3_open_store", bdev_names=["disk-b"])
    second.rpc("s3_open_store", bdev_names=["disk-b"], salvage=True)
    held = [key for key in keys if cluster.owner_of(bucket.name, key) is second]
    assert Bucket(second.s3(), bucket.name).stored_keys() == held


@needs.root
def test_the_trial_cluster_does_what_it_suggests_and_stops_on_an_interrupt(folder):
    script = f'. {ROOT}/scripts/lib/common.sh; . {ROOT}/scripts/lib/trial-cluster.sh; run_trial_cluster "$0"'
    # Its ports are fixed, so it gets a network namespace of its own.
    command = ["unshare", "--net", "bash", "-euo", "pipefail", "-c", f"ip link set lo up; {script}", PROGRAMS]
    # Tests that run in the background inherit an ignored SIGINT, which a shell cannot trap.
    command = ["env", "--default-signal=INT", *command]
    log = folder / "log"
    with log.open("w") as output:
        trial = subprocess.Popen(command, cwd=folder, stderr=output)
    try:
        wait_until(lambda: "s3_get_cluster" in log.read_text() or trial.poll() is not None, "the cluster")
        suggested = log.read_text().split("another terminal:")[1]
        inside = ["nsenter", f"--net=/proc/{trial.pid}/ns/net", "bash", "-ec", suggested]
        shown = subprocess.check_output(inside, env=os.environ, text=True)
        assert "6 hello" in shown and shown.count('"serving"') == 3
    finally:
        trial.send_signal(signal.SIGINT)
        assert trial.wait(60) == 0
    assert not list(folder.glob("target*/rpc.sock"))
