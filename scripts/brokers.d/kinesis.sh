# shellcheck shell=bash disable=SC2034,SC2154 # variables are shared with scripts/brokers
# ministack has DynamoDB and SQS, but gets shard splits wrong. So the streams are kinesalite's.
# shellcheck source=scripts/brokers.d/sqs.sh
source "$here/brokers.d/sqs.sh"
kinesalite=3.3.3
server="kinesalite $kinesalite, ministack $version (emulator)"
tools=(python3 node)
port=14567
url="kinesis://us-east-1?endpoint=http://127.0.0.1:$port"
modules=$cache/kinesalite-$kinesalite

install_server() {
  install_ministack
  need node
  [[ -e $modules/.complete ]] && return
  echo "installing kinesalite $kinesalite" >&2
  npm install --silent --prefix "$modules" --ignore-scripts --omit=optional "kinesalite@$kinesalite" >&2
  touch "$modules/.complete"
}

start_server() {
  start_ministack ministack $((port + 1))
  NODE_PATH=$modules/node_modules spawn server node "$here/brokers.d/kinesis.js" "$port" $((port + 1))
}

ready() {
  listening "$port" && listening $((port + 1))
}
