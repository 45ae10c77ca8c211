# shellcheck shell=bash
# Finds etcd, for the tests and for the trial cluster. tests/harness/etcd.py looks in the same place.

# Makes etcd and etcdctl commands.
install_etcd() {
    PATH=${cache:?}/etcd:$PATH
    { command -v etcd && command -v etcdctl; } >/dev/null ||
        unpack_programs "$cache/etcd" etcd:etcd-server etcdctl:etcd-client
}
