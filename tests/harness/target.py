"""A real target in a folder of its own. Only the standard library is imported here, since the VM imports slowly."""

import contextlib
import json
import os
import random
import signal
import socket
import subprocess
import time
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
PROGRAMS = Path(
    os.environ.get("KANTELE_PROGRAMS") or Path(os.environ.get("CARGO_TARGET_DIR", ROOT / "target")) / "debug"
)
# Where the scripts install what the tests need.
CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "kantele"
SECRET = "a-secret-for-tests"
MIB = 1 << 20


class RpcError(Exception):
    pass


def wait_until(condition, what, seconds=60):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        time.sleep(0.01)
    return result


def random_bytes(count, seed=0):
    generator = random.Random(seed)
    return b"".join(generator.randbytes(min(count - at, 64 * MIB)) for at in range(0, count, 64 * MIB))


def call(method, /, **params):
    """An entry of a config."""
    return {"method": method, "params": params}


def malloc(name, mib=64, block_size=4096):
    return call("bdev_malloc_create", name=name, num_blocks=mib * MIB // block_size, block_size=block_size)


def delayed(name, microseconds, mib=64):
    latencies = {f"{kind}_{way}_latency": microseconds for kind in ("avg", "p99") for way in ("read", "write")}
    base = f"{name}Base"
    return [malloc(base, mib), call("bdev_delay_create", base_bdev_name=base, name=name, **latencies)]


def aio(folder, name, mib=1024, block_size=4096):
    """A bdev on the sparse file NAME.img, which is kept if it is there."""
    path = folder / f"{name}.img"
    if not path.exists():
        path.touch()
        os.truncate(path, mib * MIB)
    return call("bdev_aio_create", name=name, filename=str(path), block_size=block_size)


def export(bdev_name, id="11", socket="gusli.sock", **params):
    return call("gusli_create_export", id=id, bdev_name=bdev_name, socket=socket, **params)


def s3_service(*bdev_names):
    return [
        call("s3_open_store", bdev_names=list(bdev_names), create_if_blank=True),
        call("s3_add_user", name="main", access_key="main", secret_key=SECRET),
        call("s3_add_listener", address="127.0.0.1:0"),
    ]


class Target:
    def __init__(self, folder, entries, flags=(), name="target", **popen):
        self.folder, self.entries, self.flags, self.popen = folder, list(entries), list(flags), popen
        self.config, self.log_path, self.rpc_socket = (folder / f"{name}.{kind}" for kind in ("json", "log", "rpc"))
        self.gusli_socket = folder / "gusli.sock"
        self.memory_flags = ["--no-huge", "-u"]
        # A command that is given the target's own, and becomes it.
        self.wrapper = []
        self.process = None

    def write_config(self):
        def subsystem(entry):
            prefix = entry["method"].split("_")[0]
            return prefix if prefix in ("gusli", "s3", "nvmf", "metrics") else "bdev"

        sections = [{"subsystem": subsystem(entry), "config": [entry]} for entry in self.entries]
        self.config.write_text(json.dumps({"subsystems": sections}, indent=1))

    def spawn(self):
        self.rpc_socket.unlink(missing_ok=True)
        command = [PROGRAMS / "kantele", "--json", self.config, "-r", self.rpc_socket, *self.memory_flags, *self.flags]
        with self.log_path.open("w") as log:
            self.process = subprocess.Popen(
                [*self.wrapper, *command], cwd=self.folder, **{"stdout": log, "stderr": log} | self.popen
            )

    def wait_for_start(self):
        wait_until(lambda: self.process.poll() is not None or self.rpc_socket.exists(), "the target's start", 120)
        assert self.process.poll() is None, self.log
        return self

    def start(self):
        self.write_config()
        self.spawn()
        return self.wait_for_start()

    def refusal(self):
        """Starts a target that must not come up, and returns its last word."""
        self.write_config()
        self.spawn()
        assert self.process.wait(60) == 1, self.log
        (message,) = (line for line in self.log.splitlines() if line.startswith("kantele: "))
        self.process = None
        return message

    def stop(self):
        process, self.process = self.process, None
        process.send_signal(signal.SIGTERM)
        try:
            assert process.wait(60) == 0, self.log
        finally:
            process.kill()

    def kill(self):
        process, self.process = self.process, None
        assert process.poll() is None, self.log
        process.kill()
        process.wait()

    @contextlib.contextmanager
    def frozen(self):
        self.process.send_signal(signal.SIGSTOP)
        try:
            yield
        finally:
            self.process.send_signal(signal.SIGCONT)

    def restart(self):
        self.stop()
        return self.start()

    @property
    def log(self):
        return self.log_path.read_text(errors="replace")

    def rpc(self, method, /, **params):
        request = {"jsonrpc": "2.0", "id": 1, "method": method} | ({"params": params} if params else {})
        with socket.socket(socket.AF_UNIX) as connection:
            connection.settimeout(120)
            # The socket's name appears a moment before it listens.
            wait_until(lambda: connection.connect_ex(str(self.rpc_socket)) == 0, "the RPC server", 10)
            connection.sendall(json.dumps(request).encode())
            received = b""
            while not received.endswith(b"}\n"):
                more = connection.recv(MIB)
                assert more, self.log
                received += more
        response = json.loads(received)
        if "error" in response:
            raise RpcError(response["error"]["message"])
        return response["result"]

    def iostat(self, name):
        """A bdev's statistics. The parameter that would pick it differs between SPDK's releases."""
        (statistics,) = (bdev for bdev in self.rpc("bdev_get_iostat")["bdevs"] if bdev["name"] == name)
        return statistics

    def delay_reads(self, name, microseconds):
        """For a bdev from `delayed`."""
        for kind in ("p99_read", "avg_read"):
            self.rpc("bdev_delay_update_latency", delay_bdev_name=name, latency_type=kind, latency_us=microseconds)

    def rpc_py(self, *arguments, **options):
        command = [ROOT / "scripts/rpc.py", "-s", self.rpc_socket, *arguments]
        return subprocess.run(command, capture_output=True, text=True, timeout=120, **options)

    @property
    def address(self):
        """Of the first S3 listener, as IP:PORT."""
        return self.rpc("s3_get_listeners")[0]["address"]

    def s3(self, access_key="main", secret=SECRET, endpoint=None, verify=None, **config):
        """A boto3 client that does not retry, so that no failure is hidden."""
        import boto3
        import botocore.config

        settings = {"retries": {"total_max_attempts": 1}, "signature_version": "s3v4", "max_pool_connections": 32}
        return boto3.client(
            "s3",
            endpoint_url=endpoint or f"http://{self.address}",
            aws_access_key_id=access_key,
            aws_secret_access_key=secret,
            verify=verify,
            config=botocore.config.Config(**{"region_name": "us-east-1"} | settings | config),
        )

    def environment(self):
        """For a program that reads the usual AWS settings."""
        return os.environ | {
            "AWS_ENDPOINT_URL": f"http://{self.address}",
            "AWS_ACCESS_KEY_ID": "main",
            "AWS_SECRET_ACCESS_KEY": SECRET,
            "AWS_REGION": "us-east-1",
        }

    def client(self, *arguments, status=0, variables=None):
        """Runs kantele-client, and returns what it printed: its output, or after a failure its errors."""
        environment = (self.environment() if self.rpc("s3_get_listeners") else os.environ) | (variables or {})
        command = [PROGRAMS / "kantele-client", *map(str, arguments)]
        done = subprocess.run(command, env=environment, cwd=self.folder, capture_output=True, text=True, timeout=240)
        assert done.returncode == status, done.stdout + done.stderr + self.log
        return done.stderr if status else done.stdout


class FakeClock:
    """A wall clock that a test can step, for a target that is started with `environment`."""

    def __init__(self, folder):
        (library,) = Path("/usr/lib").glob("*/faketime/libfaketimeMT.so.1")
        self.file = folder / "clock"
        self.set("+0")
        self.environment = os.environ | {
            "FAKETIME_TIMESTAMP_FILE": self.file,
            "FAKETIME_NO_CACHE": "1",
            "FAKETIME_DONT_FAKE_MONOTONIC": "1",
            "LD_PRELOAD": library,
        }

    def set(self, offset):
        """Sets how far the clock is from the true time, such as "+8d"."""
        draft = self.file.with_suffix(".new")
        draft.write_text(offset)
        draft.replace(self.file)
