# shellcheck shell=bash
# Builds SPDK 20.07, which Debian's ceph source package carries, for machines that have no SPDK of their own.

# spdk-sys/build/locate.rs and scripts/rpc.py look in the same place.
fallback_dir=${cache:?}/spdk-20.07
# Raise this when the recipe changes, so that older builds are replaced.
fallback_recipe=2

fallback_options=()

# A build that has more options than are asked for is kept.
fallback_is_built() { [[ $(cat "$fallback_dir/recipe" 2>/dev/null) == "$fallback_recipe:${fallback_options[*]}"* ]]; }

download_ceph_source() {
    local suite options
    for suite in trixie sid; do
        step "Downloading the ceph source package of Debian $suite (about 150 MB), which carries SPDK 20.07"
        mapfile -t options < <(private_apt_options "$PWD/apt-$suite" deb-src "$suite")
        [ ${#options[@]} -gt 0 ] || break
        if apt-get -q "${options[@]}" update && apt-get -q "${options[@]}" source --download-only --tar-only ceph; then
            return
        fi
    done
    die "could not download Debian's ceph source. Install SPDK 25.09 or newer and set SPDK_DIR instead"
}

compile_spdk() {
    local arch=native
    # A native build dies of SIGILL in the test VM and on older machines.
    [ "$(uname -m)" != x86_64 ] || arch=x86-64-v2
    # glibc 2.36 has its own arc4random.
    sed -i 's/\barc4random(/iscsi_arc4random(/' lib/iscsi/iscsi.c
    # It does not reset a queue's shadow doorbells, so I/O on a virtual drive hangs once a queue has been made again.
    sed -i 's/!ctrlr->cdata.oacs.doorbell_buffer_config/true/' lib/nvme/nvme_ctrlr.c
    ./configure "--target-arch=$arch" --with-uring --with-rdma --without-isal --without-vhost --without-virtio \
        --disable-tests --disable-unit-tests --disable-examples "${fallback_options[@]}" &&
        make -j"$(nproc)"
}

build_fallback() (
    install_packages dpkg-dev debian-archive-keyring xz-utils make g++ meson ninja-build
    work=$(mktemp -d "$cache/build.XXXXXX")
    trap 'rm -rf "$work"' EXIT
    cd "$work" || exit
    download_ceph_source
    step "Unpacking SPDK"
    tar -xf ceph_*.orig.tar.* --wildcards '*/src/spdk' --strip-components=2
    cd spdk || exit

    step "Building SPDK into $fallback_dir (about 2 minutes on 2 cores; log in $cache/spdk-build.log)"
    compile_spdk 2>&1 | tee "$cache/spdk-build.log" | awk 'NR % 20 == 0 { printf "."; fflush() } END { print "" }' >&2 || {
        tail -n 30 "$cache/spdk-build.log" >&2
        die "SPDK did not build"
    }

    mkdir -p "$work/new/lib" "$work/new/scripts"
    cp -rL include "$work/new/"
    cp build/lib/libspdk_*.a dpdk/build/lib/librte_*.a "$work/new/lib/"
    cp -r scripts/rpc scripts/rpc.py scripts/setup.sh scripts/common.sh "$work/new/scripts/"
    cp LICENSE test/bdev/bdevperf/bdevperf.c "$work/new/"
    echo "$fallback_recipe:${fallback_options[*]}" >"$work/new/recipe"
    rm -rf "$fallback_dir"
    mv "$work/new" "$fallback_dir"
)
