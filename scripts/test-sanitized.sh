#!/bin/bash
# Runs the tests with AddressSanitizer in our Rust and C. Arguments go to pytest.
# SPDK, DPDK and the standard library are not instrumented, and neither is the memory that DPDK hands out.
set -euo pipefail
# shellcheck source=scripts/lib/common.sh
. "$(dirname "$0")/lib/common.sh"
# shellcheck source=scripts/lib/test-tools.sh
. "$root/scripts/lib/test-tools.sh"
cd "$root"

scripts/setup.sh
install_test_tools

# With an explicit platform, the flags leave build scripts and macros alone.
platform=x86_64-unknown-linux-gnu
export CARGO_TARGET_DIR=${CARGO_TARGET_DIR:-$root/target}/sanitized
export KANTELE_PROGRAMS=$CARGO_TARGET_DIR/$platform/debug
# Tests that measure memory skip themselves by this.
export KANTELE_SANITIZED=1
reports=$CARGO_TARGET_DIR/reports
rm -rf "$reports"
mkdir -p "$reports"
# Leaks are not looked for, since SPDK and DPDK leave theirs at exit. Some tests preload a library of their own.
export ASAN_OPTIONS=detect_leaks=0:verify_asan_link_order=0:allocator_may_return_null=1:log_path=$reports/asan

# The stable compiler ships the sanitizer, and takes its flag only with RUSTC_BOOTSTRAP.
sanitized_cargo() {
    RUSTC_BOOTSTRAP=1 RUSTFLAGS="-Zsanitizer=address --cfg sanitized" CFLAGS_x86_64_unknown_linux_gnu=-fsanitize=address \
        cargo "$@" --locked --workspace --target $platform --config profile.dev.opt-level=1
}

status=0
step "Building"
sanitized_cargo build --lib --bins --examples
step "Running the Rust tests"
# The unit tests of spdk-target link without SPDK only if unused code is dropped, which the sanitizer prevents.
sanitized_cargo test --tests --no-fail-fast --exclude spdk-target || status=1
# Python and the C example cannot load an instrumented library. The Rust tests have covered it.
cargo build --locked --package kantele-gusli
cp --remove-destination "$CARGO_TARGET_DIR"/debug/libkantele_gusli.{so,a} "$KANTELE_PROGRAMS"
install_wheel
step "Running the tests of the programs"
"$venv/bin/pytest" "$@" || status=1

# A test that expects a program to fail would not notice a report.
if grep --recursive --files-with-matches 'ERROR: AddressSanitizer' "$reports"; then
    die "AddressSanitizer has found errors, in the reports above"
fi
exit $status
