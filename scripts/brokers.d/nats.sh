# shellcheck shell=bash disable=SC2034,SC2154 # variables are shared with scripts/brokers
version=2.15.3
server="NATS $version"
case $variant in
  tls) port=14223 url=natss://nats:nats@127.0.0.1:$port ;;
  # Tests that kill it, or run beside the suite, have this one.
  spare) port=14224 url=nats://nats:nats@127.0.0.1:$port ;;
  *) port=14222 url=nats://nats:nats@127.0.0.1:$port ;;
esac
programs=$cache/nats-$version

install_server() {
  [[ -e $programs/.complete ]] && return
  need go go=1.26
  echo "installing $server" >&2
  GOBIN=$programs go install github.com/nats-io/nats-server/v2@v$version >&2
  touch "$programs/.complete"
}

start_server() {
  local secure=()
  [[ $variant != tls ]] ||
    secure=(--tlsverify --tlscacert "$tls/ca.pem" --tlscert "$tls/server.pem" --tlskey "$tls/server.key")
  spawn server "$programs/nats-server" --addr 127.0.0.1 --port "$port" --user nats --pass nats \
    --jetstream --store_dir "$run/data" "${secure[@]}"
}

ready() {
  grep -q 'Server is ready' "$run/server.log" && listening "$port"
}
