#!/bin/bash
# Installs what is missing, builds, and starts the target on its default configuration.
# Arguments go to `kantele`. The config, the state, the data and the secret are kept in the user's data folder.
#
#   --cluster   as the first argument: start etcd and three targets on loopback instead
set -euo pipefail
# shellcheck source=scripts/lib/common.sh
. "$(dirname "$0")/lib/common.sh"
# shellcheck source=scripts/lib/trial-cluster.sh
. "$root/scripts/lib/trial-cluster.sh"

data=${XDG_DATA_HOME:-$HOME/.local/share}/kantele
programs=$(realpath -m "${CARGO_TARGET_DIR:-$root/target}/release")

"$root/scripts/setup.sh"
step "Building (a few minutes the first time)"
cargo build --release --locked --manifest-path "$root/Cargo.toml"

mkdir -p "$(dirname "$data")"
[ -d "$data" ] || mkdir -m 700 "$data"
# Relative paths among the arguments start from the data folder, as those in the config do.
cd "$data"
if [ "${1:-}" = --cluster ]; then
    shift
    mkdir -p cluster
    cd cluster
    run_trial_cluster "$programs" "$@"
    exit
fi
exec "$programs/kantele" --quick-start="$PWD" "$@"
