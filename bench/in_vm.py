"""The part of the RDMA benchmark that runs inside the VM: `python -m bench.in_vm SECONDS REPEATS` prints MB/s."""

import json
import subprocess
import sys
import time
from functools import partial

from harness import call, delayed, malloc, s3_service

from .run import LOAD_CORE, MIB, SERVER_CORE, Settings, kantele, new_folder, number

# Soft-RoCE sends a few MiB in this time, as a 400 Gb/s link does while a fast SSD answers.
SLOW_DRIVE_US = 50_000


def perftest(program: str) -> float:
    command = [program, "-d", "rxe0", "-x", "1", "-F", "-s", str(8 * MIB), "-n", "24", "-t", "4", "--report_gbits"]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL):
        time.sleep(1)
        output = subprocess.check_output([*command, "192.0.2.1"], text=True)
    return number(rf"{8 * MIB}\s+24\s+[\d.]+\s+([\d.]+)", output) * 1000 / 8


def measure(settings: Settings, cores: tuple[int, ...]) -> dict[str, float]:
    entries = [malloc("Ram0", 256), *s3_service("Ram0"), call("s3_add_rdma_device", device="rxe0")]
    with new_folder() as folder, kantele(folder, *entries, memory_mb=1024, cores=cores) as target:
        target.client("mb", "bench")

        def ours(phase: str, verifies: bool = True, check: str = "off") -> float:
            target.rpc("s3_set_options", verify_rdma_reads=verifies)
            flags = ["--threads", 2, "--objects", 4, "--seconds", settings.seconds, "--no-fallback"]
            flags += ["--no-checksum", "--check", check]
            result = json.loads(target.client("bench", "s3", "bench", f"--{phase}", *flags, "--json"))
            return float(result[phase]["bytes_per_second"]) / 1e6

        measures = {
            "PUT": partial(ours, "write"),
            "GET": partial(ours, "read"),
            "GET, checked by the client": partial(ours, "read", check="all"),
            "GET, unverified": partial(ours, "read", False),
        }
        measures |= {program: partial(perftest, program) for program in ("ib_write_bw", "ib_read_bw")}
        return dict(zip(measures, settings.medians(*measures.values()), strict=True))


def one_download(settings: Settings) -> dict[str, float]:
    """One GET at a time, from a drive that is slow to answer and from one that is not."""
    entries = [*delayed("Drive", 1, mib=256), *s3_service("Drive"), call("s3_add_rdma_device", device="rxe0")]
    work = ["bench", "s3", "bench", "--threads", 1, "--objects", 1, "--size", "128m", "--block", "128m"]
    work += ["--no-fallback", "--no-checksum", "--check", "off", "--json"]
    with new_folder() as folder, kantele(folder, *entries, memory_mb=1024) as target:
        target.client("mb", "bench")
        target.client(*work, "--write")
        target.rpc("s3_set_options", verify_rdma_reads=False)

        def read(latency_us: int) -> float:
            target.delay_reads("Drive", latency_us)
            result = json.loads(target.client(*work, "--read", "--seconds", settings.seconds))
            return float(result["read"]["bytes_per_second"]) / 1e6

        slow, quick = settings.medians(partial(read, SLOW_DRIVE_US), partial(read, 1))
        return {"slow": slow, "quick": quick}


def main() -> None:
    settings = Settings(int(sys.argv[1]), int(sys.argv[2]), has_peers=False)
    layouts = {"1 reactor": (SERVER_CORE,), "2 reactors": (SERVER_CORE, LOAD_CORE)}
    by_layout = {name: measure(settings, cores) for name, cores in layouts.items()}
    print(json.dumps({"layouts": by_layout, "one download": one_download(settings)}))


main()
