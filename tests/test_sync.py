"""kantele-client sync."""

import fcntl
import http.server
import itertools
import os
import random
import signal
import subprocess
import threading

import pytest
from harness import call, delayed, random_bytes, s3_service, wait_until
from harness.commands import counts, read_objects, read_tree, spawn, write_objects, write_tree
from harness.target import MIB

# Makes the client write as it must where there are no unnamed files, as on NFS.
WITHOUT_PROC = ["unshare", "--mount", "sh", "-c", 'mount -t tmpfs none /proc && exec "$@"', "sh"]
needs_root = pytest.mark.skipif(os.getuid() != 0, reason="it needs root")


@pytest.fixture
def target(launch):
    target = launch(*delayed("Disk", 0, mib=256), *s3_service("Disk"), call("s3_add_shm_listener", socket="s3.sock"))
    target.client("mb", "s3://bucket")
    return target


def test_only_what_has_changed_is_copied_in_each_direction(target, folder):
    def sync_all(*flags):
        places = ["up", "s3://bucket/a", "s3://bucket/b", "down"]
        return [counts(target, "sync", *pair, *flags) for pair in itertools.pairwise(places)]

    write_tree(folder / "up", {"same": b"1", "sub/edited": b"2", "sub/gone": b"3", "kept.log": b"4"})
    assert sync_all() == [(4, 0)] * 3
    assert sync_all() == [(0, 0)] * 3

    (folder / "up/sub/edited").write_bytes(b"X")
    (folder / "up/sub/gone").unlink()
    (folder / "up/kept.log").unlink()
    (folder / "down/sub/edited").chmod(0o777)
    assert sync_all("--size-only") == [(0, 0)] * 3
    assert sync_all("--delete", "--exclude", "*.log") == [(1, 1)] * 3
    assert sync_all() == [(0, 0)] * 3
    assert read_tree(folder / "down") == {"same": b"1", "sub/edited": b"X", "kept.log": b"4"}
    assert (folder / "down/sub/edited").stat().st_mode & 0o777 == 0o777

    assert counts(target, "sync", "down", "s3://bucket/b") == (0, 0)
    (folder / "down/same").write_bytes(b"Y")
    assert counts(target, "sync", "s3://bucket/b", "down") == (0, 0)
    assert counts(target, "sync", "s3://bucket/b", "down", "--exact-timestamps") == (1, 0)


@pytest.mark.parametrize("seed", range(3))
def test_random_trees_end_up_equal(target, folder, seed):
    """The names sort differently as paths and as keys, since "-" and "." come before a slash."""
    generator = random.Random(seed)
    for turn in range(3):
        files = {}
        for _ in range(60):
            folders = generator.choices(["a", "a-", "a.b", "é"], k=generator.randrange(3))
            name = generator.choice(["a ", "a-b", "a.", "a0", "b", "éa"])
            files["/".join([*folders, name])] = bytes([turn]) * (turn + 1)
        write_tree(folder / f"up{turn}", files)
        target.client("sync", f"up{turn}", "s3://bucket", "--delete")
        assert read_objects(target) == files
        assert counts(target, "sync", f"up{turn}", "s3://bucket", "--delete") == (0, 0)
    write_tree(folder / "up0", {"new/file": b"makes way"} | {name: b"" for name in list(files)[:3]})
    target.client("sync", "s3://bucket", "up0", "--delete")
    assert read_tree(folder / "up0") == files


def test_nothing_is_deleted_for_a_source_that_cannot_be_read(target, folder):
    write_tree(folder / "up", {"fine": b"1"})
    write_objects(target, dict.fromkeys(["broken", "broken/x", "loop/x", "pipe", "pipe2"], b"old"))
    (folder / "up/broken").symlink_to("unmounted")
    (folder / "up/loop").symlink_to(".")
    (folder / "up/linked").symlink_to("fine")
    os.mkfifo(folder / "up/pipe")
    (folder / "up" / os.fsdecode(b"\xff")).touch()

    errors = target.client("sync", "up", "s3://bucket", "--delete", status=1)
    for reason in ("No such file", "a folder that holds it", "not a plain file", "not UTF-8", "4 of 7 failed"):
        assert reason in errors
    assert set(read_objects(target)) == {"fine", "linked", "broken", "broken/x", "loop/x", "pipe"}
    assert "cannot read" in target.client("sync", "missing", "s3://bucket", "--delete", status=1)
    assert "NoSuchBucket" in target.client("sync", "s3://missing", "up", "--delete", status=1)
    assert "would empty the destination" in target.client("sync", "s3://bucket/typo", "up", "--delete", status=1)
    assert (folder / "up/fine").exists()


