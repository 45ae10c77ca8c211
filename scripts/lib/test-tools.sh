# shellcheck shell=bash
# Installs what the tests need beside the build: linters, other people's clients, and the VM.

# shellcheck source=scripts/lib/test-clients.sh
. "${root:?}/scripts/lib/test-clients.sh"
# shellcheck source=scripts/lib/etcd.sh
. "$root/scripts/lib/etcd.sh"
# shellcheck source=scripts/lib/test-integrations.sh
. "$root/scripts/lib/test-integrations.sh"

venv=${cache:?}/venv
engines=$cache/engines

install_emulator() {
    command -v qemu-system-x86_64 >/dev/null && return
    # Debian 12's own QEMU would make apt remove a qemu-utils that came from backports.
    if [[ $(dpkg-query -W -f '${Version}' qemu-utils 2>/dev/null) != *bpo* ]]; then
        install_packages qemu-system-x86
        return
    fi
    local suite list=/etc/apt/sources.list.d/kantele-backports.list
    suite=$(sed -n 's/^VERSION_CODENAME=//p' /etc/os-release)-backports
    step "Installing qemu-system-x86 from $suite"
    apt_update_once
    if ! apt-cache policy | grep "n=$suite" >/dev/null; then
        echo "deb $(debian_mirror) $suite main" | as_root tee "$list" >/dev/null
        apt_get update
    fi
    apt_get install -y --no-remove --no-install-recommends -t "$suite" qemu-system-x86
    as_root rm -f "$list"
}

install_python_tools() {
    local wanted
    wanted=$(cat "${root:?}"/tests/requirements*.txt | sha256sum)
    [ "$(cat "$venv/installed" 2>/dev/null)" != "$wanted" ] || return 0
    step "Installing the Python packages of tests/requirements*.txt into $venv"
    python3 -c 'import ensurepip' 2>/dev/null || install_packages python3-venv
    python3 -m venv --clear "$venv"
    "$venv/bin/pip" install -q --disable-pip-version-check -r "$root/tests/requirements.txt"
    "$venv/bin/pip" install -q --disable-pip-version-check --no-deps -r "$root/tests/requirements-no-deps.txt"
    rm -rf "$cache/multi-storage-client"
    "$venv/bin/pip" install -q --disable-pip-version-check --no-deps --target "$cache/multi-storage-client" \
        -r "$root/tests/requirements-multi-storage-client.txt"
    echo "$wanted" >"$venv/installed"
}

# NVIDIA's cuObject library, under NVIDIA's licence. Where it cannot be had, the file `missing` tells the tests why.
install_cuobject() {
    local folder=$cache/cuobject
    # The last has cuda.h. Their dependencies stay out, so that the verbs are the system's.
    local packages=(libcuobjclient{,-dev}"=1.1.0.44" libcufile{,-dev}"=1.17.0.44" cuda-cudart-dev_linux-64=13.2)
    [ "$(cat "$folder/installed" 2>/dev/null)" != "${packages[*]}" ] || return 0
    step "Installing NVIDIA's cuObject library from conda-forge into $folder"
    rm -rf "$folder"
    mkdir -p "$folder"
    if ! command -v micromamba >/dev/null; then
        echo "micromamba is not installed" | tee "$folder/missing" >&2
    elif ! micromamba create -q -y -p "$folder/packages" -c conda-forge --no-deps "${packages[@]}"; then
        echo "micromamba could not get it from there" | tee "$folder/missing" >&2
    else
        ln -s packages/targets/x86_64-linux/{include,lib} "$folder"
        echo "${packages[*]}" >"$folder/installed"
    fi
}

# torch, the serving engines and their peers. They get only the dependencies that a machine without a GPU needs.
install_engines() {
    local packages=(python=3.12 pytorch-cpu=2.13.0 valkey-server=9 minio-server uv) wanted
    wanted="${packages[*]} $(sha256sum <"$root/tests/engines/requirements.txt")"
    [ "$(cat "$engines/installed" 2>/dev/null)" != "$wanted" ] || return 0
    command -v micromamba >/dev/null || die "micromamba is not installed; it fetches torch from conda-forge"
    step "Installing torch, LMCache, vLLM and SGLang into $engines"
    rm -rf "$engines"
    micromamba create -q -y -p "$engines" -c conda-forge "${packages[@]}"
    "$engines/bin/uv" pip install -q --system-certs --no-cache --compile-bytecode --no-deps \
        --python "$engines/bin/python" -r "$root/tests/engines/requirements.txt"
    echo "$wanted" >"$engines/installed"
}

# Builds the wheel as `pip install git+URL` does, from a repository that has the working tree as its only commit.
# Both environments get that one wheel.
install_wheel() {
    step "Building the Python package, and installing it outside the checkout"
    local folder environment
    folder=$(mktemp -d)
    git init -q "$folder/source"
    git -C "$root" ls-files -z --cached --others --exclude-standard |
        tar -C "$root" --null --ignore-failed-read -cf - -T - | tar -C "$folder/source" -xf -
    git -C "$folder/source" add -A
    git -C "$folder/source" -c user.name=test -c user.email=test@localhost commit -q --no-gpg-sign -m snapshot
    CARGO_TARGET_DIR=$(realpath -m "${CARGO_TARGET_DIR:-$root/target}") \
        "$venv/bin/pip" wheel -q --no-cache-dir --no-deps -w "$folder" "git+file://$folder/source"
    for environment in "$venv" "$engines"; do
        "$environment/bin/python" -m pip install -q --root-user-action=ignore --force-reinstall "$folder"/*-abi3-*.whl
    done
    rm -rf "$folder"
}

install_test_tools() {
    install_packages shellcheck strace rclone openssl kmod iproute2 xz-utils zstd ibverbs-providers perftest make g++
    install_packages e2fsprogs mount libfaketime nftables
    install_etcd
    install_emulator
    install_python_tools
    install_engines
    install_cuobject
    install_clients
    install_integrations
    # The VM downloads its kernel through apt's lists.
    [ -e "$cache/vm/linux-image-amd64/vmlinux" ] || apt_update_once
}
