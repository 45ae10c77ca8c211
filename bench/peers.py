"""Other S3 servers, each on loopback and on the server's core, with nothing that calls home."""

import json
import os
import socket
import subprocess
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from harness import wait_until
from harness.examples import free_port

from .load import run_load
from .machine import ON_DISK, move_to_server_core, new_folder
from .results import Role
from .settings import Settings
from .traffic import LARGE, PEER_ACCESS_KEY, PEER_SECRET_KEY, HttpServer
from .turns import with_second_chance

START_SECONDS_MAX = 120
SHOWN_LOG_BYTES = 3000


@contextmanager
def running(
    name: str, role: Role, folder: Path, command: list[str], port: int, **variables: str
) -> Iterator[HttpServer]:
    """Runs a server in the folder, and yields it once it listens on the port."""
    log_path = folder / "log"
    environment = os.environ | variables
    with log_path.open("w") as log:
        process = subprocess.Popen(
            command, cwd=folder, env=environment, stdout=log, stderr=log, preexec_fn=move_to_server_core
        )

    def listens() -> bool:
        if process.poll() is not None:
            raise OSError(f"{name} has ended: {log_path.read_text()}")
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0

    try:
        wait_until(listens, name, START_SECONDS_MAX)
        yield HttpServer(name, f"127.0.0.1:{port}", process.pid, role)
    except subprocess.CalledProcessError as error:
        error.add_note(f"The log of {name} ends: {log_path.read_text()[-SHOWN_LOG_BYTES:]}")
        raise
    finally:
        process.kill()
        process.wait()


@contextmanager
def minio(folder: Path, is_durable: bool) -> Iterator[HttpServer]:
    """MinIO syncs whether or not it is asked to be durable."""
    port = free_port()
    command = "minio --certs-dir certs server data"
    command += f" --address 127.0.0.1:{port} --console-address 127.0.0.1:{free_port()}"
    variables = {
        "HOME": str(folder),
        "MINIO_UPDATE": "off",
        "MINIO_BROWSER": "off",
        "MINIO_ROOT_USER": PEER_ACCESS_KEY,
        "MINIO_ROOT_PASSWORD": PEER_SECRET_KEY,
    }
    with running("MinIO", Role.PEER, folder, command.split(), port, **variables) as server:
        yield server


def make_seaweedfs_sync(folder: Path, ports: dict[str, int]) -> None:
    """Tells a running SeaweedFS to sync the files of every bucket."""
    command = ["weed", "shell"]
    for part in ("master", "filer"):
        http_port = ports[f"{part}.port"]
        grpc_port = ports[f"{part}.port.grpc"]
        command.append(f"-{part}=127.0.0.1:{http_port}.{grpc_port}")
    script = b"fs.configure -locationPrefix=/buckets/ -fsync -apply\n"
    environment = os.environ | {"HOME": str(folder)}
    subprocess.run(command, input=script, cwd=folder, env=environment, check=True, capture_output=True)


@contextmanager
def seaweedfs(folder: Path, is_durable: bool) -> Iterator[HttpServer]:
    keys = {"accessKey": PEER_ACCESS_KEY, "secretKey": PEER_SECRET_KEY}
    user = {"name": "bench", "credentials": [keys], "actions": ["Admin"]}
    (folder / "users.json").write_text(json.dumps({"identities": [user]}))
    ports = {}
    for part in ("master", "volume", "filer", "s3"):
        ports[f"{part}.port"] = free_port()
        ports[f"{part}.port.grpc"] = free_port()

    command = "weed server -dir=. -ip=127.0.0.1 -ip.bind=127.0.0.1 -master.telemetry=false"
    command += " -s3 -s3.config=users.json -s3.port.iceberg=0 -volume.max=100"
    for flag, port in ports.items():
        command += f" -{flag}={port}"
    with running("SeaweedFS", Role.PEER, folder, command.split(), ports["s3.port"], HOME=str(folder)) as server:
        if is_durable:
            make_seaweedfs_sync(folder, ports)
        yield server


@contextmanager
def garage(folder: Path, is_durable: bool) -> Iterator[HttpServer]:
    port = free_port()
    rpc_address = f"127.0.0.1:{free_port()}"
    settings = {
        "metadata_dir": "meta",
        "data_dir": "data",
        "replication_factor": 1,
        "compression_level": "none",
        "rpc_bind_addr": rpc_address,
        "rpc_public_addr": rpc_address,
        "rpc_secret": PEER_SECRET_KEY,
        "data_fsync": is_durable,
        "metadata_fsync": is_durable,
        "s3_api.s3_region": "us-east-1",
        "s3_api.api_bind_addr": f"127.0.0.1:{port}",
    }
    # For these values, JSON's notation is TOML's.
    lines = [f"{name} = {json.dumps(value)}\n" for name, value in settings.items()]
    (folder / "garage.toml").write_text("".join(lines))

    def manage(arguments: str) -> str:
        command = ["garage", "-c", "garage.toml", *arguments.split()]
        return subprocess.check_output(command, cwd=folder, stderr=subprocess.DEVNULL, text=True)

    command = ["garage", "-c", "garage.toml", "server"]
    with running("Garage", Role.PEER, folder, command, port, RUST_LOG="error") as server:
        node_id, _, _address = manage("node id -q").partition("@")
        manage(f"layout assign -z here -c 100G {node_id}")
        manage("layout apply --version 1")
        manage(f"key import --yes {PEER_ACCESS_KEY} {PEER_SECRET_KEY}")
        manage(f"key allow --create-bucket {PEER_ACCESS_KEY}")
        yield server


def take_first_burst(server: HttpServer) -> None:
    """SeaweedFS often fails the first uploads that come at once. Those are made here, where nothing is timed."""
    burst = server.traffic("put", LARGE, requests_max=LARGE.connections)
    with_second_chance(server.name, lambda: run_load(*burst))


@contextmanager
def all_running(settings: Settings, parent: str) -> Iterator[list[HttpServer]]:
    """Runs the peers with their files under `parent`, and a bucket each. On disk they sync before they answer."""
    starters = [minio, seaweedfs, garage] if settings.has_peers else []
    with ExitStack() as stack:
        servers = []
        for start in starters:
            folder = stack.enter_context(new_folder(parent))
            server = stack.enter_context(start(folder, is_durable=parent == ON_DISK))
            server.create_bucket()
            take_first_burst(server)
            servers.append(server)
        yield servers
