"""fsspec's own suite for file systems, and what it leaves out."""

import contextlib
import uuid

import fsspec
import pyarrow
import pyarrow.parquet
import pytest
from fsspec.tests import abstract
from harness import random_bytes
from harness.python import BUCKET, shared_target
from harness.target import MIB

target = shared_target()


class Fixtures(abstract.AbstractFixtures):
    @pytest.fixture
    def fs(self, target):
        return fsspec.filesystem("kantele", skip_instance_cache=True)

    @pytest.fixture
    def fs_path(self):
        return f"{BUCKET}/{uuid.uuid4().hex}"

    @pytest.fixture
    def supports_empty_directories(self):
        return False


class TestCopy(abstract.AbstractCopyTests, Fixtures):
    pass


class TestGet(abstract.AbstractGetTests, Fixtures):
    pass


class TestPut(abstract.AbstractPutTests, Fixtures):
    pass


class TestPipe(abstract.AbstractPipeTests, Fixtures):
    pass


class TestOpen(abstract.AbstractOpenTests, Fixtures):
    pass


class TestFiles(Fixtures):
    def test_a_long_file_is_written_in_parts_and_read_in_ranges(self, fs, fs_path):
        data = random_bytes(12 * MIB)
        with fs.open(fs_path, "wb", block_size=1) as file:
            for at in range(0, len(data), MIB):
                file.write(data[at : at + MIB])
            assert not fs.exists(fs_path)
        assert fs.info(fs_path)["ETag"].endswith('-3"')
        with fsspec.open(f"kantele://{fs_path}") as file:
            file.seek(-7, 2)
            assert file.read() == data[-7:]
        assert [fs.cat_file(fs_path, *cut) for cut in [(), (-3,), (5, 9), (9, 5)]] == [data, data[-3:], data[5:9], b""]

    @pytest.mark.parametrize("size", [10, 6 * MIB])
    def test_a_write_that_is_given_up_leaves_the_old_file(self, target, fs, fs_path, size):
        fs.pipe(fs_path, b"old")
        with pytest.raises(ZeroDivisionError), fs.open(fs_path, "wb", block_size=1) as file:
            file.write(bytes(size))
            file.write(bytes(1 // 0))
        with pytest.raises(ZeroDivisionError), fs.transaction:
            with fs.open(fs_path, "wb", block_size=1) as file:
                file.write(bytes(size))
            _ = 1 // 0
        assert fs.cat(fs_path) == b"old"
        assert "Uploads" not in target.s3().list_multipart_uploads(Bucket=BUCKET)

    @pytest.mark.parametrize("size", [10, 6 * MIB])
    def test_a_transaction_stores_only_whole_files(self, target, fs, fs_path, size):
        fs.pipe(fs_path, b"old")
        with fs.transaction:
            with contextlib.suppress(ZeroDivisionError), fs.open(fs_path, "wb", block_size=1) as file:
                file.write(bytes(size))
                file.write(bytes(1 // 0))
            with fs.open(f"{fs_path}-whole", "wb", block_size=1) as file:
                file.write(bytes(size))
        with pytest.raises(ZeroDivisionError), fs.transaction, fs.open(fs_path, "wb", block_size=1) as file:
            file.write(bytes(size))
            file.write(bytes(1 // 0))
        with pytest.raises(ValueError, match="still open"), fs.transaction:
            fs.open(fs_path, "wb", block_size=1).write(bytes(size))
        assert (fs.cat(fs_path), fs.cat(f"{fs_path}-whole")) == (b"old", bytes(size))
        assert "Uploads" not in target.s3().list_multipart_uploads(Bucket=BUCKET)

    def test_piping_is_part_of_a_transaction(self, fs, fs_path):
        with fs.transaction:
            fs.pipe(fs_path, b"old")
        with pytest.raises(ZeroDivisionError), fs.transaction:
            fs.write_bytes(fs_path, b"new")
            _ = 1 // 0
        assert fs.cat(fs_path) == b"old"

    @pytest.mark.parametrize("compression", ["gzip", "bz2", "xz", "zip", "infer"])
    @pytest.mark.parametrize(("mode", "data"), [("b", b"words"), ("t", "words")])
    def test_closing_a_compressed_file_stores_it_or_says_why_not(self, fs, fs_path, compression, mode, data):
        with fs.transaction, fs.open(fs_path, f"w{mode}", compression=compression) as file:
            file.write(data)
        with fs.open(fs_path, f"r{mode}", compression=compression) as file:
            assert file.read() == data
        with pytest.raises(FileNotFoundError), fs.open("nowhere/file", f"w{mode}", compression=compression) as file:
            file.write(data)

    def test_an_open_file_never_mixes_two_versions(self, fs, fs_path):
        fs.pipe(fs_path, b"first")
        with fs.open(fs_path) as file:
            fs.pipe(fs_path, b"other")
            with pytest.raises(Exception, match="PreconditionFailed"):
                file.read()

    def test_buckets_and_folders_come_and_go(self, fs):
        fs.mkdir("made")
        fs.pipe({"made/a/b": b"1", "made/c": b"2"})
        fs.mv("made/c", "made/a/c")
        assert fs.ls("made", detail=False) == ["made/a"]
        assert fs.find("made") == ["made/a/b", "made/a/c"]
        assert fs.modified("made/a/b").year >= 2025
        fs.rm("made", recursive=True)
        assert fs.ls("", detail=False) == [BUCKET]

    def test_a_folder_is_no_file(self, fs, fs_path):
        fs.pipe(f"{fs_path}/file", b"1")
        for call in (fs.open, fs.rm):
            with pytest.raises(IsADirectoryError):
                call(fs_path)
            with pytest.raises(FileNotFoundError):
                call(f"{fs_path}/other")

    def test_a_failure_is_not_taken_for_an_empty_folder(self, target, fs_path):
        fs = fsspec.filesystem("kantele", access_key="main", secret_key="wrong")
        for call in (fs.find, fs.du, fs.isfile, fs.isdir, fs.exists, lambda path: fs.glob(f"{path}/*")):
            with pytest.raises(PermissionError):
                call(fs_path)

    def test_arrow_reads_what_it_has_written(self, fs, fs_path):
        table = pyarrow.table({"number": range(1000)})
        pyarrow.parquet.write_table(table, fs_path, filesystem=fs)
        assert pyarrow.parquet.read_table(fs_path, filesystem=fs) == table
