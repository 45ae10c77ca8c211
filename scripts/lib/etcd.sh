# shellcheck shell=bash
# Finds etcd, for the tests and for the trial cluster. tests/harness/etcd.py looks in the same place.

# The packages are only unpacked: installing them would start a server. The programs appear together or not at all.
unpack_etcd() (
    local destination=$1
    mkdir -p "${cache:?}"
    tree=$(mktemp -d "$cache/etcd.XXXXXX")
    trap 'rm -rf "$tree"' EXIT
    apt_update_once
    unpack_package etcd-server "$tree"
    unpack_package etcd-client "$tree"
    mv -T "$tree/usr/bin" "$destination"
)

# Makes etcd and etcdctl commands.
install_etcd() {
    PATH=$cache/etcd:$PATH
    { command -v etcd && command -v etcdctl; } >/dev/null || unpack_etcd "$cache/etcd"
}
