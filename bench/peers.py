"""Other servers, each on loopback and on the server's core, with nothing that calls home. Each yields its endpoint."""

import json
import multiprocessing
import os
import socket
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from harness import wait_until
from harness.examples import free_port

from . import http_load
from .machine import move_to_server_core

# Every S3 server gets this user. Garage insists on keys of this shape.
ACCESS_KEY = "GK" + "1" * 24
SECRET_KEY = "2" * 64
START_SECONDS_MAX = 120


@contextmanager
def running(folder: Path, command: str, port: int, **variables: str) -> Iterator[str]:
    """Runs a server in the folder, and yields its endpoint once it listens on the port."""
    log_path = folder / "log"
    environment = os.environ | variables
    with log_path.open("w") as log:
        process = subprocess.Popen(
            command.split(), cwd=folder, env=environment, stdout=log, stderr=log, preexec_fn=move_to_server_core
        )

    def listens() -> bool:
        if process.poll() is not None:
            raise OSError(f"{command} has ended: {log_path.read_text()}")
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0

    try:
        wait_until(listens, command, START_SECONDS_MAX)
        yield f"http://127.0.0.1:{port}"
    finally:
        process.kill()
        process.wait()


@contextmanager
def minio(folder: Path, is_durable: bool) -> Iterator[str]:
    """MinIO syncs whether or not it is asked to be durable."""
    port = free_port()
    command = "minio --certs-dir certs server data"
    command += f" --address 127.0.0.1:{port} --console-address 127.0.0.1:{free_port()}"
    variables = {
        "HOME": str(folder),
        "MINIO_UPDATE": "off",
        "MINIO_BROWSER": "off",
        "MINIO_ROOT_USER": ACCESS_KEY,
        "MINIO_ROOT_PASSWORD": SECRET_KEY,
    }
    with running(folder, command, port, **variables) as endpoint:
        yield endpoint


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
def seaweedfs(folder: Path, is_durable: bool) -> Iterator[str]:
    keys = {"accessKey": ACCESS_KEY, "secretKey": SECRET_KEY}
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
    with running(folder, command, ports["s3.port"], HOME=str(folder)) as endpoint:
        if is_durable:
            make_seaweedfs_sync(folder, ports)
        yield endpoint


@contextmanager
def garage(folder: Path, is_durable: bool) -> Iterator[str]:
    port = free_port()
    rpc_address = f"127.0.0.1:{free_port()}"
    settings = {
        "metadata_dir": "meta",
        "data_dir": "data",
        "replication_factor": 1,
        "compression_level": "none",
        "rpc_bind_addr": rpc_address,
        "rpc_public_addr": rpc_address,
        "rpc_secret": SECRET_KEY,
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

    with running(folder, "garage -c garage.toml server", port, RUST_LOG="error") as endpoint:
        node_id, _, _address = manage("node id -q").partition("@")
        manage(f"layout assign -z here -c 100G {node_id}")
        manage("layout apply --version 1")
        manage(f"key import --yes {ACCESS_KEY} {SECRET_KEY}")
        manage(f"key allow --create-bucket {ACCESS_KEY}")
        yield endpoint


S3_PEERS = {"MinIO": minio, "SeaweedFS": seaweedfs, "Garage": garage}


@contextmanager
def nginx(folder: Path) -> Iterator[str]:
    """nginx, which serves a file of 4 KiB as /small."""
    port = free_port()
    (folder / "small").write_bytes(bytes(http_load.SMALL_BYTES))
    http_settings = "access_log off; keepalive_requests 1000000000;"
    # By default these lie in folders of the system's.
    for kind in ("client_body", "proxy", "fastcgi", "uwsgi", "scgi"):
        http_settings += f" {kind}_temp_path {folder};"
    http_settings += f" server {{ listen 127.0.0.1:{port}; root {folder}; }}"
    config = f"daemon off; master_process off; pid nginx.pid; events {{}} http {{ {http_settings} }}"
    (folder / "nginx.conf").write_text(config)
    with running(folder, f"nginx -p {folder} -c nginx.conf -e stderr", port) as endpoint:
        yield endpoint


@contextmanager
def bare_socket(objects: int) -> Iterator[str]:
    """A server that only moves bytes, with this many large objects in its memory."""
    with socket.create_server(("127.0.0.1", 0)) as listener:

        def serve() -> None:
            move_to_server_core()
            http_load.serve_bare(listener, objects)

        process = multiprocessing.get_context("fork").Process(target=serve)
        process.start()
        try:
            _host, port = listener.getsockname()
            yield f"http://127.0.0.1:{port}"
        finally:
            process.kill()
