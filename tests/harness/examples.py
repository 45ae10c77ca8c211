"""The configs in configs/, as targets."""

import collections
import json
import socket
import subprocess

from .target import ROOT, SECRET

# A caller may ask for several ports before it listens on any, and the kernel may offer one of them twice.
RECENT_PORTS = collections.deque(maxlen=100)


def free_port():
    """A port on loopback that nothing listens on at the moment, and that has not just been given out."""
    while True:
        with socket.create_server(("127.0.0.1", 0)) as server:
            _host, port = server.getsockname()
        if port not in RECENT_PORTS:
            RECENT_PORTS.append(port)
            return port


def example(name, folder, **replacements):
    """The entries of configs/NAME.json, with free ports in place of its own. The files that it needs are made."""
    subprocess.run([ROOT / "scripts/prepare-data.sh"], cwd=folder, check=True)
    (folder / "main.key").write_text(SECRET)
    text = (ROOT / f"configs/{name}.json").read_text()
    any_ports = {":9000": ":0", ":9001": ":0"}
    for old, new in (any_ports | replacements).items():
        text = text.replace(old, str(new))
    entries = []
    for subsystem in json.loads(text)["subsystems"]:
        entries += subsystem["config"]
    return entries


def check_s3(target, transport):
    """Writes and verifies some objects with our client, which must choose this transport and keep to it."""
    target.client("mb", "s3://checked")
    flags = ["--size", "1500001", "--threads", 2, "--objects", 2, "--verify", "--json"]
    result = json.loads(target.client("bench", "s3", "checked", *flags))
    assert result["transport"] == transport
    assert result["fallbacks"] == []
    assert result["read"]["operations"] == 4


def check_gusli(target, *flags):
    """Writes and verifies the only export. Returns by how much its counts of direct and of bounced bytes have grown."""
    where = ["--socket", target.gusli_socket, "--id", 11]
    work = ["--pattern", "randrw", "--size", "128k", "--depth", 16, "--span", "8m", "--seconds", 0.3, "--threads", 2]
    (before,) = target.rpc("gusli_get_exports")
    target.client("bench", "gusli", *where, "--verify", *work, *flags)
    (after,) = target.rpc("gusli_get_exports")
    direct_bytes = after["direct_bytes"] - before["direct_bytes"]
    bounced_bytes = after["bounced_bytes"] - before["bounced_bytes"]
    return direct_bytes, bounced_bytes
