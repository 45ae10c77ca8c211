"""The part of the RDMA benchmark that runs inside the VM: `python -m bench.in_vm SECONDS REPEATS` prints MB/s."""

import json
import subprocess
import sys
import time
from contextlib import ExitStack
from functools import partial

from harness import call, delayed, malloc, s3_service

from .machine import KIB, LOAD_CORE, SERVER_CORE, find_number
from .server import kantele
from .settings import Measure, Settings

DEVICE = "rxe0"
# The VM's own address on that device.
ADDRESS = "192.0.2.1"
RDMA_SERVICE = call("s3_add_rdma_device", device=DEVICE)
BUCKET = "bench"
# Each thread of the load has one transfer at a time, and so one connection.
CONNECTIONS = 2
# What the target posts at once, and how many of those it has in flight on a connection.
MESSAGE_BYTES = 256 * KIB
MESSAGES_IN_FLIGHT = 16
PERFTEST_PORT = 18515
# Soft-RoCE sends a few MiB in this time, as a 400 Gb/s link does while a fast SSD answers.
SLOW_DRIVE_US = 50_000
QUICK_DRIVE_US = 1


def perftest(program: str, processes: int, seconds: int) -> float:
    """Runs one of perftest's programs, and returns its MB/s.

    Soft-RoCE works on the core that posts. So the connections are dealt out to as many processes as there are reactors.
    """
    flags = f"-d {DEVICE} -x 1 -F --report_gbits -s {MESSAGE_BYTES} -t {MESSAGES_IN_FLIGHT} -Q 1"
    # It leaves a margin of 1 s at each end unmeasured.
    flags += f" -q {CONNECTIONS // processes} -D {seconds + 2} -f 1"
    commands = [f"{program} {flags} -p {PERFTEST_PORT + index}".split() for index in range(processes)]
    with ExitStack() as stack:
        for command in commands:
            stack.enter_context(subprocess.Popen(command, stdout=subprocess.DEVNULL))
        # The first ends need a moment before they listen.
        time.sleep(processes)
        senders = [subprocess.Popen([*command, ADDRESS], stdout=subprocess.PIPE, text=True) for command in commands]
        outputs = [sender.communicate()[0] for sender in senders]
    # The columns are the size, the count, the peak and the average.
    gigabits = sum(find_number(rf"{MESSAGE_BYTES}\s+\d+\s+[\d.]+\s+([\d.]+)", output) for output in outputs)
    return gigabits * 1000 / 8


def several_transfers(settings: Settings, cores: tuple[int, ...]) -> dict[str, list[float]]:
    """The figures of each work and of each limit, with a reactor on each of the cores."""
    with kantele(malloc("Ram0", 256), *s3_service("Ram0"), RDMA_SERVICE, memory_mb=1024, cores=cores) as server:
        server.client("mb", BUCKET)

        def ours(phase: str, server_verifies: bool = True, client_check: str = "off") -> float:
            server.rpc("s3_set_options", verify_rdma_reads=server_verifies)
            flags = [
                "--threads",
                CONNECTIONS,
                "--objects",
                4,
                "--no-fallback",
                "--no-checksum",
                "--check",
                client_check,
            ]
            return server.bench_s3(BUCKET, phase, settings.seconds, *flags) / 1e6

        # The PUT comes first, since it makes the objects.
        measures: dict[str, Measure] = {
            "PUT": partial(ours, "write"),
            "GET": partial(ours, "read"),
            "GET, checked by the client": partial(ours, "read", client_check="all"),
            "GET, unverified": partial(ours, "read", server_verifies=False),
            "ib_write_bw": partial(perftest, "ib_write_bw", len(cores), settings.seconds),
            "ib_read_bw": partial(perftest, "ib_read_bw", len(cores), settings.seconds),
        }
        return dict(zip(measures, settings.rounds(*measures.values()), strict=True))


def one_download(settings: Settings) -> dict[str, list[float]]:
    """One GET at a time, from a drive that is slow to answer and from one that is not."""
    drive = delayed("Drive", QUICK_DRIVE_US, mib=256)
    flags = ["--threads", 1, "--objects", 1, "--size", "128m", "--block", "128m"]
    flags += ["--no-fallback", "--no-checksum", "--check", "off"]
    with kantele(*drive, *s3_service("Drive"), RDMA_SERVICE, memory_mb=1024) as server:
        server.client("mb", BUCKET)
        server.client("bench", "s3", BUCKET, "--write", *flags)
        server.rpc("s3_set_options", verify_rdma_reads=False)

        def read(latency_us: int) -> float:
            server.target.delay_reads("Drive", latency_us)
            return server.bench_s3(BUCKET, "read", settings.seconds, *flags) / 1e6

        slow, quick = settings.rounds(partial(read, SLOW_DRIVE_US), partial(read, QUICK_DRIVE_US))
        return {"slow": slow, "quick": quick}


def main() -> None:
    settings = Settings(seconds=int(sys.argv[1]), repeats=int(sys.argv[2]), has_peers=False)
    layouts = {
        "1 reactor": several_transfers(settings, (SERVER_CORE,)),
        "2 reactors": several_transfers(settings, (SERVER_CORE, LOAD_CORE)),
    }
    print(json.dumps({"layouts": layouts, "one download": one_download(settings)}))


main()
