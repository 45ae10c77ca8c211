#!/bin/bash
# Runs real vLLM on the CPU twice, with its weights and its KV cache in Kantele. The second process must hit the cache,
# and give the same text. It downloads HuggingFaceTB/SmolLM2-135M-Instruct.
set -euo pipefail
# shellcheck source=scripts/lib/common.sh
. "$(dirname "$0")/lib/common.sh"
# shellcheck source=scripts/lib/test-tools.sh
. "$root/scripts/lib/test-tools.sh"
cd "$root"
export AWS_EC2_METADATA_DISABLED=true KANTELE_TEST_VLLM=yes

scripts/setup.sh
install_test_tools
install_wheel
cargo build --locked --workspace --bins
PYTEST_ADDOPTS=--capture=no exec "$venv/bin/pytest" tests/test_engines.py -k test_a_whole_vllm
