"""Starting and stopping the target, and what it says when it cannot."""

import os
import signal
import socket
import subprocess
import sys

import pytest
from harness import PROGRAMS, ROOT, SECRET, Target, aio, call, export, malloc, s3_service, wait_until
from harness.examples import check_gusli, check_s3, example
from harness.gusli import WRITE, Client, config_line


@pytest.mark.parametrize("name", ["default", "ram"])
def test_an_example_config_serves_both_ways(launch, folder, name):
    target = launch(*example(name, folder))
    check_s3(target, "shm")
    assert check_gusli(target)[0] > 0


def test_the_version_names_the_linked_spdk():
    assert "SPDK v" in subprocess.check_output([PROGRAMS / "kantele", "--version"], text=True)


@pytest.mark.parametrize(
    ("entries", "flags", "expected"),
    [
        ([export("Nothing")], [], 'gusli_create_export: bdev "Nothing" does not exist'),
        ([call("s3_add_listner", address="127.0.0.1:0")], [], "s3_add_listner: Kantele on SPDK"),
        ([call("s3_add_listener", adress="127.0.0.1:0")], [], "unknown field `adress`"),
        ([call("s3_add_user", name="a", access_key="a", secret_key=[SECRET])], [], "secret_key: it must be a string"),
        (
            [call("bdev_malloc_create", name="Ram", num_blocks=SECRET, blocksize=512)],
            [],
            'given {"blocksize": 512, "name": "...", "num_blocks": "..."}; look its parameters up at https://spdk.io/',
        ),
        ([malloc("Huge", 4096)], [], 'bdev_malloc_create ("Huge"): Cannot allocate memory; give the target more'),
        ([], ["-s", "16"], "memory"),
        ([], ["--s3-cpumask", "0x2"], "names core 1, which -m gives no reactor"),
        ([], ["-r", "missing/rpc"], "cannot use the RPC socket"),
    ],
)
def test_a_bad_start_ends_in_one_message(folder, entries, flags, expected):
    target = Target(folder, entries, flags)
    assert expected in target.refusal()
    assert SECRET not in target.log


def test_a_port_or_an_rpc_socket_in_use_is_named(launch, folder):
    with socket.create_server(("127.0.0.1", 0)) as server:
        address = f"127.0.0.1:{server.getsockname()[1]}"
        message = Target(folder, [call("s3_add_listener", address=address)]).refusal()
    assert f"cannot listen on {address}: Address already in use" in message
    assert "in use by another target" in Target(folder, [], ["-r", launch(name="first").rpc_socket]).refusal()


def test_a_config_loads_as_people_save_it_or_gives_its_line(folder):
    target = Target(folder, [])
    entry = '{"method": "s3_set_options", "params": {"domain": "a.test",}},'
    text = f'\ufeff// mine\r\n{{"subsystems": [{{"subsystem": "s3", /* all */ "config": [\r\n{entry}\r\n]}}]}}\r\n'
    target.write_config = lambda: target.config.write_bytes(text.encode())
    assert target.start().rpc("s3_get_options")["domain"] == "a.test"
    target.stop()
    text = text.replace('"a.test"', "a.test")
    assert "target.json:3:" in target.refusal()


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_ends_it_cleanly_at_any_time(folder, number):
    target = Target(folder, [aio(folder, "Disk0"), *s3_service("Disk0")], ["-m", "0x3"])
    target.write_config()
    for moment in ("Starting SPDK", "Reactor started", "Kantele is ready"):
        target.spawn()
        wait_until(lambda moment=moment: moment in target.log, moment)
        target.process.send_signal(number)
        assert target.process.wait(60) == 0, target.log
        assert not os.path.exists(f"/dev/shm/kantele_trace.pid{target.process.pid}")


def test_a_stop_behind_a_hung_device_has_a_deadline(launch):
    target = launch(malloc("Ram"), *delayed_for_an_hour(), export("Slow"), flags=["--stop-timeout", "1"])
    with Client(config_line(target.gusli_socket)) as client:
        client.submit(WRITE, (0, 4096, 0))
        wait_until(lambda: not client.poll(10) and target.rpc("gusli_get_exports")[0]["bounced_bytes"], "the write")
        process, target.process = target.process, None
        process.terminate()
        assert process.wait(60) == 1 and "gave up stopping" in target.log


def delayed_for_an_hour():
    latencies = {f"{kind}_{side}_latency": 3600 * 10**6 for kind in ("avg", "p99") for side in ("read", "write")}
    return [call("bdev_delay_create", base_bdev_name="Ram", name="Slow", **latencies)]


def test_the_example_of_the_docs_reads_tensors_through_nixl(launch, folder):
    target = launch(*example("default", folder))
    command = [sys.executable, ROOT / "examples/tensors_over_gusli.py", "-s", target.rpc_socket]
    assert "3 tensors are equal" in subprocess.check_output(command, env=target.environment(), text=True)
