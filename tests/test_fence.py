"""Two machines and one store: real targets in network namespaces, on a shelf of ours."""

import errno
import time

import pytest
from harness import RpcError, Target, aio, call, export, needs, wait_until
from harness.gusli import WRITE, Client, config_line
from harness.monitoring import wait_for_complaint
from harness.shelves import HUB, Shelf, machines_on_hub
from harness.store import Load, contents, fill, put_when_possible, refused, try_put

pytestmark = needs.root


@pytest.fixture
def machines():
    with machines_on_hub("first", "second") as pair:
        yield pair


def described(target):
    """Each target has its machine's name."""
    return f'"{target.config.stem}, process {target.process.pid}"'


class Site:
    """A store that is open on the first machine, and a second machine that has its bdevs."""

    def __init__(self, machines, launch, folder, layout, **shelf_options):
        names = ["Shelf", "Other"][: 1 + (layout == "raid1")]
        self.shelves = [Shelf(launch, folder, name, HUB, **shelf_options) for name in names]
        bdevs = [shelf.attach for shelf in self.shelves]
        self.names = {"plain": ["Shelfn1"], "split": ["Shelfn1p0", "Shelfn1p1"], "raid1": ["Mirror"]}[layout]
        if layout == "split":
            bdevs.append(call("bdev_split_create", base_bdev="Shelfn1", split_count=2))
        self.first = launch(*bdevs, *machines[0].services, name="first", **machines[0].popen)
        if layout == "raid1":
            legs = ["Shelfn1", "Othern1"]
            self.first.rpc("bdev_raid_create", name="Mirror", raid_level="raid1", base_bdevs=legs, superblock=True)
        self.open(self.first, create_if_blank=True)
        self.first.entries.append(call("s3_open_store", bdev_names=self.names))
        fill(self.first.s3(), {"early": b"data"})
        self.second = launch(*bdevs, *machines[1].services, name="second", **machines[1].popen)

    def open(self, target, **params):
        return target.rpc("s3_open_store", bdev_names=self.names, **params)

    def require_refusal(self, target, owner):
        with pytest.raises(RpcError, match=f"is open on {described(owner)}"):
            self.open(target)


LAYOUTS = ["plain", "split", pytest.param("raid1", marks=needs.current_spdk)]


def require_shut_out(old, new):
    """It acknowledges nothing, and serves nothing."""
    s3 = old.s3()
    assert not try_put(s3, "late", b"data")
    assert refused(s3.get_object, Bucket="bucket", Key="early")[0] == 503
    assert refused(s3.list_objects_v2, Bucket="bucket")[0] == 503
    wait_for_complaint(old, f"taken over by {described(new)}")


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_second_machine_is_refused_by_name_until_it_takes_over(machines, launch, folder, closing, layout):
    site = Site(machines, launch, folder, layout)
    old_load = closing(Load(site.first.s3(), "old"))
    site.require_refusal(site.second, site.first)
    old_load.wait_for_more()
    assert old_load.failures == 0

    site.open(site.second, takeover=True)
    new_load = closing(Load(site.second.s3(), "new"))
    require_shut_out(site.first, site.second)
    new_load.wait_for_more()
    site.require_refusal(site.first, site.second)
    for load in (old_load, new_load):
        load.check(site.second.s3())
    assert new_load.failures == 0
    assert "takeover" not in str(site.second.rpc("framework_get_config", name="s3"))


@pytest.mark.parametrize("layout", LAYOUTS)
def test_an_owner_that_was_only_paused_does_no_harm(machines, launch, folder, closing, layout):
    site = Site(machines, launch, folder, layout)
    old_load = closing(Load(site.first.s3(), "old"))
    old_load.wait_for_more()
    with site.first.frozen():
        site.open(site.second, takeover=layout == "plain")
        new_load = closing(Load(site.second.s3(), "new"))
        new_load.wait_for_more()
    require_shut_out(site.first, site.second)
    new_load.wait_for_more()

    # From the disk alone, which the old owner's writes would have spoilt.
    new_load.close()
    site.second.rpc("s3_close_store")
    site.open(site.second)
    for load in (old_load, new_load):
        load.check(site.second.s3())


