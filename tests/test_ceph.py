"""A store on an RBD image of a one-node Ceph. It needs `scripts/setup.sh --with-rbd`, the Debian packages ceph-mon,
ceph-osd and ceph-common, and KANTELE_TEST_CEPH=1."""

import os
import subprocess
import uuid

import pytest
from harness import call, export, random_bytes, s3_service
from harness.examples import check_gusli, free_port

pytestmark = pytest.mark.skipif(not os.environ.get("KANTELE_TEST_CEPH"), reason="KANTELE_TEST_CEPH is not set")


@pytest.fixture
def ceph(folder, monkeypatch):
    cluster, monitor = str(uuid.uuid4()), f"[v2:127.0.0.1:{free_port()}]"
    settings = {"fsid": cluster, "mon_host": monitor, "public_addr": "127.0.0.1", "cluster_addr": "127.0.0.1"}
    settings |= {f"auth_{side}_required": "none" for side in ("cluster", "service", "client")}
    settings |= {
        "mon_data": folder / "mon",
        "osd_data": folder / "osd",
        "run_dir": folder,
        "log_file": folder / "$name.log",
    }
    settings |= {"osd_objectstore": "memstore", "osd_pool_default_size": 1, "mon_data_avail_crit": 0}
    (folder / "ceph.conf").write_text("[global]\n" + "".join(f"{name} = {value}\n" for name, value in settings.items()))
    monkeypatch.setenv("CEPH_CONF", str(folder / "ceph.conf"))
    (folder / "osd").mkdir()
    daemons, disk = [], uuid.uuid4()
    try:
        for line in [
            f"monmaptool --create --fsid {cluster} --addv a {monitor} map",
            "ceph-mon -i a --mkfs --monmap map",
            "ceph-mon -i a -f",
            f"ceph osd new {disk} 0",
            f"ceph-osd -i 0 --mkfs --osd-uuid {disk}",
            "ceph-osd -i 0 -f",
            "ceph osd pool create rbd 4",
            "rbd create store --size 256",
            "rbd create blocks --size 64",
        ]:
            if line.endswith(" -f"):
                daemons.append(subprocess.Popen(line.split(), cwd=folder))
            else:
                subprocess.run(line.split(), cwd=folder, check=True, timeout=120)
        yield
    finally:
        for daemon in daemons:
            daemon.kill()
            daemon.wait()


def test_both_front_ends_serve_rbd_images(ceph, launch):
    images = [
        call("bdev_rbd_create", name=name, pool_name="rbd", rbd_name=name, block_size=4096)
        for name in ("store", "blocks")
    ]
    target, data = launch(*images, *s3_service("store"), export("blocks")), random_bytes(9_000_001)
    assert target.rpc("s3_get_store")["warnings"] == []
    target.s3().create_bucket(Bucket="bucket")
    target.s3().put_object(Bucket="bucket", Key="key", Body=data)
    assert check_gusli(target)[1] == 0 and check_gusli(target, "--stock")[0] == 0
    assert target.restart().s3().get_object(Bucket="bucket", Key="key")["Body"].read() == data
