#!/bin/bash
# Installs what is missing, and runs the lints and every test. Arguments go to pytest.
set -euo pipefail
# shellcheck source=scripts/lib/common.sh
. "$(dirname "$0")/lib/common.sh"
# shellcheck source=scripts/lib/test-tools.sh
. "$root/scripts/lib/test-tools.sh"
cd "$root"
export AWS_EC2_METADATA_DISABLED=true

scripts/setup.sh
install_test_tools

step "Linting"
cargo fmt --all --check
rustfmt --check --edition 2024 fuzz/fuzz_targets/*.rs
shellcheck --external-sources .ci/run scripts/run-in-vm scripts/*.sh scripts/lib/*.sh packaging/post*
"$venv/bin/ruff" check
"$venv/bin/ruff" format --check
"$venv/bin/mypy"
cargo clippy --locked --workspace --all-targets -- -D warnings

step "Running the Rust tests"
cargo test --locked --workspace

step "Running the tests of the programs, with other people's clients and in the VM"
cargo build --locked --workspace --lib --bins --examples
"$venv/bin/pytest" "$@"
