"""fio, with the engine in client/gusli/fio."""

import json
import os
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest
from harness import PROGRAMS, ROOT, aio, call, delayed, export, malloc, wait_until
from harness.gusli import counts, sessions
from harness.target import CACHE, MIB

VERIFY = ("--verify=crc32c", "--verify_state_save=0", "--verify_fatal=1")
FOREVER = ("--rw=randread", "--iodepth=8", "--time_based", "--runtime=100", "--rate_iops=2000")


def build_engine(path, *flags):
    command = [ROOT / "scripts/build-fio-engine.sh", "--library", PROGRAMS / "libkantele_gusli.a", "--output", path]
    return subprocess.run([*command, *flags], env=os.environ | {"CFLAGS": "-Werror"}, capture_output=True, text=True)


class Fio:
    """Runs fio in a target's folder."""

    def __init__(self, engine, folder):
        self.engine = engine
        self.folder = folder

    def run(self, *arguments, **variables):
        """The exit status, the jobs' results and the messages."""
        report = self.folder / "report.json"
        command = ["fio", "--output-format=json", f"--output={report}", *arguments]
        done = subprocess.run(
            command, cwd=self.folder, env=os.environ | variables, capture_output=True, text=True, timeout=120
        )
        # fio puts some of its messages ahead of the JSON.
        notes, brace, rest = report.read_text().partition("{")
        jobs = json.loads(brace + rest)["jobs"] if brace else []
        return done.returncode, jobs, notes + done.stderr

    def run_job(self, *options, files="11", socket="gusli.sock", **variables):
        where = [f"--filename={files}", *([f"--gusli_socket={socket}"] if socket else [])]
        return self.run("--name=job", f"--ioengine=external:{self.engine}", *where, *options, **variables)

    def passes(self, *options, **settings):
        """The results of a job that must succeed, with its clones."""
        status, jobs, messages = self.run_job(*options, **settings)
        assert status == 0, messages
        return jobs

    def fails(self, *options, **settings):
        """The messages of a job that must fail, and not crash."""
        status, _jobs, messages = self.run_job(*options, **settings)
        assert status > 0, messages
        assert "signal" not in messages
        return messages


@pytest.fixture(scope="module")
def engine(tmp_path_factory):
    path = tmp_path_factory.mktemp("fio") / "kantele.so"
    built = build_engine(path)
    assert built.returncode == 0, built.stderr
    return path


@pytest.fixture
def fio(engine, folder):
    return Fio(engine, folder)


def test_the_example_job_covers_the_export_with_no_copy(launch, fio):
    target = launch(malloc("Ram", 16), export("Ram"))
    example = ROOT / "client/gusli/fio/example.fio"
    status, (fill, reads), messages = fio.run(example, ENGINE=str(fio.engine), SOCKET="gusli.sock", EXPORT="11")
    assert status == 0, messages
    assert fill["write"]["io_bytes"] == fill["read"]["io_bytes"] == reads["read"]["io_bytes"] == 16 * MIB
    served = counts(target)
    assert (served["written_bytes"], served["read_bytes"]) == (16 * MIB, 32 * MIB)
    assert (served["direct_bytes"], served["bounced_bytes"]) == (48 * MIB, 0)


@pytest.mark.parametrize("workers", [[], ["--thread"], ["--create_serialize=0", "--verify_async=2"]])
def test_several_jobs_verify_several_exports(launch, fio, folder, workers):
    second = [malloc("Small", 8, block_size=512), export("Small", id="12")]
    target = launch(malloc("Ram", 8), export("Ram"), *second)
    (folder / "11").write_text("a local file")
    halves = ["--numjobs=2", "--offset_increment=4m", "--size=8m"]
    # Deeper than a ring.
    depth = ["--iodepth=600", "--iodepth_batch=16", "--iodepth_batch_complete_max=100"]
    jobs = fio.passes("--rw=randwrite", "--unlink=1", *VERIFY, *halves, *depth, *workers, files="11:12")
    assert [job["read"]["io_bytes"] for job in jobs] == [8 * MIB, 8 * MIB]
    for id in ("11", "12"):
        assert (counts(target, id)["written_bytes"], counts(target, id)["read_bytes"]) == (8 * MIB, 8 * MIB)
    assert (folder / "11").exists()
    wait_until(lambda: not sessions(target), "the sessions' end")


def test_verify_catches_a_corrupted_block(launch, fio, folder):
    launch(aio(folder, "Disk", 4), export("Disk", write_back=True))
    job = ["--rw=write", "--bs=64k", "--iodepth=8", *VERIFY]
    fio.passes(*job, "--end_fsync=1")
    fio.passes(*job, "--verify_only")
    with (folder / "Disk.img").open("r+b") as disk:
        disk.seek(MIB + 1000)
        disk.write(b"rotten")
    assert f"verify failed at file 11 offset {MIB}" in fio.fails(*job, "--verify_only")


