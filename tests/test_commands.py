"""ls, du, cp, mv, rm and rb of kantele-client, checked against boto3."""

import os
import pty
import re
import signal
import subprocess

import pytest
from harness import call, malloc, random_bytes, s3_service, wait_until
from harness.commands import counts, json_lines, read_objects, read_tree, spawn, write_objects, write_tree
from harness.target import MIB

FILES = {
    "empty": b"",
    "é +%?&.txt": b"text",
    "deep/er/small.txt": random_bytes(8191),
    "deep/edge": random_bytes(MIB),
    "deep/large": random_bytes(17 * MIB + 1),
}


@pytest.fixture
def target(launch):
    target = launch(malloc("Ram0", 256), *s3_service("Ram0"), call("s3_add_shm_listener", socket="s3.sock"))
    target.client("mb", "s3://bucket")
    return target


def test_ls_and_du_print_what_aws_s3_does(target):
    write_objects(target, {"a/b/c": b"12345", "a/bb": b"1" * 2048, "a/x\n\x1b[2J": b"", "top": b"1"})
    time = r"\d{4}-\d\d-\d\d \d\d:\d\d:\d\d"
    assert re.fullmatch(f"{time} bucket\n", target.client("ls"))
    assert re.fullmatch(f" {{27}}PRE a/\n{time} {{10}}1 top\n", target.client("ls", "s3://bucket"))
    assert re.fullmatch(f" {{27}}PRE b/\n{time}   2.00 KiB bb\n", target.client("ls", "s3://bucket/a/b", "-H"))
    whole = target.client("ls", "--recursive", "--summarize", "s3://bucket/a/")
    assert whole.endswith(" a/x\\n\\u{1b}[2J\n\nTotal Objects: 3\n   Total Size: 2053\n")
    assert [line["key"] for line in json_lines(target, "ls", "-r", "bucket/a/x")] == ["a/x\n\x1b[2J"]
    assert "no key starts with s3://bucket/none" in target.client("ls", "s3://bucket/none", status=1)
    assert "cannot list s3://missing/" in target.client("ls", "s3://missing", status=1)
    assert target.client("du") == "2054\t4 objects\ts3://bucket/\n"
    assert json_lines(target, "du", "s3://bucket/a/b") == [{"prefix": "s3://bucket/a/b", "objects": 2, "bytes": 2053}]


@pytest.mark.parametrize("transport", ["shm", "http"])
def test_a_folder_goes_up_across_and_down(target, folder, transport):
    write_tree(folder / "up", FILES)
    target.client("mb", "other")
    flags = ["--transport", transport, "--no-fallback"]
    output = target.client("cp", "-r", "up", "s3://bucket/prefix", *flags)
    assert "upload: up/deep/edge to s3://bucket/prefix/deep/edge\n" in output
    assert f"copied 5 files, 18.01 MiB by {transport}" in output
    assert read_objects(target, "prefix/") == FILES

    write_objects(target, {"prefix/marker/": b"", "prefix-neighbour": b"x"})
    target.client("cp", "--recursive", "s3://bucket/prefix", "s3://other")
    assert read_objects(target, bucket="other") == FILES | {"marker/": b""}
    for _ in ("new files", "replaced files"):
        assert counts(target, "cp", "-r", "s3://other", "down/new", *flags) == (5, 0)
        assert read_tree(folder / "down/new") == FILES


def test_small_files_go_in_batches_and_listings_in_pages(target, folder):
    files = {f"{number % 7}/{number}": random_bytes(number % 50, number) for number in range(2100)}
    write_tree(folder / "up", files)
    target.client("cp", "-r", "up", "s3://bucket")
    target.client("cp", "-r", "s3://bucket", "down")
    assert read_tree(folder / "down") == files
    assert len(target.client("ls", "-r", "s3://bucket").splitlines()) == 2100
    assert counts(target, "rm", "-r", "s3://bucket") == (0, 2100)
    requests = target.rpc("s3_get_stats")["operations"]
    assert [requests[name]["requests"] for name in ("BatchPut", "BatchGet", "BatchDelete")] == [9, 9, 9]
    assert "PutObject" not in requests


