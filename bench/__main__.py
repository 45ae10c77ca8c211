"""The command line of scripts/bench.sh."""

import argparse
import os
import time
from pathlib import Path

from harness import PROGRAMS

from . import (
    caches,
    cluster,
    compare,
    disk,
    folders,
    growth,
    gusli,
    isolation,
    latency,
    python,
    rdma,
    reactors,
    s3,
    store,
)
from .machine import LOAD_CORE, raise_descriptor_limit
from .report import Report, write_table_and_chart
from .settings import Settings

RESULTS: Path = PROGRAMS.parent / "bench"

# These run when no part is named.
USUAL_PARTS = {
    "gusli": gusli.against_bdevperf,
    "one-copy": gusli.one_copy,
    "s3": s3.run,
    "disk": disk.run,
    "latency": latency.run,
    "folders": folders.run,
    "growth": growth.run,
    "reactors": reactors.run,
    "committer": store.run_committer,
    "store": store.run,
    "caches": caches.run,
    "cluster": cluster.run,
    "rdma": rdma.run,
    **python.PARTS,
}
PARTS = USUAL_PARTS | {"isolation": isolation.run, "huge-store": store.run_huge}
# With --against. The first runs when no part is named.
COMPARISONS = {"speed": compare.speed, "isolation": isolation.compare}


def other_build(text: str) -> Path:
    # scripts/bench.sh has left the folder that it was called in.
    folder = Path(os.environ.get("BENCH_CALLED_IN", "."), text).resolve()
    for program in ("kantele", "kantele-client"):
        if not (folder / program).is_file():
            raise argparse.ArgumentTypeError(f"{folder} has no program {program}")
    return folder


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="scripts/bench.sh")
    parts_help = (
        f"some of: {', '.join(PARTS)} (default: all but isolation and huge-store). "
        f"With --against, some of: {', '.join(COMPARISONS)} (default: speed)"
    )
    parser.add_argument("parts", nargs="*", help=parts_help)
    parser.add_argument("--against", type=other_build, metavar="DIR", help="compare with the programs in this folder")
    parser.add_argument("--seconds", type=int, default=2, help="the length of one measurement")
    parser.add_argument("--repeats", type=int, default=5, help="the measurements that a median is taken of")
    parser.add_argument("--no-peers", action="store_true", help="leave out MinIO, SeaweedFS and Garage")
    parser.add_argument("--scale", type=float, default=1, help="a factor on the parts and objects of isolation")
    arguments = parser.parse_args()

    known = COMPARISONS if arguments.against else PARTS
    for name in arguments.parts:
        if name not in known:
            parser.error(f"there is no part {name}; choose from {', '.join(known)}")
    if arguments.seconds < 1 or arguments.repeats < 1 or arguments.scale <= 0:
        parser.error("--seconds, --repeats and --scale must be above 0")
    return arguments


def run_parts(names: list[str], settings: Settings) -> None:
    for name in names:
        began = time.monotonic()
        report = Report(name)
        PARTS[name](settings, report)
        # The table may join parts from different runs, so each says when and how it ran.
        moment = time.strftime("%Y-%m-%d %H:%M UTC", time.gmtime())
        flags = f"--seconds {settings.seconds} --repeats {settings.repeats}"
        report.note(f"Measured at {moment} with `{flags}`, in {time.monotonic() - began:.0f} s.")
        report.save(RESULTS)
        write_table_and_chart(RESULTS, PARTS)
    print(f"\nThe table and the chart of every part that has been run are in {RESULTS}")


def run_comparisons(names: list[str], settings: Settings, other: Path) -> None:
    for name in names:
        table = COMPARISONS[name](settings, other)
        RESULTS.mkdir(exist_ok=True)
        path = RESULTS / f"against-{name}.md"
        path.write_text(table)
        print(f"\nThis build is {PROGRAMS}, and the other {other}.\n\n{table}\nThe table is in {path}", flush=True)


def main() -> None:
    arguments = parse_arguments()
    settings = Settings(arguments.seconds, arguments.repeats, has_peers=not arguments.no_peers, scale=arguments.scale)
    os.sched_setaffinity(0, {LOAD_CORE})
    raise_descriptor_limit()
    if arguments.against:
        run_comparisons(arguments.parts or ["speed"], settings, arguments.against)
    else:
        run_parts(arguments.parts or list(USUAL_PARTS), settings)


main()