def test_the_whole_depth_reaches_the_target_and_outlasts_its_restart(launch, fio):
    target = launch(*delayed("Slow", 1, mib=4), export("Slow"))
    target.delay_reads("Slow", 60_000_000)
    with ThreadPoolExecutor() as pool:
        running = pool.submit(fio.passes, "--rw=randread", "--bs=64k", "--iodepth=32")
        # The delay comes after the read of the bdev beneath.
        wait_until(lambda: target.iostat("SlowBase")["num_read_ops"] == 32, "the first reads", 20)
        assert target.iostat("Slow")["num_read_ops"] == 0
        target.kill()
        target.start()
        (job,) = running.result()
    assert job["read"]["io_bytes"] == counts(target)["read_bytes"] == 4 * MIB


def test_trim_zeroes_its_range(launch, fio):
    launch(malloc("Ram", 4), export("Ram"))
    fio.passes("--rw=write", "--bs=1m", "--buffer_pattern=0xab")
    (job,) = fio.passes("--rw=randtrim", "--bs=64k", "--iodepth=4", "--offset=1m")
    assert job["trim"]["io_bytes"] == 3 * MIB
    reads = ["--rw=read", "--bs=64k", "--verify=pattern"]
    fio.passes(*reads, "--verify_pattern=0xab", "--size=1m")
    fio.passes(*reads, "--verify_pattern=0x00", "--offset=1m")


@pytest.mark.parametrize("option", ["--fsync=4", "--fdatasync=4", "--end_fsync=1"])
def test_a_sync_is_a_flush_whose_failure_fails_the_job(launch, fio, option):
    target = launch(malloc("Ram", 1), call("bdev_error_create", base_name="Ram"), export("EE_Ram", write_back=True))
    job = ["--rw=write", "--iodepth=4"]
    fio.passes(*job, option)
    target.rpc("bdev_error_inject_error", name="EE_Ram", io_type="flush", error_type="failure", num=1)
    fio.passes(*job)
    assert 'cannot flush the export "11": the device failed' in fio.fails(*job, option)


def test_mistakes_are_named(launch, fio):
    vast = [call("bdev_null_create", name="Null", num_blocks=MIB, block_size=4096), export("Null", id="vast")]
    launch(malloc("Ram", 1), export("Ram"), export("Ram", id="locked", cookie="sesame", read_only=True), *vast)
    assert "set gusli_socket" in fio.fails(socket=None)
    assert "absent.sock: No such file" in fio.fails(socket="absent.sock")
    assert "Connection refused" in fio.fails(socket="target.json")
    assert '"12" (filename) at gusli.sock: the server closed the connection: it has no such' in fio.fails(files="12")
    assert "1 to 16 bytes" in fio.fails(files="x" * 17)
    assert "white space" in fio.fails("--gusli_cookie=open sesame")
    assert "bs is 512 bytes, which is no multiple of the export's block size, 4096" in fio.fails("--bs=512")
    assert "blockalign is 512" in fio.fails("--rw=randread", "--blockalign=512")
    assert "offset is 100" in fio.fails("--offset=100")
    assert "offload" in fio.fails("--io_submit_mode=offload")
    for option in ("iomem=mmap", "fsync_on_close=1", "pre_read=1"):
        assert f"kantele: {option.split('=')[0]}" in fio.fails(f"--{option}")
    beyond_the_address_space = ["--rw=write", "--bs=1g", "--iodepth=200000"]
    assert "of shared memory" in fio.fails(*beyond_the_address_space, files="vast")
    assert "cookie" in fio.fails(files="locked")
    fio.passes(files="locked", KANTELE_GUSLI_COOKIE="sesame")
    assert "read-only" in fio.fails("--rw=write", "--iodepth=8", "--gusli_cookie=sesame", files="locked")


def test_a_target_that_stays_away_fails_the_job(launch, fio):
    target = launch(malloc("Ram", 4), export("Ram"))
    with ThreadPoolExecutor() as pool:
        running = pool.submit(fio.fails, *FOREVER, "--gusli_reconnect_timeout=200ms")
        wait_until(lambda: counts(target)["reads"], "the first read")
        target.kill()
        assert "has been away for longer" in running.result()


def test_a_frozen_target_ends_even_a_job_that_goes_on_after_errors(launch, fio):
    target = launch(malloc("Ram", 4), export("Ram"))
    with ThreadPoolExecutor() as pool:
        running = pool.submit(fio.run_job, *FOREVER, "--gusli_request_timeout=1", "--continue_on_error=all")
        wait_until(lambda: counts(target)["reads"], "the first read")
        with target.frozen():
            status, _jobs, messages = running.result()
    assert status > 0
    assert "timed out" in messages


def test_an_engine_for_another_fio_is_refused(engine, folder):
    version = subprocess.check_output(["dpkg-query", "-W", "-f", "${source:Version}", "fio"], text=True)
    source = folder / "source"
    source.mkdir()
    for entry in (CACHE / f"fio-{version}").iterdir():
        if entry.name != "FIO-VERSION-FILE":
            (source / entry.name).symlink_to(entry)
    other = folder / "other.so"
    assert "has no FIO-VERSION-FILE" in build_engine(other, "--source", source).stderr
    (source / "FIO-VERSION-FILE").write_text("FIO_VERSION = fio-0.1\n")
    assert build_engine(other, "--source", source).returncode == 0
    assert "this engine was built for fio-0.1" in Fio(other, folder).fails(socket=None)