@pytest.mark.parametrize("keeps_reservations", [pytest.param(True, marks=needs.current_spdk), False])
def test_the_fence_holds_when_the_shelf_restarts(machines, launch, folder, closing, keeps_reservations):
    site = Site(machines, launch, folder, "plain", keeps_reservations=keeps_reservations)
    old_load = closing(Load(site.first.s3(), "old"))
    old_load.wait_for_more()
    with site.first.frozen():
        site.open(site.second, takeover=True)
        new_load = closing(Load(site.second.s3(), "new"))
        new_load.wait_for_more()
        site.shelves[0].target.kill()
        site.shelves[0].target.start()
        if needs.IS_FALLBACK:
            # Its shelf gives one host's queue to another when they reconnect at the same moment.
            new_load.wait_for_more()
    wait_for_complaint(site.first, "taken over by")
    require_shut_out(site.first, site.second)
    new_load.wait_for_more()
    for load in (old_load, new_load):
        load.check(site.second.s3())


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_restart_and_a_failover_need_no_takeover(machines, launch, folder, closing, layout):
    site = Site(machines, launch, folder, layout)
    site.first.kill()
    site.first.start()
    load = closing(Load(site.first.s3(), "old"))
    load.wait_for_more()

    site.first.kill()
    site.second.restart()
    site.open(site.second)
    load.check(site.second.s3())
    put_when_possible(site.second.s3(), "new", b"data")


@needs.current_spdk
def test_silence_on_one_leg_is_no_proof_that_the_owner_has_gone(machines, launch, folder):
    site = Site(machines, launch, folder, "raid1")
    site.first.rpc("bdev_nvme_detach_controller", name="Other")
    site.second.rpc("bdev_nvme_detach_controller", name="Shelf")
    put_when_possible(site.first.s3(), "new", b"data")
    with pytest.raises(RpcError, match=f"short of a leg, on which {described(site.first)} may still have the store"):
        site.open(site.second)


@needs.current_spdk
def test_a_standby_stops_cleanly_just_as_it_lets_go_of_a_mirrors_legs(machines, launch, folder):
    site = Site(machines, launch, folder, "raid1")
    for seconds in (4.6, 4.8):
        site.second.restart()
        time.sleep(seconds)
    site.second.stop()
    assert contents(site.first.s3()) == {"early": b"data"}


def test_the_shelf_itself_refuses_the_writes_of_any_other_machine_until_the_store_is_closed(machines, launch, folder):
    site = Site(machines, launch, folder, "plain")
    site.second.rpc("gusli_create_export", **export("Shelfn1")["params"])
    with Client(config_line(site.second.gusli_socket)) as client:
        assert client.run(WRITE, (0, 4096, 0)) == -errno.EIO
        assert 'could not write to bdev "Shelfn1": another host has reserved it' in site.second.log
        site.first.rpc("s3_close_store")
        client.round_trip(offset=256 << 20)


def test_storage_that_cannot_fence_still_refuses_an_accident(machines, launch, folder):
    # Under another bdev a file is not locked, so it is like a disk that two machines see.
    bdevs = [aio(folder, "disk", 64), call("bdev_error_create", base_name="disk")]
    store = call("s3_open_store", bdev_names=["EE_disk"], create_if_blank=True)
    first = launch(*bdevs, store, *machines[0].services, name="first", **machines[0].popen)
    fill(first.s3(), {"early": b"data"})

    second = Target(folder, [*bdevs, store, *machines[1].services], name="second", **machines[1].popen)
    assert f"process {first.process.pid}" in second.refusal()
    assert contents(first.s3()) == {"early": b"data"}
    first.kill()
    second = launch(*second.entries, name="second", **machines[1].popen)
    wait_until(lambda: "taking the store" in second.log, "the log")
    assert contents(second.s3()) == {"early": b"data"}
