# shellcheck shell=bash disable=SC2034,SC2154 # variables are shared with scripts/brokers
version=2.11.0
server="Toxiproxy $version"
tools=(go)
port=18474
url=http://127.0.0.1:$port
programs=$cache/toxiproxy-$version

install_server() {
  [[ -e $programs/.complete ]] && return
  need go
  echo "installing $server" >&2
  GOBIN=$programs go install github.com/Shopify/toxiproxy/v2/cmd/{server,cli}@v$version >&2
  touch "$programs/.complete"
}

start_server() {
  LOG_LEVEL=fatal spawn server "$programs/server" -host 127.0.0.1 -port "$port"
}

ready() {
  listening "$port"
}

control() {
  "$programs/cli" --host "$url" "$@"
}
