"""The stand-ins for a ConnectX and for CUDA in tests/stand_ins, and NVIDIA's libraries that run on them."""

import json
import subprocess

from .target import CACHE, PROGRAMS, ROOT

BUILT = PROGRAMS / "stand-ins"
# scripts/lib/test-tools.sh installs these two.
CUOBJECT = CACHE / "cuobject"
MULTI_STORAGE_CLIENT = CACHE / "multi-storage-client"

# Variables that give a process a NIC with DC, and a GPU too.
DC = {"LD_PRELOAD": str(BUILT / "dc.so")}
GPU = DC | {"LD_LIBRARY_PATH": str(BUILT / "cuda")}
# How the DC stand-in begins a line about a call that it has refused.
REFUSAL = "DC stand-in: refused"


def build(*goals):
    """Builds the stand-ins into BUILT, and any further goals of their Makefile."""
    folders = [f"OUT={BUILT}", f"CUOBJECT={CUOBJECT}"]
    subprocess.run(["make", "--silent", "-C", ROOT / "tests/stand_ins", *folders, "all", *goals], check=True)


def why_cuobject_is_missing():
    """The reason why NVIDIA's cuObject library cannot be used, or None if it is installed."""
    if (CUOBJECT / "installed").exists():
        return None
    note = CUOBJECT / "missing"
    return note.read_text().strip() if note.exists() else "scripts/test.sh has not installed it"


class Trace:
    """The calls that the DC stand-in has seen in the processes that were given `variables`."""

    def __init__(self, path):
        self.path = path
        self.variables = DC | {"DC_STAND_IN_TRACE": str(path)}
        path.write_text("")

    def calls(self, *names):
        """The calls so far that have one of these names."""
        # The last line may still be on its way.
        *whole_lines, _unfinished = self.path.read_text().split("\n")
        calls = [json.loads(line) for line in whole_lines]
        return [call for call in calls if call["call"] in names]
