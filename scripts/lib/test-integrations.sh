# shellcheck shell=bash
# Installs what the tests of the fio engine, the alert rules and the dashboard need.

# shellcheck source=scripts/lib/fio-source.sh
. "${root:?}/scripts/lib/fio-source.sh"

# Debian's package is only unpacked, since installing it would start a service.
unpack_prometheus() (
    local destination=$1
    step "Unpacking Debian's Prometheus into $destination"
    mkdir -p "${cache:?}"
    work=$(mktemp -d "$cache/prometheus.XXXXXX")
    trap 'rm -rf "$work"' EXIT
    cd "$work" || exit
    apt_update_once
    apt-get -q -o "APT::Sandbox::User=$(id -un)" download prometheus
    dpkg-deb -x prometheus_*.deb tree
    # Since Debian 13, promtool is a package of its own.
    if [ ! -e tree/usr/bin/promtool ]; then
        apt-get -q -o "APT::Sandbox::User=$(id -un)" download promtool
        dpkg-deb -x promtool_*.deb tree
    fi
    mv -T tree/usr/bin "$destination"
)

install_integrations() {
    prepare_fio_source
    # tests/harness/prometheus.py looks in the same place.
    [ -d "$cache/prometheus" ] || unpack_prometheus "$cache/prometheus"
}
