"""Running kantele-load, whose source is in bench/load."""

import json
import subprocess
from typing import Any

from harness import PROGRAMS

LOAD_PROGRAM = str(PROGRAMS / "kantele-load")


def run_load(*arguments: object) -> Any:
    """Returns the program's figures. A wrong answer from the server raises an error."""
    return json.loads(subprocess.check_output([LOAD_PROGRAM, *map(str, arguments)]))


def samples(figures: Any) -> list[float]:
    """Every latency of a run with --samples, in microseconds."""
    return list(figures["latency_us"]["samples"])
