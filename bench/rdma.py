"""S3 over Soft-RoCE, beside perftest. This starts the VM, in which `in_vm` measures."""

import json
import os
import subprocess
import sys
from typing import Any

from harness import ROOT

from .machine import LOAD_CORE, SERVER_CORE
from .report import Report
from .results import Role, Row, Series, ours
from .settings import Settings

# The program of perftest that is the limit of each work. A GET is an RDMA WRITE by the server.
LIMITS = {"GET": "ib_write_bw", "GET, unverified": "ib_write_bw", "PUT": "ib_read_bw"}
CHECKED_GET = "GET, checked by the client"


def measure_in_vm(settings: Settings) -> Any:
    def use_both_cores() -> None:
        os.sched_setaffinity(0, {SERVER_CORE, LOAD_CORE})

    environment = os.environ | {"VM_ENV": "KANTELE_PROGRAMS PYTHONPATH", "VM_MEM": "3072", "VM_TIMEOUT": "1200"}
    command = f"{sys.executable} -m bench.in_vm {settings.seconds} {settings.repeats}"
    output = subprocess.check_output([ROOT / "scripts/run-in-vm", command], env=environment, preexec_fn=use_both_cores)
    return json.loads(output)


def run(settings: Settings, report: Report) -> None:
    measured = measure_in_vm(settings)
    for layout, rounds in measured["layouts"].items():
        prefix = f"RDMA, {layout}, 8 MiB"
        for work, program in LIMITS.items():
            limit = Series(program, rounds[program], Role.LIMIT)
            report.add(Row(f"{prefix} {work}", "MB/s", ours(*rounds[work]), [limit]))
        unchecked = Series("unchecked", rounds["GET"])
        report.add(Row(f"{prefix} {CHECKED_GET}", "MB/s", ours(*rounds[CHECKED_GET]), [unchecked]))
    slow = ours(*measured["one download"]["slow"])
    quick = Series("no latency", measured["one download"]["quick"])
    report.add(Row("RDMA, one GET of 128 MiB, drive latency 50 ms", "MB/s", slow, [quick]))
