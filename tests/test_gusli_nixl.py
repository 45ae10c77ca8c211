"""NVIDIA's unmodified client against the target."""

import os
import subprocess
import sys

import pytest
from harness import ROOT, aio, export, malloc, random_bytes
from harness.gusli import NOBODY, READ, Client, as_nobody, config_line, counts
from harness.target import MIB


def nixl(address, *arguments):
    """Runs harness/nixl_client.py, whose arguments are the processes, the rounds, and perhaps a user."""
    command = [sys.executable, "-m", "harness.nixl_client", *map(str, [address, *arguments])]
    done = subprocess.run(command, cwd=ROOT / "tests", capture_output=True, text=True, timeout=280)
    assert done.returncode == 0, done.stdout[-2000:] + done.stderr[-6000:]


@pytest.mark.parametrize("address", [None, "t127.0.6.1", "u127.0.6.1"])
def test_round_trip(launch, folder, address):
    addresses = {"tcp_address": "127.0.6.1", "udp_address": "127.0.6.1"}
    target = launch(aio(folder, "Disk"), export("Disk", cookie="sesame", **addresses))
    nixl(address or target.gusli_socket, 1, 2)
    with (folder / "Disk.img").open("rb") as file:
        assert file.read(MIB) == random_bytes(MIB, 100)
    assert (counts(target)["direct_bytes"], counts(target)["errors"]) == (4 * MIB, 0)


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can be both")
@pytest.mark.parametrize("user", ["root", "nobody"])
def test_eight_processes_get_their_own_data_in_fifty_rounds(launch, folder, user):
    if user == "nobody":
        target = launch(malloc("Ram"), export("Ram"), **as_nobody(folder))
        nixl(target.gusli_socket, 8, 50, NOBODY)
    else:
        target = launch(malloc("Ram"), export("Ram"))
        nixl(target.gusli_socket, 8, 50)
    assert (counts(target)["writes"], counts(target)["errors"]) == (8 * 50 * 256, 0)
    with Client(config_line(target.gusli_socket), size=8 * MIB) as client:
        assert client.run(READ, (0, 8 * MIB, 0)) == 0
        assert client.bytes.tobytes() == b"".join(random_bytes(MIB, 4900 + place) for place in range(8))


def test_the_example_in_the_manual(launch):
    target = launch(malloc("Ram"), export("Ram", id="21", cookie="sesame"))
    example = (ROOT / "docs/gusli.md").read_text().split("```python")[1].split("```")[0]
    command = [sys.executable, "-c", example.replace("/tmp/gusli.sock", str(target.gusli_socket))]
    assert "b'hello'" in subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True, timeout=120).stdout
