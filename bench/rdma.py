"""S3 over Soft-RoCE, beside perftest. This starts the VM, in which `in_vm` measures."""

import json
import os
import subprocess
import sys
from typing import Any

from harness import ROOT

from .machine import LOAD_CORE, SERVER_CORE
from .report import Report, Row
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
    for layout, figures in measured["layouts"].items():
        prefix = f"RDMA, {layout}, 8 MiB"
        for work, limit in LIMITS.items():
            report.add(Row(f"{prefix} {work}", figures[work], "MB/s", limit, figures[limit], target=0.8))
        report.add(Row(f"{prefix} {CHECKED_GET}", figures[CHECKED_GET], "MB/s", "unchecked", figures["GET"]))
    slow = measured["one download"]["slow"]
    quick = measured["one download"]["quick"]
    report.add(Row("RDMA, one GET of 128 MiB, drive latency 50 ms", slow, "MB/s", "no latency", quick, target=0.8))
