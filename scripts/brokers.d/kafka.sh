# shellcheck shell=bash disable=SC2034,SC2154 # variables are shared with scripts/brokers
version=4.4.0
server="Apache Kafka $version"
port=19092
url=kafka://127.0.0.1:$port
jars=$cache/kafka-$version

install_server() {
  need java openjdk=17
  [[ -e $jars/.complete ]] && return
  need mvn maven=3.9
  echo "installing $server" >&2
  mvn --quiet --batch-mode -f "$here/brokers.d/kafka-pom.xml" -Dkafka.version=$version \
    dependency:copy-dependencies -DoutputDirectory="$jars" >&2
  touch "$jars/.complete"
}

start_server() {
  # Clients follow advertised addresses, so fault tests get a listener that advertises their proxy.
  cat >"$run/server.properties" <<CONFIG
process.roles=broker,controller
node.id=1
controller.quorum.voters=1@127.0.0.1:19093
listeners=PLAINTEXT://127.0.0.1:$port,CONTROLLER://127.0.0.1:19093,PROXIED://127.0.0.1:19094
advertised.listeners=PLAINTEXT://127.0.0.1:$port,PROXIED://127.0.0.1:19095
controller.listener.names=CONTROLLER
inter.broker.listener.name=PLAINTEXT
listener.security.protocol.map=PLAINTEXT:PLAINTEXT,CONTROLLER:PLAINTEXT,PROXIED:PLAINTEXT
log.dirs=$run/data
log.index.size.max.bytes=262144
auto.create.topics.enable=false
offsets.topic.replication.factor=1
offsets.topic.num.partitions=4
transaction.state.log.replication.factor=1
transaction.state.log.min.isr=1
transaction.state.log.num.partitions=1
group.initial.rebalance.delay.ms=$((${FERRYBUS_FOR_PEERS:-0} * 1000))
CONFIG
  local java=(java -cp "$jars/*" -Dorg.slf4j.simpleLogger.defaultLogLevel=warn)
  if [[ ! -e $run/data/meta.properties ]]; then
    "${java[@]}" kafka.tools.StorageTool format -t ZmVycnlidXMtdGVzdGluZw -c "$run/server.properties" >>"$run/server.log" 2>&1
  fi
  spawn server "${java[@]}" -Xms512m -Xmx1g -XX:+UseParallelGC \
    -Dorg.slf4j.simpleLogger.log.kafka.server.KafkaRaftServer=info kafka.Kafka "$run/server.properties"
}

ready() {
  grep -q 'Kafka Server started' "$run/server.log"
}
