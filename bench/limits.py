"""The servers that are the limits for HTTP."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

from harness.examples import free_port

from .load import LOAD_PROGRAM
from .machine import new_folder
from .peers import running
from .results import Role
from .traffic import BUCKET, CROWDED, LARGE, SMALL, HttpServer

NGINX_SETTINGS = [
    "access_log off",
    "etag off",
    "keepalive_requests 1000000000",
    f"open_file_cache max={2 * SMALL.keys} inactive=1h",
    "open_file_cache_valid 1h",
    # For 4 KiB, one read and one write are faster than a write and a sendfile.
    "sendfile off",
]


@contextmanager
def nginx() -> Iterator[HttpServer]:
    """nginx, with a file for each of the small objects."""
    with new_folder() as folder:
        files = folder / BUCKET / SMALL.folder
        files.mkdir(parents=True)
        for number in range(SMALL.keys):
            (files / str(number)).write_bytes(os.urandom(SMALL.object_bytes))

        port = free_port()
        http = "".join(f"{setting}; " for setting in NGINX_SETTINGS)
        # By default these lie in folders of the system's.
        for kind in ("client_body", "proxy", "fastcgi", "uwsgi", "scgi"):
            http += f"{kind}_temp_path {folder}; "
        http += f"server {{ listen 127.0.0.1:{port} backlog={CROWDED.connections}; root {folder}; }}"
        events = f"worker_connections {2 * CROWDED.connections};"
        config = f"daemon off; master_process off; pid nginx.pid; events {{ {events} }} http {{ {http} }}"
        (folder / "nginx.conf").write_text(config)
        command = ["nginx", "-p", str(folder), "-c", "nginx.conf", "-e", "stderr"]
        with running("nginx, unsigned", Role.LIMIT, folder, command, port) as server:
            yield server


@contextmanager
def bare_socket(objects: int) -> Iterator[HttpServer]:
    """A server that only moves bytes, and goes round this many large objects in its memory."""
    port = free_port()
    flags = f"--port {port} --size {LARGE.object_bytes} --objects {objects}"
    command = [LOAD_PROGRAM, "serve", *flags.split()]
    with new_folder() as folder, running("a bare socket", Role.LIMIT, folder, command, port) as server:
        yield server
