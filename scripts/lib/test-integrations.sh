# shellcheck shell=bash
# Installs what the tests of the fio engine, the alert rules and the dashboard need.

# shellcheck source=scripts/lib/fio-source.sh
. "${root:?}/scripts/lib/fio-source.sh"

install_integrations() {
    prepare_fio_source
    # tests/harness/prometheus.py looks in the same place.
    # Since Debian 13, promtool is a package of its own.
    [ -d "${cache:?}/prometheus" ] || unpack_programs "$cache/prometheus" prometheus:prometheus promtool:promtool
}
