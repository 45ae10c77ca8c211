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
    """A target that serves files over NVMe/TCP. A target with `attach` in its config sees them as NAMEn1, NAMEn2...

    `keeps_reservations` is for its one file, or is a list with an entry for each of several.
    """

    def __init__(self, launch, folder, name="Shelf", address="127.0.0.1", keeps_reservations=not IS_FALLBACK, mib=512):
        nqn = f"nqn.2016-06.io.spdk:{name.lower()}"
        self.port = free_port()
        where = {"trtype": "TCP", "adrfam": "IPv4", "traddr": address, "trsvcid": str(self.port)}
        disks = []
        namespaces = []
        is_for_several = isinstance(keeps_reservations, list)
        for number, keeps in enumerate(keeps_reservations if is_for_several else [keeps_reservations]):
            disk_name = f"{name}{number or ''}"
            disks.append(aio(folder, disk_name, mib))
            namespace = {"bdev_name": disk_name}
            if keeps:
                namespace["ptpl_file"] = f"{disk_name}.reservations"
            # SPDK 20.07 takes no UUID. It claims to keep its reservations all the same, and then cannot restart.
            if keeps and not IS_FALLBACK:
                disks[-1]["params"]["uuid"] = str(uuid.uuid4())
            namespaces.append(call("nvmf_subsystem_add_ns", nqn=nqn, namespace=namespace))
        self.attach = call("bdev_nvme_attach_controller", name=name, subnqn=nqn, **where)
        self.target = launch(
            *disks,
            call("nvmf_create_transport", trtype="TCP"),
            call("nvmf_create_subsystem", nqn=nqn, allow_any_host=True),
            *namespaces,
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
        self.name = name
        self.address = address
        self.namespace_path = namespace.name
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
    def cut_off(self, *ports):
        """Drops whatever the machine sends to these TCP ports, and whatever comes from them."""
        listed = ", ".join(map(str, ports))
        rules = f"""table ip cut {{
            chain out {{ type filter hook output priority 0; tcp dport {{ {listed} }} drop; }}
            chain in {{ type filter hook input priority 0; tcp sport {{ {listed} }} drop; }}
        }}"""
        nft = ["nsenter", f"--net={self.namespace_path}", "nft"]
        subprocess.run([*nft, "-f", "-"], input=rules, text=True, check=True)
        try:
            yield
        finally:
            subprocess.run([*nft, "delete table ip cut"], check=True)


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
def machines_on_hub(*host_names):
    """Yields machines. Meanwhile the calling thread is in one more namespace, with the address HUB, that links them."""
    with contextlib.ExitStack() as stack:
        own_namespace = stack.enter_context(Path("/proc/thread-self/ns/net").open())
        stack.callback(enter, own_namespace)
        hub = stack.enter_context(new_namespace(f"kantele-{os.getpid()}-hub"))
        enter(hub)
        ip(f"address add {HUB}/32 dev lo")
        Path("/proc/sys/net/ipv4/ip_forward").write_text("1")

        machines = []
        for number, host_name in enumerate(host_names, 1):
            name = f"kantele-{os.getpid()}-{number}"
            namespace = stack.enter_context(new_namespace(name))
            link_to_hub(name, number)
            machines.append(Machine(host_name, f"10.77.{number}.2", namespace))
        yield machines
