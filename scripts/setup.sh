#!/bin/bash
# Installs what the build needs. After it, `cargo build --release` builds both programs.
#
#   --with-rbd   build the fallback SPDK with the bdev for Ceph's RBD
set -euo pipefail
# shellcheck source=scripts/lib/common.sh
. "$(dirname "$0")/lib/common.sh"
# shellcheck source=scripts/lib/spdk-fallback.sh
. "$root/scripts/lib/spdk-fallback.sh"

case "$*" in
"") ;;
--with-rbd)
    install_packages librbd-dev librados-dev
    fallback_options=(--with-rbd)
    ;;
*) die "the only option is --with-rbd" ;;
esac

command -v cargo >/dev/null || die "cargo is not installed. Install Rust 1.95 or newer (https://rustup.rs), then run this again"
install_packages gcc libc6-dev pkg-config python3 libclang-dev libnuma-dev libaio-dev liburing-dev uuid-dev \
    libssl-dev libibverbs-dev librdmacm-dev protobuf-compiler

if [ -n "${SPDK_DIR:-}" ]; then
    [ -e "$SPDK_DIR/include/spdk/version.h" ] || die "SPDK_DIR is $SPDK_DIR, which has no include/spdk/version.h"
    step "Using the SPDK in $SPDK_DIR"
elif pkg-config --exists spdk_event; then
    step "Using the SPDK that pkg-config knows, in $(pkg-config --variable=pcfiledir spdk_event)"
else
    mkdir -p "$cache"
    exec 9>"$cache/setup.lock"
    flock 9
    fallback_is_built || build_fallback
    step "Using SPDK 20.07 in $fallback_dir"
fi
