#!/bin/bash
# The entry point of every local image. Its arguments are the broker's name and the container's command.
# It reads what contract-tests/servers/src/container.rs passes to the published image.
set -euo pipefail

name=$1
shift
case $name in
  postgres)
    export PGDATA=/data/postgres
    if [[ ! -e $PGDATA/PG_VERSION ]]; then
      echo "$POSTGRES_PASSWORD" >/tmp/password
      read -ra options <<<"${POSTGRES_INITDB_ARGS:-}"
      initdb --username postgres --pwfile /tmp/password --auth scram-sha-256 --encoding UTF8 --no-locale \
        --set listen_addresses='*' --no-sync "${options[@]}"
      echo 'host all all all scram-sha-256' >>"$PGDATA/pg_hba.conf"
    fi
    exec "${@:-postgres}"
    ;;
  kafka)
    for variable in "${!KAFKA_@}"; do
      key=${variable#KAFKA_} && key=${key,,}
      echo "${key//_/.}=${!variable}"
    done >server.properties
    echo log.dirs=/data/kafka >>server.properties
    java=("$JAVA_HOME/bin/java" -Xmx1g -Dorg.slf4j.simpleLogger.defaultLogLevel=warn)
    [[ -e kafka/meta.properties ]] ||
      "${java[@]}" kafka.tools.StorageTool format -t ZmVycnlidXMtdGVzdGluZw -c server.properties
    exec "${java[@]}" -Dorg.slf4j.simpleLogger.log.kafka.server.KafkaRaftServer=info kafka.Kafka server.properties
    ;;
  rabbitmq)
    # The published image has these two defaults.
    printf '%s\n' 'loopback_users.guest = false' 'log.console = true' >rabbitmq.conf
    echo '[].' >enabled_plugins
    export HOME=/data LANG=C.UTF-8 RABBITMQ_MNESIA_BASE=/data/mnesia RABBITMQ_LOG_BASE=/data/log
    export RABBITMQ_CONFIG_FILE=/data/rabbitmq.conf RABBITMQ_CONFIG_FILES=/etc/rabbitmq/conf.d
    export RABBITMQ_ENABLED_PLUGINS_FILE=/data/enabled_plugins
    exec "${@:-rabbitmq-server}"
    ;;
  amqp1)
    # The instance's own script reads JAVA_ARGS_APPEND.
    [[ -e instance/etc/broker.xml ]] ||
      "$ARTEMIS_HOME/bin/artemis" create --silent --user "${ARTEMIS_USER:-artemis}" \
        --password "${ARTEMIS_PASSWORD:-artemis}" --require-login --nio --no-web --no-autotune instance
    exec instance/bin/artemis "${@:-run}"
    ;;
  sqs | kinesis)
    AWS_EC2_METADATA_DISABLED=true exec "${@:-ministack}"
    ;;
  pubsub)
    # pstest takes the place of Google's emulator, and has no log line of its own.
    address=${*: -1} && address=${address#--host-port=}
    [[ $* == "gcloud beta emulators pubsub start --host-port=$address" ]] || { echo "unknown command: $*" && exit 2; }
    echo "Server started, listening on $address"
    exec pstest "$address"
    ;;
  nats) exec nats-server "$@" ;;
esac
