"""A target in a cgroup of the VM's own, so that the machine which runs the tests keeps its cgroups as they are."""

import subprocess
from pathlib import Path

from harness import malloc, s3_service

LIMIT_MIB = 1536


def test_the_default_limit_of_the_index_follows_the_cgroup(launch):
    root = Path("/sys/fs/cgroup")
    subprocess.run(["mount", "-t", "cgroup2", "none", root], check=True)
    (root / "cgroup.subtree_control").write_text("+memory")
    group = root / "target"
    group.mkdir()
    (group / "memory.max").write_text(f"{LIMIT_MIB}M")

    def join_group():
        (group / "cgroup.procs").write_text("0")

    target = launch(malloc("Ram"), *s3_service("Ram"), preexec_fn=join_group)
    assert target.rpc("s3_get_store")["index_memory_mib"] == LIMIT_MIB // 8
