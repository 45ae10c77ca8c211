#!/bin/bash
# Installs the last commit by `cargo install`, and the working tree as a Debian package, and tests both.
# The package is installed and run under systemd in the test VM, so this machine stays as it is.
set -euo pipefail
# shellcheck source=scripts/lib/common.sh
. "$(dirname "$0")/lib/common.sh"
# shellcheck source=scripts/lib/test-tools.sh
. "$root/scripts/lib/test-tools.sh"
cd "$root"
scripts/setup.sh
install_test_tools
install_packages systemd
KANTELE_TEST_INSTALL=1 "$venv/bin/pytest" tests/test_install.py "$@"
