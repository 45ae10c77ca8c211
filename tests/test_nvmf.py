"""A store whose bdevs sit in two other processes, over NVMe/TCP."""

from harness.examples import example, free_port
from harness.store import Load
from harness.target import wait_until


def test_no_object_is_lost_when_a_shelf_is_killed_and_writes_resume_when_it_is_back(launch, folder, closing):
    port, shelves = {"4420": free_port()}, []
    for number in (1, 2):
        own = {"shelf1": f"shelf{number}", "127.0.0.1": f"127.0.0.{number}", "store.img": f"shelf{number}.img"}
        with (folder / own["store.img"]).open("wb") as image:
            image.truncate(1 << 30)
        shelves.append(launch(*example("nvmf-shelf", folder, **port, **own), name=own["shelf1"], flags=["-m", "0x2"]))
    target = launch(*example("nvmf-store", folder, **port))
    warnings = " ".join(target.rpc("s3_get_store")["warnings"])
    assert 'bdev "Shelf1n1" cannot promise durability' in warnings and "set ptpl_file" in warnings
    s3 = target.s3()
    s3.create_bucket(Bucket="bucket")
    load = closing(Load(s3, "key"))
    load.wait_for_more()

    shelves[1].kill()
    wait_until(lambda: load.failures and 'bdev "Shelf2n1"' in target.log, "failures that name the shelf")
    shelves[1].start()
    load.wait_for_more()
    wait_until(lambda: "had lost its reservation, and has it again" in target.log, "the reservation")
    load.check(s3)
