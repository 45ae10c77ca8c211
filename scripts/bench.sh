#!/bin/bash
# Measures Kantele beside its peers and limits in one run, and writes a table and a chart to target/bench.
# It needs two idle cores and micromamba, and takes over an hour. `scripts/bench.sh --help` shows how to run a part.
# With `--against DIR` it measures this build beside the programs in DIR instead, and needs no peers.
set -euo pipefail
# shellcheck source=scripts/lib/common.sh
. "$(dirname "$0")/lib/common.sh"
# shellcheck source=scripts/lib/test-tools.sh
. "$root/scripts/lib/test-tools.sh"
export BENCH_CALLED_IN=$PWD
cd "$root"
export AWS_EC2_METADATA_DISABLED=true KANTELE_PROGRAMS=${CARGO_TARGET_DIR:-$root/target}/release

install_s3_peers() {
    [ ! -e "$cache/peers/bin/garage" ] || return 0
    command -v micromamba >/dev/null || die "micromamba is not installed; it fetches the peers from conda-forge"
    step "Installing MinIO, SeaweedFS and Garage into $cache/peers"
    micromamba create -q -y -p "$cache/peers" -c conda-forge minio-server seaweedfs garage
}

install_copy_tools() {
    [ ! -e "$cache/copy-tools/bin/s5cmd" ] || return 0
    step "Installing s5cmd and rclone into $cache/copy-tools"
    micromamba create -q -y -p "$cache/copy-tools" -c conda-forge s5cmd rclone
}

# SPDK 20.07 comes without bdevperf, so it is built here, with a patch that lets it run without huge pages.
build_bdevperf_for_20_07() {
    local spdk=${SPDK_DIR:-$cache/spdk-20.07}
    cc -O2 -w -D_GNU_SOURCE -I"$spdk/include" "$spdk/bdevperf.c" bench/bdevperf_no_huge.c -o "$BDEVPERF" -L"$spdk/lib" \
        -Wl,--wrap=rte_eal_init,--wrap=spdk_zmalloc,--whole-archive \
        -lspdk_{bdev_malloc,bdev_null,event,event_bdev,event_accel,event_sock,event_vmd,accel,bdev,conf,env_dpdk} \
        -lspdk_{json,jsonrpc,log,notify,rpc,sock,thread,trace,util,vmd} -lrte_{eal,mempool,mempool_ring,ring,mbuf} \
        -lrte_{bus_pci,pci,kvargs,telemetry} -Wl,--no-whole-archive -lnuma -luuid -lcrypto -ldl -lm -lpthread
}

find_bdevperf() {
    export BDEVPERF=${SPDK_DIR:-}/build/examples/bdevperf
    if "$KANTELE_PROGRAMS/kantele" --version | grep -q 'SPDK v20.07'; then
        BDEVPERF=$KANTELE_PROGRAMS/bdevperf
        build_bdevperf_for_20_07
    fi
    [ -x "$BDEVPERF" ] || die "set SPDK_DIR to the tree that SPDK was built in, which has bdevperf"
}

needs_limits=yes
needs_s3_peers=yes
for argument in "$@"; do
    case $argument in
    --against | --against=*)
        needs_limits=no
        needs_s3_peers=no
        ;;
    --no-peers) needs_s3_peers=no ;;
    esac
done

scripts/setup.sh
install_test_tools
if [ "$needs_s3_peers" = yes ]; then
    install_s3_peers
fi

install_wheel

step "Building"
cargo build --release --locked --workspace --lib --bins --example scale
if [ "$needs_limits" = yes ]; then
    install_packages nginx-light fio
    install_copy_tools
    find_bdevperf
fi

PATH=$cache/peers/bin:$cache/copy-tools/bin:$PATH:/usr/sbin PYTHONPATH=tests exec "$venv/bin/python" -m bench "$@"
