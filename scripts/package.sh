#!/bin/bash
# Builds a Debian package of both programs, and prints its path. SPDK must be linked statically.
set -euo pipefail
# shellcheck source=scripts/lib/common.sh
. "$(dirname "$0")/lib/common.sh"
cd "$root"
built=$(realpath -m "${CARGO_TARGET_DIR:-target}")

scripts/setup.sh >&2
install_packages dpkg-dev >&2
step "Building"
cargo build --release --locked
version=$("$built/release/kantele-client" --version | cut -d' ' -f2)
architecture=$(dpkg --print-architecture)
tree=$(mktemp -d)
trap 'rm -rf "$tree"' EXIT
umask 022
chmod 755 "$tree"
share=$tree/usr/share

step "Packaging"
install -Ds -t "$tree/usr/bin" "$built/release/kantele" "$built/release/kantele-client"
install -Dm644 -t "$tree/usr/lib" "$built"/release/libkantele_gusli.{so,a}
strip --strip-debug "$tree"/usr/lib/libkantele_gusli.*
install -Dm644 -t "$tree/usr/include" client/gusli/include/kantele_gusli.h
install -Dm644 -t "$tree/usr/lib/systemd/system" packaging/kantele.{service,socket}
install -Dm644 -t "$share/doc/kantele" LICENSE s3-gateway/rdma/verbs/LICENSE.rdma-core README.md CONTRIBUTING.md
install -Dm644 -t "$share/doc/kantele/docs" docs/*
install -Dm644 -t "$share/doc/kantele/configs" configs/*
install -Dm644 -t "$share/doc/kantele/monitoring" monitoring/*
install -D -t "$share/kantele" scripts/rpc.py scripts/prepare-data.sh
install -Dm644 -t "$share/kantele/rpc_plugin" scripts/rpc_plugin/kantele_rpc.py
ln -s ../share/kantele/rpc.py "$tree/usr/bin/kantele-rpc"
sed -E 's#"socket": "#&/run/kantele/#' configs/default.json | install -Dm644 /dev/stdin "$tree/etc/kantele/config.json"

# The rpc.py of the SPDK that is linked, with the modules and the licence that belong to it.
spdk_script=$(scripts/rpc.py --spdk-script)
install -D "$spdk_script" "$share/kantele/spdk/scripts/rpc.py"
for part in scripts/rpc python/spdk LICENSE; do
    if [ -e "${spdk_script%/*/*}/$part" ]; then
        (cd "${spdk_script%/*/*}" && tar -c --exclude=__pycache__ "$part") | tar -x -C "$share/kantele/spdk"
    fi
done

for place in bash:bash-completion/completions/% zsh:zsh/vendor-completions/_% fish:fish/vendor_completions.d/%.fish; do
    shell=${place%%:*} pattern=$share/${place#*:}
    "$tree/usr/bin/kantele" --completions "$shell" | install -Dm644 /dev/stdin "${pattern/\%/kantele}"
    "$tree/usr/bin/kantele-client" completions "$shell" | install -Dm644 /dev/stdin "${pattern/\%/kantele-client}"
done

# dpkg-shlibdeps insists on a source package's control file.
mkdir "$tree/debian" && touch "$tree/debian/control"
libraries=$(cd "$tree" && dpkg-shlibdeps -O usr/bin/kantele usr/bin/kantele-client 2>/dev/null)
rm -r "$tree/debian"
install -D -t "$tree/DEBIAN" packaging/postinst
echo /etc/kantele/config.json >"$tree/DEBIAN/conffiles"
cat >"$tree/DEBIAN/control" <<CONTROL
Package: kantele
Version: $version
Architecture: $architecture
Maintainer: The Kantele project
Section: admin
Priority: optional
Depends: ${libraries#shlibs:Depends=}, passwd, python3
Recommends: ibverbs-providers
Description: storage target on SPDK that serves Gusli, S3 and S3 over RDMA
CONTROL
package=$built/kantele_${version}_$architecture.deb
dpkg-deb --root-owner-group --build "$tree" "$package" >&2
echo "$package"
