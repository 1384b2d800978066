# shellcheck shell=bash disable=SC2154 # `cache` is from common.sh
# A private CA for the test brokers. `stranger` is a second CA, which none of them trusts.
tls=$cache/tls

# A caller's `&&` turns `set -e` off in here, so every step is checked.
make_certificates() (
  [[ -e $tls/.complete-with-stranger ]] && return
  need openssl
  mkdir -p "$tls" && cd "$tls" || exit
  umask 077
  new() {
    openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 3650 \
      -subj "/CN=$1" -keyout "$1.key" -out "$1.pem" "${@:2}" 2>>openssl.log ||
      fail "cannot make the certificate $1; see $tls/openssl.log"
  }
  # It does not cover `localhost`, so that name tests the check of a host's name.
  issue() {
    new "$2" -CA "$1.pem" -CAkey "$1.key" -addext basicConstraints=CA:FALSE -addext subjectAltName=IP:127.0.0.1
  }
  # Running servers may be using these, so they are never made again.
  if [[ ! -e .complete ]]; then
    new ca
    new stranger
    issue ca server
    issue ca client
    cat server.key server.pem >server-both.pem || exit
    touch .complete
  fi
  # The tests of rotation change to these.
  issue stranger stranger-server
  issue stranger stranger-client
  touch .complete-with-stranger
)
