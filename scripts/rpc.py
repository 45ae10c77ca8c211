#!/usr/bin/env python3
"""Runs the linked SPDK's own rpc.py, with Kantele's methods added as a plugin."""

import os
import shutil
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path


def spdk_prefixes() -> Iterator[Path]:
    """The copy that the Debian package has, and then in the order in which the build looks for SPDK."""
    yield Path(__file__).resolve().parent / "spdk"
    if named := os.environ.get("SPDK_DIR"):
        yield Path(named)
        return
    if shutil.which("pkg-config"):
        query = ["pkg-config", "--variable=pcfiledir", "spdk_event"]
        if folder := subprocess.run(query, capture_output=True, text=True, check=False).stdout.strip():
            yield from Path(folder).parents[1:3]
    yield Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "kantele/spdk-20.07"


def main() -> None:
    scripts = (prefix / name for prefix in spdk_prefixes() for name in ("scripts/rpc.py", "bin/spdk_rpc"))
    script = next((script for script in scripts if script.is_file()), None)
    if script is None:
        sys.exit("rpc.py: SPDK's rpc.py was not found. Run scripts/setup.sh, or set SPDK_DIR")
    if sys.argv[1:] == ["--spdk-script"]:
        sys.exit(print(script))
    paths = [str(Path(__file__).resolve().parent / "rpc_plugin"), os.environ.get("PYTHONPATH", "")]
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
    os.execv(sys.executable, [sys.executable, str(script), "--plugin", "kantele_rpc", *sys.argv[1:]])


if __name__ == "__main__":
    main()