def test_several_sources_each_keep_their_name(target, folder):
    write_tree(folder, {"one": b"1", "sub/two": b"2", "sub/one": b"3"})
    target.client("cp", "-r", "one", "sub", "s3://bucket/into")
    assert read_objects(target, "into/") == {"one": b"1", "sub/one": b"3", "sub/two": b"2"}
    target.client("cp", "-r", "s3://bucket/into/one", "s3://bucket/into/sub", "down")
    assert read_tree(folder / "down") == read_objects(target, "into/")
    assert 'two sources have the name "one"' in target.client("mv", "one", "sub/one", "s3://bucket/", status=1)
    assert "overlaps" in target.client("mv", "s3://bucket/into/one", "s3://bucket/x", "s3://bucket/into", status=1)

    errors = target.client("cp", "missing", "sub", "one", "s3://bucket/some/", status=1)
    assert "missing to s3://bucket/some/missing: cannot read it" in errors
    assert "it is a folder; add -r" in errors and "2 of 3 failed" in errors
    assert read_objects(target, "some/") == {"one": b"1"}


def test_the_last_matching_pattern_decides_and_a_dry_run_does_nothing(target, folder):
    write_tree(folder / "up", FILES)
    only_texts = ["--exclude", "*", "--include", "*.txt", "--exclude", "é*"]
    planned = target.client("mv", "-r", "up", "s3://bucket", *only_texts, "--dry-run")
    assert planned == "(dryrun) move: up/deep/er/small.txt to s3://bucket/deep/er/small.txt\n"
    assert read_objects(target) == {} and read_tree(folder / "up") == FILES
    assert "starts below the folder" in target.client("sync", "up", "s3://bucket", "--exclude", folder / "*", status=2)

    assert target.client("cp", "-r", "up", "s3://bucket", "--quiet") == ""
    for command in (["rm", "-r", "s3://bucket"], ["rb", "--force", "bucket"], ["sync", "s3://bucket", "down"]):
        assert target.client(*command, "--dryrun").count("(dryrun) ") >= 5
    assert read_objects(target) == FILES and not (folder / "down").exists()
    assert counts(target, "rm", "-r", "s3://bucket", *only_texts) == (0, 1)


@pytest.mark.parametrize("command", [["cp", "-r"], ["sync"], ["mv", "-r"]])
def test_no_key_writes_outside_the_destination(target, folder, command):
    write_tree(folder, {"work/outside/kept": b"kept"})
    down = folder / "work/down"
    down.mkdir()
    (down / "link").symlink_to("../outside")
    (down / "file-link").symlink_to("../outside/kept")
    names = ["../x", "a/../../x", f"{folder}/work/x", "a//b", "./c", "..", "link/x"]
    refused = dict.fromkeys(names, b"bad") | {"../large": bytes(MIB + 1), "link/large": bytes(MIB + 1)}
    write_objects(target, {f"p/{name}": data for name, data in (refused | {"fine": b"1", "file-link": b"2"}).items()})

    errors = target.client(*command, "s3://bucket/p", down, status=1)
    assert "s3://bucket/p/../x to" in errors and "9 of 11 failed" in errors
    assert read_tree(folder / "work") == {"outside/kept": b"kept", "down/fine": b"1", "down/file-link": b"2"}
    assert read_objects(target, "p/").items() >= refused.items()
    assert "has no name that can be used" in target.client("cp", "s3://bucket/p/..", down, status=1)


