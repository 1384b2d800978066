# shellcheck shell=bash disable=SC2034,SC2154 # variables are shared with scripts/brokers
server="pstest 2.9.0 (emulator)"
tools=(go)
port=18085
url="pubsub://ferrybus-test?endpoint=http://127.0.0.1:$port"
program=$cache/pubsub-emulator

install_server() {
  need go
  go build -C "$here/brokers.d/pubsub" -buildvcs=false -o "$program" . >&2
}

start_server() {
  spawn server "$program" "127.0.0.1:$port"
}

ready() {
  listening "$port"
}
