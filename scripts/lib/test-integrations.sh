# shellcheck shell=bash
# Installs what the tests of the fio engine, the alert rules and the dashboard need.

# shellcheck source=scripts/lib/fio-source.sh
. "${root:?}/scripts/lib/fio-source.sh"

# Only the programs are kept, and they appear together or not at all.
unpack_prometheus() (
    local destination=$1
    mkdir -p "${cache:?}"
    tree=$(mktemp -d "$cache/prometheus.XXXXXX")
    trap 'rm -rf "$tree"' EXIT
    apt_update_once
    unpack_package prometheus "$tree"
    # Since Debian 13, promtool is a package of its own.
    [ -e "$tree/usr/bin/promtool" ] || unpack_package promtool "$tree"
    mv -T "$tree/usr/bin" "$destination"
)

install_integrations() {
    prepare_fio_source
    # tests/harness/prometheus.py looks in the same place.
    [ -d "$cache/prometheus" ] || unpack_prometheus "$cache/prometheus"
}
