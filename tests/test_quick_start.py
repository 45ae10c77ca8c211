"""Starting and managing a target with nothing but its program."""

import json
import os
import shutil
import subprocess

import pytest
from harness import PROGRAMS, ROOT, Target, wait_until


@pytest.fixture
def program(folder):
    """A copy that has no checkout near it."""
    return shutil.copy(PROGRAMS / "kantele", folder)


def quick_start(program, folder, *flags):
    """Runs in a network namespace of its own, since the default config has a fixed port."""
    target = Target(folder, [])
    target.rpc_socket.unlink(missing_ok=True)
    isolated = ["unshare", "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
    command = [*isolated, program, "--quick-start", "-r", target.rpc_socket.name, *flags]
    environment = {"HOME": str(folder), "PATH": os.environ["PATH"]}
    with target.log_path.open("w") as log:
        target.process = subprocess.Popen(command, cwd=folder, env=environment, stderr=log)
    return target


def manage(program, target, *arguments, status=0):
    command = [program, "rpc", "-s", target.rpc_socket, *arguments]
    done = subprocess.run(command, cwd=target.folder, env={"PATH": os.environ["PATH"]}, capture_output=True, text=True)
    assert done.returncode == status, done.stderr
    return done.stderr if status else done.stdout


@pytest.mark.skipif(os.getuid() != 0, reason="a network namespace needs root")
def test_one_command_makes_the_files_and_starts_and_later_ones_keep_them(program, folder):
    data = folder / ".local/share/kantele"
    target = quick_start(program, folder).wait_for_start()
    try:
        wait_until(lambda: "Kantele is ready" in target.log, "the start")
        secret = (data / "main.key").read_text()
        assert len(secret) == 40 and secret not in target.log
        manage(program, target, "s3_add_user", "trainer", "TRAINER", "--secret-key", "secret")
        target.kill()
        target = quick_start(program, folder).wait_for_start()
        assert [user["name"] for user in target.rpc("s3_get_users")] == ["trainer", "main"]
        assert (data / "main.key").read_text() == secret
    finally:
        target.stop()

    assert (data / "config.json").read_text() == (ROOT / "configs/default.json").read_text()
    assert not [path for path in [data, *data.iterdir()] if not path.is_socket() and path.stat().st_mode & 0o077]
    (folder / "scripted").mkdir()
    subprocess.run([ROOT / "scripts/prepare-data.sh"], cwd=folder / "scripted", check=True)
    for path in (folder / "scripted").iterdir():
        assert (data / path.name).stat().st_size == path.stat().st_size

    target = quick_start(program, folder, "--wait-for-rpc")
    assert target.process.wait(60) == 1
    assert "cannot heed the folder's state.json" in target.log

    (data / "store.img").unlink()
    target = quick_start(program, folder)
    assert target.process.wait(60) == 1
    assert '"store.img"' in target.log and not (data / "store.img").exists()


def test_the_program_manages_a_target_as_rpc_py_does(launch, program, folder):
    target = launch()
    (folder / "json.py").write_text("raise SystemExit('a file of the working directory was imported')")
    manage(program, target, "bdev_malloc_create", '{"name": "Ram", "num_blocks": 16384, "block_size": 4096}')
    manage(program, target, "gusli_create_export", "11", "Ram", "gusli.sock", "--read-only")
    assert manage(program, target, "gusli_get_exports") == target.rpc_py("gusli_get_exports").stdout
    assert json.loads(manage(program, target, "save_config")) == json.loads(target.rpc_py("save_config").stdout)
    assert "s3_add_key" in manage(program, target, "--help")

    assert manage(program, target, "s3_get_store", status=1) == "kantele rpc: s3_get_store: no store is open\n"
    assert "invalid json_object value" in manage(program, target, "bdev_get_bdevs", "{", status=2)
    target.stop()
    assert "no target answers" in manage(program, target, "s3_get_store", status=1)
