# shellcheck shell=bash disable=SC2034,SC2154 # variables are shared with scripts/brokers
version=2.15.3
server="NATS $version"
tools=(go)
case $variant in
  tls) port=14223 url=natss://nats:nats@127.0.0.1:$port ;;
  # The suite kills the usual one, so other tests have these three.
  spare) port=14224 url=nats://nats:nats@127.0.0.1:$port ;;
  victim) port=14228 url=nats://nats:nats@127.0.0.1:$port ;;
  outside) port=14229 url=nats://nats:nats@127.0.0.1:$port ;;
  [123]) port=$((14224 + variant)) url=nats://nats:nats@127.0.0.1:$port ;;
  *) port=14222 url=nats://nats:nats@127.0.0.1:$port ;;
esac
programs=$cache/nats-$version

install_server() {
  [[ -e $programs/.complete ]] && return
  need go
  echo "installing $server" >&2
  GOBIN=$programs go install github.com/nats-io/nats-server/v2@v$version >&2
  touch "$programs/.complete"
}

start_server() {
  local options=()
  case $variant in
    tls) options=(--tlsverify --tlscacert "$tls/ca.pem" --tlscert "$tls/server.pem" --tlskey "$tls/server.key") ;;
    [123])
      options=(--name "$name" --cluster_name ferrybus --cluster "nats://127.0.0.1:1423$variant"
        --routes "nats://127.0.0.1:14231,nats://127.0.0.1:14232,nats://127.0.0.1:14233")
      ;;
  esac
  spawn server "$programs/nats-server" --addr 127.0.0.1 --port "$port" --config "$here/brokers.d/nats.conf" \
    --jetstream --store_dir "$run/data" "${options[@]}"
}

ready() {
  grep -q 'Server is ready' "$run/server.log" && listening "$port" &&
    { [[ $variant != [123] ]] || grep -q 'new .*metadata leader' "$run/server.log"; }
}

# Calls JetStream's API, and prints the answer: control STREAM.INFO.NAME [JSON]
control() {
  local body=${2:-} line LC_ALL=C
  exec 3<>"/dev/tcp/127.0.0.1/$port"
  # shellcheck disable=SC2016 # The dollar sign is a part of the subject.
  printf 'CONNECT {"user":"nats","pass":"nats"}\r\nSUB answer 1\r\nPUB $JS.API.%s answer %d\r\n%s\r\n' \
    "$1" "${#body}" "$body" >&3
  while read -r -t 10 line <&3 && [[ $line != '{'* ]]; do :; done
  echo "$line"
  [[ $line == '{'* && $line != *'"err_code"'* ]]
}
