#!/bin/bash
# Installs what is missing, and runs the lints and every test.
#
#   --quick      the lints, the Rust tests, and a smoke test of the programs
#   ARGUMENTS    the lints, the Rust tests, and pytest with these arguments
set -euo pipefail
# shellcheck source=scripts/lib/common.sh
. "$(dirname "$0")/lib/common.sh"
# shellcheck source=scripts/lib/test-tools.sh
. "$root/scripts/lib/test-tools.sh"
cd "$root"
export AWS_EC2_METADATA_DISABLED=true

if [ "$*" = --quick ]; then
    is_quick=yes
    set -- tests/test_structure.py tests/test_smoke.py
fi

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

[ -n "${is_quick:-}" ] || install_wheel

step "Running the tests of the programs"
cargo build --locked --workspace --lib --bins --examples
"$venv/bin/pytest" "$@"

# What users run differs: it is optimised across crates, has no debug assertions, and aborts on a panic.
if [ $# -eq 0 ]; then
    step "Building the release profile, and smoke-testing it"
    cargo build --release --locked
    KANTELE_PROGRAMS=$(realpath "${CARGO_TARGET_DIR:-target}/release") \
        "$venv/bin/pytest" tests/test_smoke.py tests/test_store_image.py
fi
