# shellcheck shell=bash
# Gets the source of the installed Debian package of fio, whose headers an external engine is compiled against.

download_fio_source() {
    local version=$1 release suite options
    release=$(sed -n 's/^VERSION_CODENAME=//p' /etc/os-release)
    for suite in "$release" "$release-backports" sid; do
        mapfile -t options < <(private_apt_options "$PWD/apt-$suite" deb-src "$suite")
        [ ${#options[@]} -gt 0 ] || break
        if apt-get -qq "${options[@]}" update && apt-get -qq "${options[@]}" source --download-only "fio=$version"; then
            return
        fi
    done
    die "could not download Debian's source of fio $version. Upgrade fio, or name its source with --source"
}

configure_fio_source() (
    local version=$1 destination=$2
    install_packages dpkg-dev debian-archive-keyring xz-utils make gcc
    mkdir -p "${cache:?}"
    work=$(mktemp -d "$cache/fio.XXXXXX")
    trap 'rm -rf "$work"' EXIT
    cd "$work" || exit
    step "Downloading and configuring the source of fio $version, in $destination"
    download_fio_source "$version"
    # apt has checked the files against Debian's signed index.
    dpkg-source --no-check -q -x fio_*.dsc source
    cd source || exit
    { ./configure --disable-native && sh FIO-VERSION-GEN; } >"$work/log" 2>&1 || {
        tail -n 30 "$work/log" >&2
        die "fio's source did not configure"
    }
    mv -T "$work/source" "$destination"
)

# Installs fio if it is missing, and sets fio_source to a configured source tree of its version.
prepare_fio_source() {
    command -v dpkg-query >/dev/null || die "this is not a Debian system: name fio's source with --source"
    command -v fio >/dev/null || install_packages fio
    if [ -n "$(missing_packages fio)" ] || [ ! "$(command -v fio)" -ef /usr/bin/fio ]; then
        die "$(command -v fio) is not Debian's fio: name its source with --source"
    fi
    local version
    version=$(dpkg-query -W -f '${source:Version}' fio)
    fio_source=$cache/fio-$version
    [ -d "$fio_source" ] || configure_fio_source "$version" "$fio_source"
}
