import argparse
import os

from harness import PROGRAMS

from . import gusli, others, s3
from .report import Report
from .run import LOAD_CORE, Settings

PARTS = {
    "gusli": gusli.against_bdevperf,
    "one-copy": gusli.one_copy,
    "s3": s3.in_memory,
    "disk": s3.on_disk,
    "growth": others.growth,
    "store": others.store,
    "rdma": others.rdma,
}


def main() -> None:
    parser = argparse.ArgumentParser(prog="scripts/bench.sh")
    parser.add_argument("parts", nargs="*", help=f"some of: {', '.join(PARTS)} (default: all)")
    parser.add_argument("--seconds", type=int, default=2, help="of one measurement")
    parser.add_argument("--repeats", type=int, default=5, help="measurements that a median is taken of")
    parser.add_argument("--no-peers", action="store_true", help="leave out MinIO, SeaweedFS and Garage")
    arguments = parser.parse_args()
    if unknown := set(arguments.parts) - set(PARTS):
        parser.error(f"there is no part {unknown.pop()}")
    os.sched_setaffinity(0, {LOAD_CORE})
    report = Report()
    for name in arguments.parts or PARTS:
        PARTS[name](Settings(arguments.seconds, arguments.repeats, not arguments.no_peers), report)
        report.write(PROGRAMS.parent / "bench")
    print(f"\n{report.table()}\nThe table and the chart are in {PROGRAMS.parent / 'bench'}")


main()
