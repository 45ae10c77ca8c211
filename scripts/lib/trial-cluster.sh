# shellcheck shell=bash
# A cluster on loopback, for trying one out: one member of etcd, and three targets with a shard on a file each.

# shellcheck source=scripts/lib/etcd.sh
. "${root:?}/scripts/lib/etcd.sh"

# It is not etcd's usual port, so that the targets cannot join an etcd that this machine has for something else.
trial_etcd_url=http://127.0.0.1:23790
trial_peer_url=http://127.0.0.1:23800
trial_targets=(0 1 2)
# The processes that have been started, in that order.
trial_processes=()

# Beside a config, nothing is made: a store's file that has gone missing must not be replaced by a blank one.
prepare_trial_target() {
    local number=$1 folder=target$1
    [ ! -e "$folder/config.json" ] || return 0
    mkdir -p "$folder"
    truncate --size 16G "$folder/store.img"
    ln -sf ../main.key "$folder/main.key"
    sed "s/:9010/:901$number/g; s/shard0/shard$number/" "$root/configs/cluster.json" >"$folder/config.json"
}

# Starts a program in a folder, and waits until its log has a text. Ctrl-C does not reach it.
start_trial_process() {
    local folder=$1 log=$1/log ready_text=$2
    shift 2
    : >"$log"
    setsid env --chdir="$folder" "$@" >>"$log" 2>&1 &
    trial_processes+=($!)
    until grep -q "$ready_text" "$log"; do
        if ! kill -0 $! 2>/dev/null; then
            tail -n 5 "$log" >&2
            die "$1 has not started; its log is $PWD/$log"
        fi
        sleep 0.1
    done
}

# etcd goes last, so that the targets can end their leases.
stop_trial_processes() {
    local index
    trap '' INT TERM
    for ((index = ${#trial_processes[@]} - 1; index >= 0; index--)); do
        kill "${trial_processes[index]}" 2>/dev/null || true
        wait "${trial_processes[index]}" 2>/dev/null || true
    done
}

suggest_trial_commands() {
    local programs=$1
    cat >&2 <<END
The cluster is ready, on ports 9010, 9011 and 9012; Ctrl-C stops it. Its logs are in $PWD. Try in another terminal:

    export AWS_ENDPOINT_URL=http://127.0.0.1:9010 AWS_ACCESS_KEY_ID=main
    export AWS_SECRET_ACCESS_KEY=\$(cat $(printf %q "$PWD/main.key"))
    $programs/kantele-client mb s3://demo
    echo hello | $programs/kantele-client cp - s3://demo/hello
    AWS_ENDPOINT_URL=http://127.0.0.1:9012 $programs/kantele-client ls s3://demo
    $programs/kantele rpc -s $(printf %q "$PWD/target0/rpc.sock") s3_get_cluster
END
}

# Runs the cluster in the working folder until it is interrupted. Further arguments go to each `kantele`.
run_trial_cluster() {
    local programs=$1 number
    shift
    install_etcd
    umask 077
    [ -s main.key ] || od -An -N20 -tx1 /dev/urandom | tr -d ' \n' >main.key
    mkdir -p etcd
    trap stop_trial_processes EXIT
    trap 'exit 0' INT TERM

    step "Starting etcd"
    start_trial_process etcd "ready to serve client requests" etcd --name trial --data-dir data \
        --listen-client-urls $trial_etcd_url --advertise-client-urls $trial_etcd_url \
        --listen-peer-urls $trial_peer_url --initial-advertise-peer-urls $trial_peer_url \
        --initial-cluster trial=$trial_peer_url
    for number in "${trial_targets[@]}"; do
        step "Starting target $number"
        prepare_trial_target "$number"
        start_trial_process "target$number" "Kantele is ready" \
            "$programs/kantele" --json config.json --no-huge -u -r "$PWD/target$number/rpc.sock" "$@"
    done
    suggest_trial_commands "$(printf %q "$programs")"
    # A target may be stopped to see what happens, and the others go on.
    wait
}
