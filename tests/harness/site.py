"""A cluster as it is meant to run: three members of etcd, a shelf, and targets on machines of their own."""

import contextlib

from .cluster import membership, shard, shards_of, url_of
from .etcd import Etcd
from .shelves import HUB, Shelf, machines_on_hub
from .target import Target, call, wait_until

S3_PORT = 9000


class Site:
    """`layout` has the bdevs of each shard, and every target has every shard. They start on one target each, in turn.

    The shelf has a namespace for each entry of `keeps_reservations`. `bdevs` has entries for any others.
    """

    def __init__(self, folder, layout, keeps_reservations, machine_count=3, bdevs=(), lease_seconds=3, mib=512):
        self.folder = folder
        self.targets = []
        # Whether the logs go unprinted at the end.
        self.is_quiet = False
        with contextlib.ExitStack() as self.stack:
            names = ["first", "second", "third"][:machine_count]
            self.machines = self.stack.enter_context(machines_on_hub(*names))
            self.etcd = self.stack.enter_context(contextlib.closing(Etcd(folder, 3, HUB)))
            self.shelf = Shelf(self.launch, folder, "Shelf", HUB, keeps_reservations, mib)
            for machine in self.machines:
                joining = membership(self.etcd, f"{machine.address}:{S3_PORT}", lease_seconds=lease_seconds)
                metrics = call("metrics_add_listener", address=f"{machine.address}:9001")
                entries = [self.shelf.attach, *bdevs, *joining, metrics]
                self.targets.append(self.launch(*entries, name=machine.name, **machine.popen))
            for number, (name, bdev_names) in enumerate(layout.items()):
                first = number % machine_count
                for target in self.targets[first:] + self.targets[:first]:
                    target.rpc("s3_add_shard", **shard(name, *bdev_names)["params"])
                    target.entries.append(shard(name, *bdev_names, create_if_blank=False))
            self.stack = self.stack.pop_all()

    def launch(self, *entries, flags=(), name, **popen):
        target = Target(self.folder, entries, flags, name, **popen)
        self.stack.callback(self.end, target)
        return target.start()

    def end(self, target):
        if not self.is_quiet:
            print(target.log[-10_000:])
        if target.process:
            target.process.kill()
            target.process.wait()

    def close(self):
        self.stack.close()

    def machine_of(self, target):
        return self.machines[self.targets.index(target)]

    def owner_of(self, name):
        running = [target for target in self.targets if target.process]
        address = shards_of(running[0])[name]["owner"]
        return next(target for target in running if url_of(target) == address)

    def wait_until_whole(self):
        """Waits until every target has its lease, and sees that every shard is served and has been added to all."""

        def is_whole(target):
            status = target.rpc("s3_get_cluster")
            shards = status["shards"]
            are_up = all(each["state"] == "serving" and len(each["targets"]) == len(self.targets) for each in shards)
            return status["has_lease"] and are_up

        wait_until(lambda: all(map(is_whole, self.targets)), "the cluster to be whole", 120)
