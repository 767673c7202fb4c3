#!/bin/sh
# Makes the keys and the certificate that kustomization.yaml reads. It keeps any that exist.
set -eu
umask 077
folder=$(dirname "$0")/secrets
mkdir -p "$folder"
cd "$folder"

random_variable() {
  if [ ! -e "$2" ]; then
    value=$(openssl rand -hex 32)
    echo "$1=$value" >"$2"
  fi
}

certificate() {
  name=$1
  shift
  openssl genpkey -algorithm ec -pkeyopt ec_paramgen_curve:P-256 -out "$name.key"
  openssl req -x509 -config /dev/null -key "$name.key" -out "$name.crt" "$@"
}

random_variable MOESPLIT_TOKEN token.env
random_variable MOESPLIT_API_KEY api-key.env
[ -e ca.crt ] || certificate ca -days 3650 -subj '/CN=moesplit authority' \
  -addext basicConstraints=critical,CA:TRUE -addext keyUsage=critical,keyCertSign
[ -e tls.crt ] || certificate tls -days 730 -subj /CN=moesplit.internal -CA ca.crt -CAkey ca.key \
  -addext subjectAltName=DNS:moesplit.internal -addext extendedKeyUsage=serverAuth,clientAuth
echo "The secrets are in $folder."
