# shellcheck shell=bash
# Shared by the scripts: where things are kept, progress lines, and installing Debian packages.

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/../.." && pwd)
cache=${XDG_CACHE_HOME:-$HOME/.cache}/kantele
export root cache

step() { printf '==> %s\n' "$*" >&2; }
die() {
    printf '%s: %s\n' "$(basename "$0")" "$*" >&2
    exit 1
}

as_root() {
    if [ "$(id -u)" = 0 ]; then
        "$@"
    elif command -v sudo >/dev/null; then
        sudo "$@"
    else
        die "this step needs root, and sudo is not installed. Run as root: $*"
    fi
}

missing_packages() {
    local package
    for package in "$@"; do
        [ "$(dpkg-query -W -f '${db:Status-Status}' "$package" 2>/dev/null)" = installed ] || echo "$package"
    done
}

apt_get() { as_root env DEBIAN_FRONTEND=noninteractive apt-get -q -o DPkg::Lock::Timeout=300 "$@"; }

apt_update_once() {
    [ -n "${apt_updated:-}" ] || apt_get update
    apt_updated=yes
}

install_packages() {
    if ! command -v dpkg-query >/dev/null; then
        step "Not a Debian system: make sure that the equivalents of these are installed: $*"
        return
    fi
    local missing
    mapfile -t missing < <(missing_packages "$@")
    [ ${#missing[@]} -gt 0 ] || return 0
    step "Installing Debian packages: ${missing[*]}"
    apt_update_once
    apt_get install -y --no-remove --no-install-recommends "${missing[@]}"
}

# Unpacks a Debian package into a folder. Unlike installing it, this starts no service.
unpack_package() (
    local package=$1 destination=$2
    command -v dpkg-deb >/dev/null || die "$package is not installed"
    step "Unpacking Debian's $package"
    download=$(mktemp -d)
    trap 'rm -rf "$download"' EXIT
    (cd "$download" && apt-get -q -o "APT::Sandbox::User=$(id -un)" download "$package")
    dpkg-deb -x "$download"/*.deb "$destination"
)

# Makes a folder in the cache with the programs of Debian packages, which appear together or not at all. Each further
# argument is PROGRAM:PACKAGE, and the package is left out if an earlier one has had the program.
unpack_programs() (
    local destination=$1 wanted
    shift
    mkdir -p "$cache"
    tree=$(mktemp -d "$destination.XXXXXX")
    trap 'rm -rf "$tree"' EXIT
    apt_update_once
    for wanted in "$@"; do
        [ -e "$tree/usr/bin/${wanted%:*}" ] || unpack_package "${wanted#*:}" "$tree"
    done
    mv -T "$tree/usr/bin" "$destination"
)

# The Debian mirror that this system's own apt settings name.
debian_mirror() {
    # shellcheck disable=SC2016 # apt expands these
    apt-get indextargets --format '$(REPO_URI)' 'Origin: Debian' 'Label: Debian' | head -n 1
}

# Prints apt options, one a line, for a source list of one entry kept in DIR. The system's lists stay untouched.
private_apt_options() {
    local dir=$1 type=$2 suite=$3 mirror
    mirror=$(debian_mirror)
    if [ -z "$mirror" ]; then
        apt_update_once >&2
        mirror=$(debian_mirror)
    fi
    [ -n "$mirror" ] || die "apt's settings name no Debian mirror"
    mkdir -p "$dir/lists/partial" "$dir/cache/archives/partial"
    echo "$type [signed-by=/usr/share/keyrings/debian-archive-keyring.gpg] $mirror $suite main" >"$dir/sources.list"
    printf -- '-o%s\n' "Dir::Etc::sourcelist=$dir/sources.list" Dir::Etc::sourceparts=- \
        "Dir::State::lists=$dir/lists" "Dir::Cache=$dir/cache" "APT::Sandbox::User=$(id -un)"
}
