#!/bin/bash
# Installs what is missing, builds, and starts the target on its default configuration.
# Arguments go to `kantele`. The config, the data and the secret are kept in the user's data folder.
set -euo pipefail
# shellcheck source=scripts/lib/common.sh
. "$(dirname "$0")/lib/common.sh"

data=${XDG_DATA_HOME:-$HOME/.local/share}/kantele
programs=$(realpath -m "${CARGO_TARGET_DIR:-$root/target}/release")

"$root/scripts/setup.sh"
step "Building (a few minutes the first time)"
cargo build --release --locked --manifest-path "$root/Cargo.toml"

(
    umask 077
    mkdir -p "$data"
    cd "$data"
    if [ ! -e config.json ]; then
        step "Creating a config, a secret and two sparse files in $data"
        "$root/scripts/prepare-data.sh"
        cp "$root/configs/default.json" config.json
    fi
)

client=$(printf %q "$programs/kantele-client")
step "Starting Kantele on $data/config.json; Ctrl-C stops it. With the default config, try in another terminal:"
cat >&2 <<TRY

    export AWS_ENDPOINT_URL=http://127.0.0.1:9000 AWS_ACCESS_KEY_ID=main
    export AWS_SECRET_ACCESS_KEY=\$(cat $(printf %q "$data/main.key"))
    $client mb s3://demo
    $client cp $(printf %q "$root/README.md") s3://demo/
    $client bench gusli --socket $(printf %q "$data/gusli.sock") --id 11
    $(printf %q "$root/scripts/rpc.py") s3_get_store

TRY
cd "$data"
exec "$programs/kantele" --json config.json --no-huge -u "$@"