def test_mv_removes_each_source_once_it_has_been_copied(target, folder):
    write_tree(folder / "up", FILES)
    assert "moved 5 files" in target.client("mv", "-r", "up", "s3://bucket/a")
    target.client("mv", "-r", "s3://bucket/a", "s3://bucket/b")
    target.client("mv", "s3://bucket/b/empty", "s3://bucket/b/renamed")
    assert "are the same" in target.client("mv", "s3://bucket/b/renamed", "s3://bucket/b/", status=1)
    target.client("mv", "s3://bucket/b/renamed", "down/empty")
    target.client("mv", "-r", "s3://bucket/b", "down")
    assert (read_tree(folder / "up"), read_objects(target), read_tree(folder / "down")) == ({}, {}, FILES)

    target.rpc_py("s3_set_bucket", "bucket", "--quota-bytes", "1.5Mi").check_returncode()
    assert target.rpc("s3_get_buckets")[0]["quota_bytes"] == 3 * MIB // 2
    assert "QuotaExceeded" in target.client("mv", "-r", "down", "s3://bucket", status=1)
    assert "deep/large" in read_tree(folder / "down")
    assert read_tree(folder / "down") | read_objects(target) == FILES


def test_mv_reaches_nothing_outside_its_source_and_no_place_that_forgets(target, folder):
    write_tree(folder, {"outside/file": b"1", "up/file": b"2"})
    (folder / "up/folder-link").symlink_to("../outside")
    (folder / "up/file-link").symlink_to("../outside/file")
    target.rpc("s3_set_bucket", bucket="cache", owner="main", cache=True)
    assert "is a cache" in target.client("mv", "-r", "up", "s3://cache", status=1)
    assert "a symbolic link to a folder" in target.client("mv", "-r", "up", "s3://bucket", status=1)
    assert "is a device" in target.client("mv", "s3://bucket/file", "/dev/null", status=1)
    assert read_objects(target) == {"file": b"2", "file-link": b"1"}
    assert read_tree(folder / "outside") == {"file": b"1"}


def test_mv_keeps_a_source_that_changes_meanwhile(target, folder):
    """strace holds the client at a system call that lies between the copy and the removal."""

    def held_at(system_call, *arguments):
        trace = folder / system_call
        hold = ["strace", "-f", "-o", trace, "-e", system_call, "-e", f"inject={system_call}:delay_enter=700ms:when=1"]
        mover = spawn(target, "mv", *arguments, wrapper=hold, stderr=subprocess.PIPE, text=True)
        wait_until(lambda: trace.exists() and f"{system_call}(" in trace.read_text(), system_call)
        return mover

    write_objects(target, {"key": b"old"})
    mover = held_at("syncfs", "-r", "s3://bucket", "down")
    write_objects(target, {"key": b"new"})
    assert "412" in mover.communicate()[1]
    assert read_objects(target) == {"key": b"new"}

    mover = held_at("memfd_create", "-r", "down", "s3://bucket/up")
    (folder / "down/key").write_bytes(b"NEW")
    assert "has changed" in mover.communicate()[1]
    assert read_tree(folder / "down") == {"key": b"NEW"}


def test_prefixes_that_overlap_lose_nothing(target):
    write_objects(target, {"a/x": b"1", "a/a/x": b"2", "y": b"3"})
    for _ in range(2):
        assert counts(target, "cp", "-r", "s3://bucket", "s3://bucket/backup") == (3, 0)
    target.client("rm", "-r", "s3://bucket/backup")
    assert "lies inside the source" in target.client("mv", "-r", "s3://bucket/a", "s3://bucket", status=1)
    assert read_objects(target) == {"x": b"1", "a/a/x": b"2", "y": b"3"}


@pytest.mark.parametrize("size", [0, 5, 5 * MIB, 11 * MIB + 1])
def test_pipes_go_both_ways(target, size):
    data = random_bytes(size)
    writer = spawn(target, "cp", "-", "s3://bucket/piped", "--block", "5Mi", stdin=subprocess.PIPE)
    writer.communicate(data)
    assert writer.returncode == 0 and read_objects(target) == {"piped": data}
    for destination in ("-", "/dev/stdout"):
        sources = ["s3://bucket/piped"] * 2
        reader = spawn(target, "cp", *sources, destination, "--block", "2.5M", stdout=subprocess.PIPE)
        assert reader.communicate()[0] == data * 2 and reader.returncode == 0


