#!/usr/bin/env python3
"""Runs the linked SPDK's own rpc.py, with Kantele's methods added as a plugin."""

import os
import shutil
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

SCRIPTS = Path(__file__).resolve().parent


def pkg_config_prefixes() -> list[Path]:
    """Where SPDK may be, judged by its pkg-config files, which lie two or three folders below its prefix."""
    if not shutil.which("pkg-config"):
        return []
    query = ["pkg-config", "--variable=pcfiledir", "spdk_event"]
    folder = subprocess.run(query, capture_output=True, text=True, check=False).stdout.strip()
    if not folder:
        return []
    return list(Path(folder).parents[1:3])


def spdk_prefixes() -> Iterator[Path]:
    """Where SPDK may be: the copy that the Debian package has, and then in the order in which the build looks."""
    yield SCRIPTS / "spdk"
    if named := os.environ.get("SPDK_DIR"):
        yield Path(named)
        return
    yield from pkg_config_prefixes()
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    yield cache / "kantele/spdk-20.07"


def find_spdk_script() -> Path:
    for prefix in spdk_prefixes():
        # It has the first name in a source tree, and the second once it has been installed.
        for name in ("scripts/rpc.py", "bin/spdk_rpc"):
            if (prefix / name).is_file():
                return prefix / name
    sys.exit("rpc.py: SPDK's rpc.py was not found. Run scripts/setup.sh, or set SPDK_DIR")


def main() -> None:
    script = find_spdk_script()
    arguments = sys.argv[1:]
    if arguments == ["--spdk-script"]:
        print(script)
        return
    module_folders = [str(SCRIPTS / "rpc_plugin")]
    if inherited := os.environ.get("PYTHONPATH"):
        module_folders.append(inherited)
    os.environ["PYTHONPATH"] = os.pathsep.join(module_folders)
    os.execv(sys.executable, [sys.executable, str(script), "--plugin", "kantele_rpc", *arguments])


if __name__ == "__main__":
    main()
