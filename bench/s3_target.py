"""Kantele as an S3 server, with checks from its own figures that PUTs do the work that is claimed for them."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from harness import call, export, s3_service, wait_until
from harness.gusli import READ, Client, config_line
from harness.store import BLOCK, SUPERBLOCK_COPIES

from .load import run_load
from .machine import MIB
from .results import Role
from .server import Entry, Server
from .traffic import BUCKET, LARGE, SMALL, HttpServer, Shape
from .turns import Contestant

# A turn of large PUTs ends after so many, which are then deleted.
LARGE_PUTS_MAX = 256
# A store for those, for the objects of GETs, and for its own log.
LARGE_STORE_MIB = 2816
# What the index keeps free for checkpoints, and a margin, as a share of the room for small objects.
SMALL_RESERVE = 0.1
# Where a superblock has its link to the checkpoint.
CHECKPOINT_LINK = slice(68, 88)
PEEK_EXPORT = "90"
# Their records are several times what makes a first checkpoint due.
PUTS_FOR_A_CHECKPOINT = 200_000


def service(bdev: Entry) -> list[Entry]:
    """The config of a store on the bdev.

    It unmaps nothing. Only the harness deletes, and a later turn is not to pay for that.
    """
    return [call("s3_set_options", unmap_freed_space=False), bdev, *s3_service(bdev["params"]["name"])]


class S3Target:
    """A target whose config has `service`, with a new bucket."""

    def __init__(self, server: Server) -> None:
        self.server = server
        self.http = HttpServer("Kantele", server.target.address, server.pid, Role.KANTELE)
        self.http.create_bucket()

    def store_figure(self, name: str) -> int:
        return int(self.server.rpc("s3_get_store")[name])

    def small_puts_max(self, turns: int, spared_mib: int = 0) -> int:
        """The small objects that each of so many turns may add, if they are to leave some room."""
        room_bytes = (self.store_figure("free_bytes") - spared_mib * MIB) * (1 - SMALL_RESERVE)
        return int(room_bytes / SMALL.object_bytes / turns)

    def put_new_keys(self, shape: Shape, *arguments: object) -> Any:
        """Runs kantele-load, each of whose HTTP requests must add an object. Large objects are deleted afterwards."""
        objects_before = self.store_figure("objects")
        free_bytes_before = self.store_figure("free_bytes")
        figures = run_load(*arguments)
        added = self.store_figure("objects") - objects_before
        if added != figures["http_requests"]:
            raise ValueError(f"{figures['http_requests']} PUTs have added {added} objects")
        if shape.object_bytes == LARGE.object_bytes:
            self.server.client("rm", "-r", "--quiet", f"s3://{BUCKET}/{shape.new_folder}/")
            enough_bytes = free_bytes_before - shape.object_bytes
            wait_until(lambda: self.store_figure("free_bytes") >= enough_bytes, "the room of deleted objects")
        return figures

    def large_puts(self, seconds: float, etag: str = "md5", shape: Shape = LARGE) -> Contestant[float]:
        def run() -> Any:
            self.server.rpc("s3_set_options", etag=etag)
            figures = self.put_new_keys(shape, *self.http.traffic("put", shape, LARGE_PUTS_MAX), "--seconds", seconds)
            self.server.rpc("s3_set_options", etag="md5")
            return figures

        return self.http.closed_loop(shape, run)

    @contextmanager
    def store_reader(self) -> Iterator[Any]:
        """A Gusli client of the store's own bdev."""
        (bdev_name,) = self.server.rpc("s3_get_store")["bdev_names"]
        socket = str(self.server.folder / "peek.sock")
        self.server.rpc("gusli_create_export", **export(bdev_name, PEEK_EXPORT, socket, read_only=True)["params"])
        with Client(config_line(socket, PEEK_EXPORT)) as reader:
            yield reader
        self.server.rpc("gusli_delete_export", id=PEEK_EXPORT)

    def checkpoint_links(self) -> list[bytes]:
        """What each copy of the superblock says of the checkpoint. The target does not count its checkpoints."""
        links = []
        with self.store_reader() as reader:
            for offset in SUPERBLOCK_COPIES:
                if status := reader.run(READ, (0, BLOCK, offset)):
                    raise OSError(-status, "cannot read the superblock")
                links.append(bytes(reader.bytes[CHECKPOINT_LINK]))
        return links


class SmallPuts:
    """Turns of small PUTs. Their objects stay, so the index grows from turn to turn."""

    def __init__(self, target: S3Target, seconds: float, turns: int) -> None:
        self.target = target
        self.arguments = [*target.http.traffic("put", SMALL, target.small_puts_max(turns)), "--seconds", seconds]
        self.contestant = target.http.closed_loop(SMALL, self.run)
        self.objects = 0
        self.turns = 0
        self.turns_with_checkpoint = 0

    def run(self) -> Any:
        links_before = self.target.checkpoint_links()
        figures = self.target.put_new_keys(SMALL, *self.arguments)
        self.objects += figures["http_requests"]
        self.turns += 1
        if self.target.checkpoint_links() != links_before:
            self.turns_with_checkpoint += 1
        if self.objects >= PUTS_FOR_A_CHECKPOINT and not self.turns_with_checkpoint:
            raise ValueError(f"{self.objects} PUTs have led to no checkpoint")
        return figures

    def summary(self) -> str:
        checkpoints = f"it wrote checkpoints in {self.turns_with_checkpoint} of {self.turns} turns"
        return f"The small PUTs added {self.objects:,} objects to Kantele's store, and {checkpoints}."
