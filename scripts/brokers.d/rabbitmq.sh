# shellcheck shell=bash disable=SC2034,SC2154 # variables are shared with scripts/brokers
version=4.2.5
server="RabbitMQ $version"
port=15673
url=amqp://guest:guest@127.0.0.1:$port

install_server() {
  use_conda_package rabbitmq-server=$version
}

start_server() {
  cat >"$run/rabbitmq.conf" <<CONFIG
listeners.tcp.1 = 127.0.0.1:$port
distribution.listener.interface = 127.0.0.1
definitions.import_backend = local_filesystem
definitions.local.path = $here/brokers.d/rabbitmq-users.json
log.console = true
log.file = false
CONFIG
  echo '[].' >"$run/enabled_plugins"
  if [[ -n ${FERRYBUS_FOR_PEERS:-} ]]; then
    echo 'default_queue_type = quorum' >>"$run/rabbitmq.conf"
    echo '[rabbitmq_consistent_hash_exchange].' >"$run/enabled_plugins"
  fi
  export HOME=$run ERL_EPMD_PORT=14369
  export RABBITMQ_NODENAME=ferrybus@localhost RABBITMQ_DIST_PORT=25673
  export RABBITMQ_CONFIG_FILE=$run/rabbitmq.conf RABBITMQ_ENABLED_PLUGINS_FILE=$run/enabled_plugins
  export RABBITMQ_MNESIA_BASE=$run/data RABBITMQ_LOG_BASE=$run/log RABBITMQ_PID_FILE=$run/beam-id
  # Schedulers that spin while idle would take the cores from the clients under test.
  export RABBITMQ_SERVER_ADDITIONAL_ERL_ARGS='+sbwt none +sbwtdcpu none +sbwtdio none -start_epmd false -kernel inet_dist_use_interface {127,0,0,1}'
  spawn epmd epmd -address 127.0.0.1 -port "$ERL_EPMD_PORT"
  spawn server rabbitmq-server
}

ready() {
  grep -q 'Server startup complete' "$run/server.log" && listening "$port"
}
