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
    """A target that serves a file over NVMe/TCP. A target with `attach` in its config sees that as the bdev NAMEn1."""

    def __init__(self, launch, folder, name="Shelf", address="127.0.0.1", keeps_reservations=not IS_FALLBACK, mib=512):
        nqn = f"nqn.2016-06.io.spdk:{name.lower()}"
        where = {"trtype": "TCP", "adrfam": "IPv4", "traddr": address, "trsvcid": str(free_port())}
        disk = aio(folder, name, mib)
        namespace = {"bdev_name": name}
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
    """Moves the calling thread, and those that it starts, into a network namespace, which is given as an open file."""
    assert ctypes.CDLL(None).setns(namespace.fileno(), CLONE_NEWNET) == 0


class Machine:
    """A host name and a network namespace. `launch` takes `services` as entries, and `popen` as options."""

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


def ip(arguments):
    subprocess.run(["ip", *arguments.split()], check=True)


@contextlib.contextmanager
def new_namespace(name):
    """A network namespace with only its loopback, as an open file."""
    ip(f"netns add {name}")
    try:
        ip(f"-n {name} link set lo up")
        with Path("/run/netns", name).open() as namespace:
            yield namespace
    finally:
        ip(f"netns delete {name}")


def link_to_hub(name, number):
    """Joins a namespace to the caller's. It gets the address 10.77.NUMBER.2, and routes everything to the caller's."""
    ip(f"link add link{number} up type veth peer name uplink netns {name}")
    ip(f"address add 10.77.{number}.1/24 dev link{number}")
    ip(f"-n {name} address add 10.77.{number}.2/24 dev uplink")
    ip(f"-n {name} link set uplink up")
    ip(f"-n {name} route add default via 10.77.{number}.1")


@contextlib.contextmanager
def two_machines():
    """Yields two machines. Meanwhile the calling thread is in a third namespace, with the address HUB and two links."""
    with contextlib.ExitStack() as stack:
        own_namespace = stack.enter_context(Path("/proc/thread-self/ns/net").open())
        stack.callback(enter, own_namespace)
        hub = stack.enter_context(new_namespace(f"kantele-{os.getpid()}-hub"))
        enter(hub)
        ip(f"address add {HUB}/32 dev lo")

        machines = []
        for number, host_name in enumerate(["first", "second"], 1):
            name = f"kantele-{os.getpid()}-{number}"
            namespace = stack.enter_context(new_namespace(name))
            link_to_hub(name, number)
            machines.append(Machine(host_name, f"10.77.{number}.2", namespace))
        yield machines
