"""A Kantele target on the server's core, with the kantele-client of the same build."""

import json
import os
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from harness import PROGRAMS, Target

from .machine import SERVER_CORE, new_folder

# One call in a target's config.
Entry = dict[str, Any]


@dataclass
class Server:
    # The harness's `Target`.
    target: Any
    # The folder that has the build's programs.
    programs: Path

    @property
    def folder(self) -> Path:
        """The working folder of the target and of its clients."""
        return Path(self.target.folder)

    @property
    def pid(self) -> int:
        return int(self.target.process.pid)

    @property
    def endpoint(self) -> str:
        return f"http://{self.target.address}"

    def rpc(self, method: str, /, **params: object) -> Any:
        return self.target.rpc(method, **params)

    def client(self, *arguments: object) -> str:
        """Runs kantele-client against this target, and returns its output."""
        has_s3 = bool(self.rpc("s3_get_listeners"))
        environment = self.target.environment() if has_s3 else None
        command = [str(self.programs / "kantele-client"), *map(str, arguments)]
        return subprocess.check_output(command, env=environment, cwd=self.folder, text=True)

    def bench_gusli(self, export: str, seconds: int, *flags: object) -> float:
        """Runs `kantele-client bench gusli`, and returns its operations a second."""
        where = ["--socket", self.target.gusli_socket, "--id", export]
        output = self.client("bench", "gusli", *where, "--seconds", seconds, "--json", *flags)
        return float(json.loads(output)["operations_per_second"])

    def bench_s3(self, bucket: str, phase: str, seconds: int, *flags: object) -> float:
        """Runs the phase "write" or "read" of `kantele-client bench s3`, and returns its bytes a second."""
        output = self.client("bench", "s3", bucket, f"--{phase}", "--seconds", seconds, "--json", *flags)
        return float(json.loads(output)[phase]["bytes_per_second"])


@contextmanager
def kantele(
    *entries: Entry,
    programs: Path = PROGRAMS,
    memory_mb: int = 4096,
    cores: tuple[int, ...] = (SERVER_CORE,),
) -> Iterator[Server]:
    """Runs a target with a reactor on each of the cores, in a new folder. Its helper threads share those cores."""
    core_mask = sum(1 << core for core in cores)
    flags = ["-s", str(memory_mb), "-m", hex(core_mask)]

    def move_to_cores() -> None:
        os.sched_setaffinity(0, cores)

    with new_folder() as folder:
        target = Target(folder, entries, flags, executable=programs / "kantele", preexec_fn=move_to_cores).start()
        try:
            yield Server(target, programs)
        finally:
            target.stop()
