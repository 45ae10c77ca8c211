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
from .run import SERVER_CORE, on_server_core

# Garage insists on this shape.
ACCESS_KEY, SECRET_KEY, BUCKET = "GK" + "1" * 24, "2" * 64, "bench"


@contextmanager
def running(folder: Path, command: str, port: int, **environment: str) -> Iterator[str]:
    with (folder / "log").open("w") as log:
        process = subprocess.Popen(
            command.split(), cwd=folder, env=os.environ | environment, stdout=log, stderr=log, preexec_fn=on_server_core
        )

    def listens() -> bool:
        if process.poll() is not None:
            raise OSError(f"{command} has ended: {(folder / 'log').read_text()}")
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0

    try:
        wait_until(listens, command, 120)
        yield f"http://127.0.0.1:{port}"
    finally:
        process.kill()
        process.wait()


@contextmanager
def minio(folder: Path, _is_durable: bool) -> Iterator[str]:
    """It always syncs."""
    port = free_port()
    command = (
        f"minio --certs-dir certs server data --address 127.0.0.1:{port} --console-address 127.0.0.1:{free_port()}"
    )
    user = {"MINIO_ROOT_USER": ACCESS_KEY, "MINIO_ROOT_PASSWORD": SECRET_KEY}
    with running(folder, command, port, HOME=str(folder), MINIO_UPDATE="off", MINIO_BROWSER="off", **user) as endpoint:
        yield endpoint


@contextmanager
def seaweedfs(folder: Path, is_durable: bool) -> Iterator[str]:
    credentials = [{"accessKey": ACCESS_KEY, "secretKey": SECRET_KEY}]
    (folder / "users.json").write_text(
        json.dumps({"identities": [{"name": "bench", "credentials": credentials, "actions": ["Admin"]}]})
    )
    ports = {
        f"{part}.port{kind}": free_port() for part in ("master", "volume", "filer", "s3") for kind in ("", ".grpc")
    }
    command = "weed server -dir=. -ip=127.0.0.1 -ip.bind=127.0.0.1 -master.telemetry=false -s3 -s3.config=users.json "
    command += "-s3.port.iceberg=0 -volume.max=100 " + " ".join(f"-{name}={port}" for name, port in ports.items())
    with running(folder, command, ports["s3.port"], HOME=str(folder)) as endpoint:
        if is_durable:
            master, filer = (
                f"127.0.0.1:{ports[f'{part}.port']}.{ports[f'{part}.port.grpc']}" for part in ("master", "filer")
            )
            shell, line = (
                ["weed", "shell", f"-master={master}", f"-filer={filer}"],
                b"fs.configure -locationPrefix=/buckets/ -fsync -apply\n",
            )
            subprocess.run(
                shell, input=line, cwd=folder, env=os.environ | {"HOME": str(folder)}, check=True, capture_output=True
            )
        yield endpoint


@contextmanager
def garage(folder: Path, is_durable: bool) -> Iterator[str]:
    port, own = free_port(), f"127.0.0.1:{free_port()}"
    settings = {"metadata_dir": "meta", "data_dir": "data", "replication_factor": 1, "compression_level": "none"}
    settings |= {"rpc_bind_addr": own, "rpc_public_addr": own, "rpc_secret": SECRET_KEY}
    settings |= {"data_fsync": is_durable, "metadata_fsync": is_durable}
    settings |= {"s3_api.s3_region": "us-east-1", "s3_api.api_bind_addr": f"127.0.0.1:{port}"}
    (folder / "garage.toml").write_text("".join(f"{name} = {json.dumps(value)}\n" for name, value in settings.items()))

    def manage(line: str) -> str:
        return subprocess.check_output(
            ["garage", "-c", "garage.toml", *line.split()], cwd=folder, stderr=subprocess.DEVNULL, text=True
        )

    with running(folder, "garage -c garage.toml server", port, RUST_LOG="error") as endpoint:
        manage(f"layout assign -z here -c 100G {manage('node id -q').partition('@')[0]}")
        manage("layout apply --version 1")
        manage(f"key import --yes {ACCESS_KEY} {SECRET_KEY}")
        manage(f"key allow --create-bucket {ACCESS_KEY}")
        yield endpoint


S3_PEERS = {"MinIO": minio, "SeaweedFS": seaweedfs, "Garage": garage}


@contextmanager
def nginx(folder: Path) -> Iterator[str]:
    """It serves a file of 4 KiB as /small."""
    port = free_port()
    (folder / "small").write_bytes(bytes(4096))
    temporary = "".join(f"{kind}_temp_path {folder}; " for kind in ("client_body", "proxy", "fastcgi", "uwsgi", "scgi"))
    server = f"access_log off; keepalive_requests 1000000000; {temporary} "
    server += f"server {{ listen 127.0.0.1:{port}; root {folder}; }}"
    (folder / "nginx.conf").write_text(
        f"daemon off; master_process off; pid nginx.pid; events {{}} http {{ {server} }}"
    )
    with running(folder, f"nginx -p {folder} -c nginx.conf -e stderr", port) as endpoint:
        yield endpoint


@contextmanager
def bare_socket(objects: int) -> Iterator[str]:
    with socket.create_server(("127.0.0.1", 0)) as listener:

        def serve() -> None:
            os.sched_setaffinity(0, {SERVER_CORE})
            http_load.serve_bare(listener, objects)

        process = multiprocessing.get_context("fork").Process(target=serve)
        process.start()
        try:
            yield f"http://127.0.0.1:{listener.getsockname()[1]}"
        finally:
            process.kill()
