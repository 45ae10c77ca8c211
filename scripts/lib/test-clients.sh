# shellcheck shell=bash
# Installs the clients and the proxy that the tests of S3 use, and that are not Python packages.

install_javascript_clients() {
    local folder=${cache:?}/javascript source=${root:?}/tests/javascript wanted
    command -v node >/dev/null || install_packages nodejs
    command -v npm >/dev/null || install_packages npm
    wanted=$(cat "$source"/package{,-lock}.json | sha256sum)
    [ "$(cat "$folder/installed" 2>/dev/null)" != "$wanted" ] || return 0
    step "Installing the JavaScript packages of tests/javascript/package-lock.json into $folder"
    rm -rf "$folder"
    mkdir -p "$folder"
    cp "$source"/package{,-lock}.json "$folder"
    npm ci --prefix "$folder" --ignore-scripts --no-audit --no-fund --no-update-notifier --loglevel=error
    echo "$wanted" >"$folder/installed"
}

# The package is only unpacked: installing it would start a web server on port 80.
install_nginx() {
    local folder=${cache:?}/nginx
    if [ -x "$folder/usr/sbin/nginx" ] || [ -x /usr/sbin/nginx ] || command -v nginx >/dev/null; then
        return
    fi
    apt_update_once
    unpack_package nginx "$folder"
}

install_clients() {
    install_nginx
    install_javascript_clients
}
