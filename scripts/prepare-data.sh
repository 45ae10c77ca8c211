#!/bin/bash
# On a first start, makes the files that configs/default.json names in the current folder.
set -euo pipefail
umask 077
[ ! -s main.key ] || exit 0
[ -e export.img ] || truncate -s 1G export.img
[ -e store.img ] || truncate -s 16G store.img
head -c 20 /dev/urandom | od -An -tx1 | tr -d ' \n' >main.key
