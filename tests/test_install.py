"""Both ways of installing. They take minutes to build, so scripts/test-install.sh asks for them."""

import os
import shutil
import subprocess

import harness.target
import pytest
from harness import ROOT
from harness.examples import check_gusli, check_s3, example
from harness.vm import run_in_vm

pytestmark = [
    pytest.mark.skipif(not os.environ.get("KANTELE_TEST_INSTALL"), reason="scripts/test-install.sh runs it"),
    pytest.mark.timeout(3600),
]


def cargo_install(folder, package, **environment):
    command = ["cargo", "install", "--locked", "--git", ROOT.as_uri(), "--root", folder, package]
    environment = {"CARGO_TARGET_DIR": str(ROOT / "target/install")} | os.environ | environment
    return subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)


def test_cargo_installs_programs_that_an_ordinary_user_can_run(launch, folder, monkeypatch):
    without_spdk = {"XDG_CACHE_HOME": str(folder), "SPDK_DIR": "", "PKG_CONFIG_LIBDIR": str(folder)}
    assert "Run scripts/setup.sh" in cargo_install(folder, "kantele", **without_spdk).stderr
    for done in (cargo_install(folder, "kantele-client", **without_spdk), cargo_install(folder, "kantele")):
        assert done.returncode == 0, done.stderr
    monkeypatch.setattr(harness.target, "PROGRAMS", folder / "bin")
    entries = example("default", folder)
    if os.getuid() == 0:
        for path in [folder, *folder.iterdir()]:
            shutil.chown(path, "nobody")
    target = launch(*entries, **({"user": "nobody"} if os.getuid() == 0 else {}))
    check_s3(target, "shm")
    assert check_gusli(target)[0] > 0


def test_the_debian_package_runs_under_systemd():
    package = subprocess.check_output([ROOT / "scripts/package.sh"], text=True).strip()
    run_in_vm("package", KANTELE_PACKAGE=package)
