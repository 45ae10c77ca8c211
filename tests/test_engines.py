"""The adapters, each against the real library. They run in the environment that has those."""

import os
import subprocess

import pytest
from harness import ROOT
from harness.engines import ENGINES, engine_environment


def run_with_engines(module):
    command = [ENGINES / "bin/python", "-m", "pytest", "-p", "no:cacheprovider", "-v", f"tests/engines/{module}.py"]
    assert subprocess.run(command, cwd=ROOT, env=engine_environment(os.environ)).returncode == 0


@pytest.mark.parametrize("module", ["with_torch", "with_lmcache", "with_vllm", "with_sglang"])
def test_adapter(module):
    run_with_engines(module)


@pytest.mark.skipif(not os.environ.get("KANTELE_TEST_VLLM"), reason="scripts/test-vllm.sh runs it")
@pytest.mark.timeout(1800)
def test_a_whole_vllm():
    run_with_engines("whole_vllm")
