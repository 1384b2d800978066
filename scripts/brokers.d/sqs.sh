# shellcheck shell=bash disable=SC2034,SC2154 # variables are shared with scripts/brokers
version=1.5.33
server="ministack $version (emulator)"
tools=(python3)
port=14566
url="sqs://us-east-1?endpoint=http://127.0.0.1:$port"
venv=$cache/ministack-$version

install_ministack() {
  [[ -e $venv/.complete ]] && return
  echo "installing ministack $version" >&2
  make_venv "$venv" "ministack==$version"
  touch "$venv/.complete"
}

# Takes a name for the process, and its port.
start_ministack() {
  export BIND_HOST=127.0.0.1 GATEWAY_PORT=$2 SFTP_ENABLED=0 IOT_MTLS_ENABLED=0
  mkdir -p "$run/data"
  export STATE_DIR=$run/data TMPDIR=$run/data LOG_LEVEL=WARNING AWS_EC2_METADATA_DISABLED=true
  # If it found an engine, it would remove containers.
  export DOCKER_HOST=unix://$run/no-docker
  spawn "$1" "$venv/bin/ministack"
}

install_server() {
  install_ministack
}

start_server() {
  start_ministack server "$port"
}

ready() {
  listening "$port"
}
