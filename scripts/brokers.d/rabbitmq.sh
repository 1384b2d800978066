# shellcheck shell=bash disable=SC2034,SC2154 # variables are shared with scripts/brokers
version=4.2.5
server="RabbitMQ $version"
tools=("rabbitmq-server=$version")
# The nodes of the cluster are on 15773, 15873 and 15973.
port=$((15673 + 100 * ${variant:-0}))
url=amqp://guest:guest@127.0.0.1:$port

install_server() {
  use_conda_package rabbitmq-server=$version
  export HOME=$run ERL_EPMD_PORT=14369 RABBITMQ_NODENAME=ferrybus$variant@localhost
  export RABBITMQ_CTL_ERL_ARGS='-start_epmd false -kernel inet_dist_use_interface {127,0,0,1}'
}

start_server() {
  cat >"$run/rabbitmq.conf" <<CONFIG
listeners.tcp.1 = 127.0.0.1:$port
listeners.ssl.1 = 127.0.0.1:$((port + 1))
ssl_options.cacertfile = $tls/ca.pem
ssl_options.certfile = $tls/server.pem
ssl_options.keyfile = $tls/server.key
ssl_options.verify = verify_peer
ssl_options.fail_if_no_peer_cert = true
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
  if [[ -n $variant ]]; then
    listening "$ERL_EPMD_PORT" || fail "$name needs the port mapper of rabbitmq, so start that first"
    echo 'cluster_formation.peer_discovery_backend = classic_config' >>"$run/rabbitmq.conf"
    printf 'cluster_formation.classic_config.nodes.%d = ferrybus%d@localhost\n' 1 1 2 2 3 3 >>"$run/rabbitmq.conf"
    install -m 400 "$cache/run/rabbitmq/.erlang.cookie" "$run"
  else
    spawn epmd epmd -address 127.0.0.1 -port "$ERL_EPMD_PORT"
  fi
  export RABBITMQ_DIST_PORT=$((port + 10000))
  export RABBITMQ_CONFIG_FILE=$run/rabbitmq.conf RABBITMQ_ENABLED_PLUGINS_FILE=$run/enabled_plugins
  export RABBITMQ_MNESIA_BASE=$run/data RABBITMQ_LOG_BASE=$run/log RABBITMQ_PID_FILE=$run/beam-id
  # Schedulers that spin while idle would take the cores from the clients under test.
  export RABBITMQ_SERVER_ADDITIONAL_ERL_ARGS='+sbwt none +sbwtdcpu none +sbwtdio none '$RABBITMQ_CTL_ERL_ARGS
  spawn server rabbitmq-server
}

control() {
  install_server
  rabbitmqctl --quiet "$@"
}

ready() {
  grep -q 'Server startup complete' "$run/server.log" && listening "$port"
}