def test_a_pipe_that_is_cut_stores_nothing_and_says_nothing(target):
    writer = spawn(target, "cp", "-", "s3://bucket/cut", "--block", "5m", stdin=subprocess.PIPE)
    writer.stdin.write(bytes(12 * MIB))
    wait_until(lambda: "Uploads" in target.s3().list_multipart_uploads(Bucket="bucket"), "the upload")
    writer.send_signal(signal.SIGINT)
    writer.stdin.close()
    assert writer.wait(60) == -signal.SIGINT
    assert read_objects(target) == {} and "Uploads" not in target.s3().list_multipart_uploads(Bucket="bucket")

    write_objects(target, {"large": bytes(MIB)})
    reader = spawn(target, "cp", "s3://bucket/large", "-", stdout=subprocess.PIPE, stderr=subprocess.PIPE)
    reader.stdout.close()
    assert (reader.wait(60), reader.stderr.read()) == (-signal.SIGPIPE, b"")
    assert "s3://bucket/missing: the server answered 404" in target.client("cp", "s3://bucket/missing", "-", status=1)


def test_rm_and_rb_take_only_what_they_are_given(target):
    write_objects(target, dict.fromkeys(["a", "b", "dir", "dir/", "dir/x", "dir2/x"], b""))
    assert target.client("rm", "s3://bucket/a", "s3://bucket/b").startswith("delete: s3://bucket/a\n")
    assert counts(target, "rm", "-r", "s3://bucket/dir") == (0, 2)
    assert "add -r" in target.client("rm", "s3://bucket", status=1)
    assert "is not s3://" in target.client("rm", "-r", "bucket", status=1)
    assert "more than a bucket" in target.client("rb", "--force", "s3://bucket/dir2", status=1)
    assert "BucketNotEmpty" in target.client("rb", "s3://bucket", status=1)
    assert set(read_objects(target)) == {"dir", "dir2/x"}
    target.s3().create_multipart_upload(Bucket="bucket", Key="unfinished")
    assert target.client("rb", "s3://bucket", "--force").endswith("remove_bucket: s3://bucket/\n")
    assert target.client("ls") == ""


def test_an_error_that_every_file_would_meet_is_said_once(target, folder):
    write_tree(folder / "up", {f"{number}": bytes(MIB + 1) for number in range(20)})
    (line,) = target.client("cp", "-r", "up", "s3://missing", status=1).splitlines()
    assert "NoSuchBucket" in line
    write_tree(folder / "small", {f"{number}": bytes(1000) for number in range(600)})
    target.rpc("s3_set_bucket", bucket="bucket", quota_bytes=100_000)
    (line,) = target.client("cp", "-r", "small", "s3://bucket", status=1).splitlines()
    assert "QuotaExceeded" in line


@pytest.mark.skipif(os.getuid() != 0, reason="mounting needs root")
def test_a_full_disk_ends_the_job(target, folder):
    write_objects(target, {f"{number}": bytes(100_000) for number in range(20)})
    (folder / "down").mkdir()
    small_disk = ["unshare", "--mount", "sh", "-c", 'mount -t tmpfs -o size=1m none down && exec "$@"', "sh"]
    copier = spawn(target, "cp", "-r", "s3://bucket", "down", wrapper=small_disk, stderr=subprocess.PIPE, text=True)
    (line,) = copier.communicate()[1].splitlines()
    assert "No space left" in line


def test_a_terminal_shows_one_bar_for_the_whole_job(target, folder):
    write_tree(folder / "up", FILES)
    ours, theirs = pty.openpty()
    copier = spawn(target, "cp", "-r", "up", "s3://bucket", stderr=theirs, env=target.environment() | {"TERM": "xterm"})
    assert copier.wait(60) == 0
    assert b"18.01 MiB/18.01 MiB" in os.read(ours, MIB)
