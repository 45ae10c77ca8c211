#!/bin/bash
# Builds the external engine with which fio reaches Gusli exports, and prints its path. See docs/fio.md.
#
#   --source FOLDER    the tree that your own fio was built in     [Debian's source of the installed fio]
#   --library FILE     a libkantele_gusli.a that is already built  [cargo builds one]
#   --output FILE      where the engine goes                       [target/fio/kantele.so]
#
# CC and CFLAGS are passed on.
set -euo pipefail
# shellcheck source=scripts/lib/common.sh
. "$(dirname "$0")/lib/common.sh"
# shellcheck source=scripts/lib/fio-source.sh
. "$root/scripts/lib/fio-source.sh"

built=$(realpath -m "${CARGO_TARGET_DIR:-$root/target}")
fio_source=
library=
output=$built/fio/kantele.so
usage="usage: build-fio-engine.sh [--source FOLDER] [--library FILE] [--output FILE]"
while [ $# -gt 0 ]; do
    [ -n "${2:-}" ] || die "$usage"
    case $1 in
    --source) fio_source=$2 ;;
    --library) library=$2 ;;
    --output) output=$(realpath -m "$2") ;;
    *) die "$usage" ;;
    esac
    shift 2
done

[ -n "$fio_source" ] || prepare_fio_source
for file in fio.h config-host.h FIO-VERSION-FILE; do
    [ -f "$fio_source/$file" ] || die "$fio_source has no $file. Name the tree in which fio was built"
done
fio_version=$(sed -n 's/^FIO_VERSION = //p' "$fio_source/FIO-VERSION-FILE")

if [ -z "$library" ]; then
    step "Building the Gusli library"
    cargo build --release --locked --manifest-path "$root/Cargo.toml" --target-dir "$built" -p kantele-gusli
    library=$built/release/libkantele_gusli.a
fi
[ -f "$library" ] || die "the library $library does not exist"

step "Building the engine for $fio_version"
read -ra user_flags <<<"${CFLAGS:-}"
# As system headers, fio's raise no warnings. The definitions are those of fio's own Makefile.
fio_flags=(-isystem "$fio_source" -include "$fio_source/config-host.h" "-DFIO_VERSION=\"$fio_version\""
    -D_GNU_SOURCE -D_LARGEFILE_SOURCE -D_FILE_OFFSET_BITS=64)
# The library is linked in and hidden. It has thread-local destructors, so it must stay loaded when fio lets go of it.
link_flags=(-shared -fPIC -fvisibility=hidden "-Wl,--exclude-libs,ALL,--gc-sections,-z,nodelete")
mkdir -p "$(dirname "$output")"
"${CC:-cc}" -std=gnu11 -O2 -Wall -Wextra "${fio_flags[@]}" -I"$root/client/gusli/include" "${link_flags[@]}" \
    "${user_flags[@]}" -o "$output" "$root"/client/gusli/fio/*.c "$library" -lpthread -ldl -lm
echo "$output"