def test_nothing_is_deleted_for_a_server_that_lists_out_of_order(target, folder):
    entry = "<Contents><Key>{}</Key><Size>1</Size><LastModified>2020-01-01T00:00:00Z</LastModified></Contents>"
    listing = f"<ListBucketResult>{''.join(map(entry.format, 'zab'))}</ListBucketResult>".encode()

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.wfile.write(b"HTTP/1.0 200 OK\r\n\r\n" + listing)

    write_tree(folder / "down", {"a": b"1", "b": b"2"})
    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.handle_request).start()
        flags = ["--endpoint-url", f"http://127.0.0.1:{server.server_port}", "--transport", "http"]
        assert "out of order" in target.client("sync", "s3://bucket", "down", "--delete", *flags, status=1)
    assert len(read_tree(folder / "down")) == 2


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGINT])
@pytest.mark.parametrize("wrapper", [[], pytest.param(WITHOUT_PROC, marks=needs_root)], ids=["unnamed", "hidden"])
def test_an_interrupted_download_leaves_no_partial_file_and_goes_on(target, folder, number, wrapper):
    files = {f"{index}": random_bytes(6 * MIB, index) for index in range(4)}
    write_tree(folder / "up", files)
    target.client("sync", "up", "s3://bucket")
    target.delay_reads("Disk", 50_000)
    down = folder / "down"
    syncer = spawn(target, "sync", "s3://bucket", down, "-j1", "--block", "1m", "--depth", "1", wrapper=wrapper)

    def is_inside_second_file():
        with os.scandir(f"/proc/{syncer.pid}/fd") as descriptors:
            sizes = [entry.stat().st_size for entry in descriptors if entry.is_file()]
        return (down / "0").exists() and 2 * MIB in sizes

    wait_until(is_inside_second_file, "a part of the second file")
    syncer.send_signal(number)
    assert syncer.wait(60) == -number
    left = read_tree(down)
    drafts = [name for name in left if name.startswith(".kantele-partial-")]
    assert len(drafts) == bool(wrapper and number == signal.SIGKILL)
    assert {name: data for name, data in left.items() if name not in drafts} == {"0": files["0"]}

    target.delay_reads("Disk", 0)
    assert counts(target, "sync", "s3://bucket", down) == (3, 0)
    assert read_tree(down) == files


def test_a_draft_that_is_being_written_is_neither_removed_nor_uploaded(target, folder):
    write_tree(folder / "down", {".kantele-partial-0123456789abcdef": b"half"})
    with (folder / "down/.kantele-partial-0123456789abcdef").open() as draft:
        fcntl.flock(draft, fcntl.LOCK_EX)
        assert counts(target, "sync", "s3://bucket", "down", "--delete") == (0, 0)
    assert counts(target, "sync", "down", "s3://bucket") == (0, 0)
    assert list(read_tree(folder / "down")) == [".kantele-partial-0123456789abcdef"]


def test_an_interrupted_upload_is_aborted_and_goes_on(target, folder):
    files = {"a": bytes(2 * MIB), "b": random_bytes(60 * MIB)}
    write_tree(folder / "up", files)
    for kind in ("p99_write", "avg_write"):
        target.rpc("bdev_delay_update_latency", delay_bdev_name="Disk", latency_type=kind, latency_us=10_000)
    syncer = spawn(target, "sync", "up", "s3://bucket", "-j1", "--block", "5m", "--depth", "1")
    s3 = target.s3()
    wait_until(lambda: "Uploads" in s3.list_multipart_uploads(Bucket="bucket"), "the upload")
    syncer.terminate()
    assert syncer.wait(60) == -signal.SIGTERM
    wait_until(lambda: "Uploads" not in s3.list_multipart_uploads(Bucket="bucket"), "the abort")
    assert counts(target, "sync", "up", "s3://bucket") == (1, 0)
    assert read_objects(target) == files


def test_a_file_is_flushed_before_it_replaces_another_and_all_are_at_the_end(target, folder):
    write_objects(target, {"new": b"1", "replaced": b"2"})
    write_tree(folder / "down", {"replaced": b"old"})
    trace = ["strace", "-f", "-qq", "-o", folder / "trace", "-e", "syncfs,renameat,renameat2"]
    assert spawn(target, "sync", "s3://bucket", "down", wrapper=trace, stdout=subprocess.DEVNULL).wait(60) == 0
    calls = [line.split()[1][:6] for line in (folder / "trace").read_text().splitlines()]
    assert calls == ["syncfs", "rename", "syncfs"]
