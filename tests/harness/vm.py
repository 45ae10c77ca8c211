"""Running a module of tests/vm inside the VM, which has Soft-RoCE and can have an NVMe drive."""

import os
import shlex
import subprocess
import sys

from .target import PROGRAMS, ROOT


def run_in_vm(module, **settings):
    settings["KANTELE_PROGRAMS"] = str(PROGRAMS)
    machine = {"VM_MEM": "3072", "VM_TIMEOUT": "850", "VM_ENV": " ".join([*settings, "PYTEST_ADDOPTS"])}
    command = shlex.join([sys.executable, "-m", "pytest", "-p", "no:cacheprovider", "-v", f"tests/vm/{module}.py"])
    assert (
        subprocess.run([ROOT / "scripts/run-in-vm", command], cwd=ROOT, env=os.environ | machine | settings).returncode
        == 0
    )
