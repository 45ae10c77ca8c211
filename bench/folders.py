"""Copying a folder of small files, by kantele-client and by other people's tools, to and from one target."""

import os
import shutil
import subprocess
import time
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from harness import aio, malloc, s3_service

from .gusli import SHM_LISTENER
from .machine import IN_RAM, KIB, ON_DISK, new_folder
from .report import Report
from .results import Role, Row, Series
from .server import Entry, Server, kantele
from .settings import Settings

FILES = 20_000
FILE_BYTES = 8 * KIB
STORE_MIB = 1024
BUCKET = "folders"
RCLONE = (
    "rclone copy --config /dev/null --transfers 32 --checkers 32 --no-check-dest --use-server-modtime"
    " --s3-provider Other --s3-env-auth --s3-no-check-bucket --s3-no-head --s3-no-head-object"
)


@dataclass
class Tool:
    name: str
    # Shell commands, in which $FOLDER is the folder.
    upload: str
    download: str


def our_tool(programs: Path, transport: str) -> Tool:
    command = f"{programs}/kantele-client cp -r --quiet --transport {transport} --no-fallback"
    return Tool(transport, f"{command} $FOLDER s3://{BUCKET}", f"{command} s3://{BUCKET} $FOLDER")


def other_tools(endpoint: str) -> list[Tool]:
    s5cmd = f"s5cmd --log error --endpoint-url {endpoint} cp"
    rclone = f"{RCLONE} --s3-endpoint {endpoint}"
    return [
        Tool("s5cmd", f"{s5cmd} $FOLDER/ s3://{BUCKET}/", f"{s5cmd} 's3://{BUCKET}/*' $FOLDER/"),
        Tool("rclone", f"{rclone} $FOLDER :s3:{BUCKET}", f"{rclone} :s3:{BUCKET} $FOLDER"),
    ]


def files_per_second(server: Server, command: str, folder: Path) -> float:
    environment = server.target.environment() | {"FOLDER": str(folder)}
    # No tool is to pay for what the one before it has left unwritten.
    os.sync()
    began = time.perf_counter()
    subprocess.run(command, shell=True, env=environment, check=True)
    return FILES / (time.perf_counter() - began)


def upload(server: Server, tool: Tool, source: Path) -> float:
    server.client("rm", "-r", "--quiet", f"s3://{BUCKET}")
    rate = files_per_second(server, tool.upload, source)
    (bucket,) = server.rpc("s3_get_buckets")
    if (bucket["objects"], bucket["bytes"]) != (FILES, FILES * FILE_BYTES):
        raise OSError(f"{tool.name} has not stored the whole folder: {bucket}")
    return rate


def download(server: Server, tool: Tool, source: Path) -> float:
    copy = source.with_name("copy")
    rate = files_per_second(server, tool.download, copy)
    subprocess.run(["diff", "--recursive", "--brief", source, copy], check=True)
    shutil.rmtree(copy)
    return rate


def compare(settings: Settings, report: Report, place: str, store: Entry, source: Path) -> None:
    source.mkdir()
    for number in range(FILES):
        (source / f"{number:05}.bin").write_bytes(os.urandom(FILE_BYTES))
    with kantele(store, *s3_service("Store"), SHM_LISTENER) as server:
        server.client("mb", BUCKET)
        own_tools = [our_tool(server.programs, transport) for transport in ("shm", "http")]
        others = other_tools(server.endpoint)
        tools = [*own_tools, *others]
        for direction, measure in (("up", upload), ("down", download)):
            rounds = settings.rounds(*(partial(measure, server, tool, source) for tool in tools))
            rates = {tool.name: own_rounds for tool, own_rounds in zip(tools, rounds, strict=True)}
            references = [Series(tool.name, rates[tool.name], Role.PEER) for tool in others]
            for tool in own_tools:
                work = f"A folder of 8 KiB files {direction}, {place}, by {tool.name}"
                report.add(Row(work, "files/s", Series("Kantele", rates[tool.name]), references))


def run(settings: Settings, report: Report) -> None:
    with new_folder(IN_RAM) as folder:
        compare(settings, report, "in RAM", malloc("Store", STORE_MIB), folder / "source")
    with new_folder(ON_DISK) as folder:
        compare(settings, report, "on disk", aio(folder, "Store", STORE_MIB), folder / "source")
