"""Running modules of tests/vm inside the VM, which has Soft-RoCE and can have an NVMe drive."""

import os
import shlex
import subprocess
import sys

from .target import PROGRAMS, ROOT


def run_in_vm(*modules, inside=None, **settings):
    """Runs these modules of tests/vm, which must pass.

    `settings` are variables for both the VM and the tests. `inside` has variables for the tests alone.
    """
    settings["KANTELE_PROGRAMS"] = str(PROGRAMS)
    passed_names = [*settings, "PYTEST_ADDOPTS", "XDG_CACHE_HOME"]
    machine = {"VM_MEM": "3072", "VM_TIMEOUT": "850", "VM_ENV": " ".join(passed_names)}

    variables = [f"{name}={value}" for name, value in (inside or {}).items()]
    files = [f"tests/vm/{module}.py" for module in modules]
    command = shlex.join(["env", *variables, sys.executable, "-m", "pytest", "-p", "no:cacheprovider", "-v", *files])
    finished = subprocess.run([ROOT / "scripts/run-in-vm", command], cwd=ROOT, env=os.environ | machine | settings)
    assert finished.returncode == 0
