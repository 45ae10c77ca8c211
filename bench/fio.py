"""fio on a file, as the limit for a target on that file."""

import json
import os
import subprocess
from dataclasses import dataclass
from pathlib import Path

from .machine import MIB, move_to_server_core
from .results import Role
from .turns import Contestant

# The same way to the file as the aio bdev's, and no bookkeeping that would slow fio down.
COMMON_FLAGS = "--name=bench --ioengine=libaio --direct=1 --norandommap --randrepeat=0 --gtod_reduce=1"
# The requests for one system call. Single ones are slower, and so is the whole depth.
BATCH_MAX = 16


@dataclass(frozen=True)
class Span:
    """A part of a file."""

    path: Path
    mib: int
    start_mib: int = 0

    def run_fio(self, flags: str) -> float:
        """Runs fio on the server's core, and returns its operations a second."""
        flags += f" {COMMON_FLAGS} --offset={self.start_mib}m --size={self.mib}m --output-format=json"
        command = ["fio", f"--filename={self.path}", *flags.split()]
        (job,) = json.loads(subprocess.check_output(command, preexec_fn=move_to_server_core))["jobs"]
        return float(job["read"]["iops"] + job["write"]["iops"])

    def write_fully(self, is_blank: bool = False) -> None:
        """Ends the file with this span, and writes random bytes or zeros there. A hole is read without the disk."""
        # fio would replace a file that is too short.
        self.path.touch()
        os.truncate(self.path, (self.start_mib + self.mib) * MIB)
        contents = "--zero_buffers" if is_blank else "--refill_buffers"
        self.run_fio(f"--rw=write --bs={MIB} --iodepth=8 --end_fsync=1 {contents}")


@dataclass(frozen=True)
class FioWork:
    """Requests at random places of a span."""

    span: Span
    request_bytes: int
    depth: int
    seconds: int
    # What one request counts for in the row's unit.
    request_worth: float

    def contestant(self, name: str, flags: str, batch: int = BATCH_MAX) -> Contestant[float]:
        batch = min(batch, self.depth)
        flags += f" --bs={self.request_bytes} --iodepth={self.depth} --time_based --runtime={self.seconds}"
        flags += f" --iodepth_batch_submit={batch} --iodepth_batch_complete_max={batch}"
        return Contestant(name, lambda: self.span.run_fio(flags) * self.request_worth, role=Role.LIMIT)

    def reads(self) -> Contestant[float]:
        return self.contestant("fio", "--rw=randread")

    def durable_writes(self) -> list[Contestant[float]]:
        """Both ways of having no more than `depth` writes that are not yet durable. Disks differ in which is faster."""
        whole_batches = f"--iodepth_batch_complete_min={self.depth} --fdatasync={self.depth}"
        return [
            self.contestant("fio, O_DSYNC", "--rw=randwrite --sync=dsync"),
            self.contestant("fio, fdatasync", f"--rw=randwrite {whole_batches}", batch=self.depth),
        ]
