"""Shelves that serve a file over NVMe/TCP, and machines that reach them from network namespaces of their own."""

import contextlib
import ctypes
import os
import socket
import subprocess
import uuid
from pathlib import Path

from .examples import free_port
from .needs import IS_FALLBACK
from .target import SECRET, aio, call

CLONE_NEWNET = 0x40000000
CLONE_NEWUTS = 0x04000000
HUB = "10.77.0.1"


class Shelf:
    """Its namespace is the bdev NAMEn1 wherever `attach` is in the config."""

    def __init__(self, launch, folder, name="Shelf", address="127.0.0.1", keeps_reservations=not IS_FALLBACK, mib=512):
        nqn = f"nqn.2016-06.io.spdk:{name.lower()}"
        where = {"trtype": "TCP", "adrfam": "IPv4", "traddr": address, "trsvcid": str(free_port())}
        disk, namespace = aio(folder, name, mib), {"bdev_name": name}
        if keeps_reservations:
            disk["params"]["uuid"] = str(uuid.uuid4())
            namespace["ptpl_file"] = f"{name}.reservations"
        self.attach = call("bdev_nvme_attach_controller", name=name, subnqn=nqn, **where)
        self.target = launch(
            disk,
            call("nvmf_create_transport", trtype="TCP"),
            call("nvmf_create_subsystem", nqn=nqn, allow_any_host=True),
            call("nvmf_subsystem_add_ns", nqn=nqn, namespace=namespace),
            call("nvmf_subsystem_add_listener", nqn=nqn, listen_address=where),
            name=name,
            flags=["-m", "0x2"],
        )


def enter(namespace):
    """For the calling thread, and those that it starts."""
    assert ctypes.CDLL(None).setns(namespace.fileno(), CLONE_NEWNET) == 0


class Machine:
    def __init__(self, name, address, namespace):
        self.services = [
            call("s3_add_user", name="main", access_key="main", secret_key=SECRET),
            call("s3_add_listener", address=f"{address}:9000"),
            call("metrics_add_listener", address=f"{address}:9001"),
        ]

        def move_in():
            enter(namespace)
            assert ctypes.CDLL(None).unshare(CLONE_NEWUTS) == 0
            socket.sethostname(name)

        self.popen = {"preexec_fn": move_in}


@contextlib.contextmanager
def two_machines():
    """Meanwhile the calling thread is in a third namespace, which has the address HUB and a link to each."""

    def ip(command):
        subprocess.run(["ip", *command.split()], check=True)

    with contextlib.ExitStack() as stack:

        def add_namespace(name):
            ip(f"netns add {name}")
            stack.callback(ip, f"netns delete {name}")
            ip(f"-n {name} link set lo up")
            return stack.enter_context(Path("/run/netns", name).open())

        stack.callback(enter, stack.enter_context(Path("/proc/thread-self/ns/net").open()))
        enter(add_namespace(f"kantele-{os.getpid()}-hub"))
        ip(f"address add {HUB}/32 dev lo")
        machines = []
        for number, host in enumerate(["first", "second"], 1):
            name = f"kantele-{os.getpid()}-{number}"
            machines.append(Machine(host, f"10.77.{number}.2", add_namespace(name)))
            ip(f"link add link{number} up type veth peer name uplink netns {name}")
            ip(f"address add 10.77.{number}.1/24 dev link{number}")
            ip(f"-n {name} address add 10.77.{number}.2/24 dev uplink")
            ip(f"-n {name} link set uplink up")
            ip(f"-n {name} route add default via 10.77.{number}.1")
        yield machines
