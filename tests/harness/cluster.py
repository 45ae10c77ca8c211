"""Targets that form a cluster, on loopback."""

import contextlib
import itertools
import tempfile
from pathlib import Path

from .etcd import Etcd
from .examples import free_port
from .target import SECRET, Target, aio, call, wait_until

NAME = "test"
USER = call("s3_add_user", name="main", access_key="main", secret_key=SECRET)


def home(bucket, key, shards):
    """The shard of a key, as docs/cluster.md defines it."""
    import xxhash

    def mix(value):
        value = (value ^ value >> 30) * 0xBF58476D1CE4E5B9 % 2**64
        value = (value ^ value >> 27) * 0x94D049BB133111EB % 2**64
        return value ^ value >> 31

    of_bucket, of_key = (xxhash.xxh3_64_intdigest(text.encode()) for text in (bucket, key))
    return max(shards, key=lambda shard: mix(mix(of_bucket) ^ of_key ^ xxhash.xxh3_64_intdigest(shard.encode())))


def keys_on(shard, bucket, shards, prefix="key-"):
    """Yields the keys that live on this one of the shards."""
    keys = (f"{prefix}{number}" for number in itertools.count())
    return (key for key in keys if home(bucket, key, shards) == shard)


def membership(etcd, address=None, **params):
    """The entries with which a target joins, and listens at IP:PORT."""
    address = address or f"127.0.0.1:{free_port()}"
    joining = {"etcd": etcd.urls, "cluster": NAME, "address": f"http://{address}"} | params
    return [call("s3_join_cluster", **joining), USER, call("s3_add_listener", address=address)]


def shard(name, *bdev_names, **params):
    return call("s3_add_shard", name=name, bdev_names=list(bdev_names), **{"create_if_blank": True} | params)


def local_shard(folder, name, mib=256):
    return [aio(folder, f"disk-{name}", mib), shard(name, f"disk-{name}")]


def url_of(target):
    return f"http://{target.address}"


def shards_of(target):
    """The entries of s3_get_shards, by their names."""
    return {status["name"]: status for status in target.rpc("s3_get_shards")}


def wait_for_shard(observer, name, state="serving", owner=None):
    def has_happened():
        status = shards_of(observer)[name]
        return status["state"] == state and (owner is None or status["owner"] == url_of(owner))

    wait_until(has_happened, f"shard {name} to be {state}")


class Cluster:
    """A target for each of the shards, which is on a file of its own.

    `extras` gives more entries for a target's name, and `popen` has options for every target.
    """

    def __init__(self, folder, shards="abc", members=1, extras=lambda _name: [], popen=None, **params):
        self.popen = popen or {}
        self.folder = folder
        self.shards = list(shards)
        self.etcd = Etcd(folder, members)
        self.targets = []
        try:
            for name in shards:
                self.add(name, [*local_shard(folder, name), *extras(name)], **params)
        except BaseException:
            self.close()
            raise

    def add(self, name, entries, **params):
        self.targets.append(Target(self.folder, [*entries, *membership(self.etcd, **params)], name=name, **self.popen))
        return self.targets[-1].start()

    def owner_of(self, bucket, key):
        return self.targets[self.shards.index(home(bucket, key, self.shards))]

    def keys_on(self, shard, bucket):
        return keys_on(shard, bucket, self.shards)

    def close(self):
        """Each target that still runs must stop cleanly."""
        with contextlib.ExitStack() as stack:
            stack.callback(self.etcd.close)
            for target in self.targets:
                print(target.log[-10_000:])
                if target.process:
                    stack.callback(target.stop)


@contextlib.contextmanager
def temporary_cluster(**options):
    with (
        tempfile.TemporaryDirectory(prefix="kantele-", dir="/var/tmp") as path,
        contextlib.closing(Cluster(Path(path), **options)) as cluster,
    ):
        yield cluster
