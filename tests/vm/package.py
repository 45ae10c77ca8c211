"""The Debian package, installed in the VM and started by a systemd of its own."""

import os
import socket
import subprocess
from pathlib import Path

import pytest
from harness import ROOT, wait_until

SOCKET = "/run/kantele/gusli.sock"


@pytest.fixture(scope="module")
def inside():
    """Runs a shell command beside the service, and returns its output."""
    subprocess.run(["dpkg", "--install", os.environ["KANTELE_PACKAGE"]], check=True)
    for unit in ("kantele.service", "kantele.socket"):
        Path(f"/etc/systemd/system/{unit}.d").mkdir()
        # Nothing else of the host's is to be started.
        Path(f"/etc/systemd/system/{unit}.d/alone.conf").write_text("[Unit]\nDefaultDependencies=no\n")
    boot = "mount -t cgroup2 none /sys/fs/cgroup && exec /lib/systemd/systemd --unit=kantele.service"
    holder = subprocess.Popen(
        ["unshare", "--pid", "--kill-child", "--mount-proc", "sh", "-c", boot], env=os.environ | {"container": "test"}
    )
    children = Path(f"/proc/{holder.pid}/task/{holder.pid}/children")
    init = wait_until(lambda: children.read_text().strip(), "systemd")
    wait_until(Path("/var/lib/kantele/rpc.sock").exists, "the service", 200)
    yield lambda command: subprocess.check_output(
        ["nsenter", "-t", init, "-p", "-m", "sh", "-ec", f"cd /tmp; {command}"], text=True
    )
    holder.kill()


def as_user(command):
    return f"setpriv --reuid 4711 --regid 4711 --groups kantele {command}"


def test_the_service_is_not_root_and_proves_the_buffers_of_another_user(inside):
    assert inside("ps -o user= -p $(systemctl show -P MainPID kantele)") == "kantele\n"
    assert "verified" in inside(
        as_user(f"kantele-client bench gusli --socket {SOCKET} --id 11 --stock --verify --span 1m --seconds 0.1")
    )


def test_that_user_copies_by_shared_memory_and_the_data_survives_a_restart(inside):
    settings = "export AWS_ENDPOINT_URL=http://127.0.0.1:9000 AWS_ACCESS_KEY_ID=main "
    settings += "AWS_SECRET_ACCESS_KEY=$(cat /var/lib/kantele/main.key); "
    assert "by shm" in inside(
        settings + "kantele-client mb demo; " + as_user("kantele-client cp /usr/bin/kantele-client s3://demo/")
    )
    inside("systemctl stop kantele; test $(systemctl show -P Result kantele) = success; systemctl start kantele")
    wait_until(Path("/var/lib/kantele/rpc.sock").exists, "the service", 200)
    inside(settings + as_user("kantele-client cp s3://demo/kantele-client copy") + "; cmp copy /usr/bin/kantele-client")
    assert '"objects": 1' in inside("HOME=/nonexistent kantele-rpc -s /var/lib/kantele/rpc.sock s3_get_store")


def test_with_the_socket_unit_a_kill_refuses_no_connection_and_forgets_no_user(inside):
    inside("systemctl stop kantele; systemctl start kantele.socket kantele")
    wait_until(Path("/var/lib/kantele/rpc.sock").exists, "the service", 200)
    inside("kantele rpc -s /var/lib/kantele/rpc.sock s3_add_user later later --secret-key secret")
    main_process = inside("systemctl show -P MainPID kantele")
    inside("systemctl kill -s KILL kantele")
    wait_until(lambda: inside("systemctl show -P MainPID kantele") != main_process, "the kill")
    socket.create_connection(("127.0.0.1", 9000)).close()
    inside(
        "AWS_ACCESS_KEY_ID=later AWS_SECRET_ACCESS_KEY=secret kantele-client --endpoint-url http://127.0.0.1:9000 ls"
    )


def test_the_c_library_and_the_completions_work(inside):
    inside(f"cc {ROOT}/client/gusli/examples/round_trip.c -lkantele_gusli -o round_trip")
    assert "read back" in inside(as_user(f"./round_trip '11 N W N {SOCKET} -' 11"))
    for program in ("kantele", "kantele-client"):
        assert program in inside(f"bash -c '. /usr/share/bash-completion/completions/{program}; complete -p {program}'")
