"""The configs in configs/, as targets."""

import json
import socket
import subprocess

from .target import ROOT, SECRET


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def example(name, folder, **replacements):
    """Its entries, with the files that it needs made in the folder, and free ports in place of its own."""
    subprocess.run([ROOT / "scripts/prepare-data.sh"], cwd=folder, check=True)
    (folder / "main.key").write_text(SECRET)
    text = (ROOT / f"configs/{name}.json").read_text()
    for old, new in ({":9000": ":0", ":9001": ":0"} | replacements).items():
        text = text.replace(old, str(new))
    return [entry for subsystem in json.loads(text)["subsystems"] for entry in subsystem["config"]]


def check_s3(target, transport):
    target.client("mb", "s3://checked")
    flags = ["--size", "1500001", "--threads", 2, "--objects", 2, "--verify", "--json"]
    result = json.loads(target.client("bench", "s3", "checked", *flags))
    assert (result["transport"], result["fallbacks"], result["read"]["operations"]) == (transport, [], 4)


def check_gusli(target, *flags):
    """Returns how the export's counts of direct and of bounced bytes have grown."""

    def counts():
        (export,) = target.rpc("gusli_get_exports")
        return export["direct_bytes"], export["bounced_bytes"]

    before, work = counts(), ["--pattern", "randrw", "--size", "128k", "--depth", 16, "--span", "8m", "--seconds", 0.3]
    target.client(
        "bench", "gusli", "--socket", target.gusli_socket, "--id", 11, "--threads", 2, "--verify", *work, *flags
    )
    return tuple(after - earlier for after, earlier in zip(counts(), before, strict=True))
