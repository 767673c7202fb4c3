#!/bin/sh
# Installs those programs that are missing. Each argument is PROGRAM, or PROGRAM=PACKAGE.
set -eu

packages=
for wanted in "$@"; do
  command -v "${wanted%=*}" >/dev/null || packages="$packages ${wanted#*=}"
done
[ -n "$packages" ] || exit 0

echo "Installing from Debian:$packages."
as_root=
[ "$(id -u)" = 0 ] || as_root=sudo
$as_root apt-get update -qq
# shellcheck disable=SC2086
$as_root env DEBIAN_FRONTEND=noninteractive apt-get install -qq -y $packages >/dev/null
