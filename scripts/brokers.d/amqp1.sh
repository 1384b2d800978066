# shellcheck shell=bash disable=SC2034,SC2154 # variables are shared with scripts/brokers
version=2.40.0
server="Apache Artemis $version"
tools=(java mvn)
# TLS is on the port below.
port=15772
url=amqp1://artemis:artemis@127.0.0.1:$port
home=$cache/apache-artemis-$version

install_server() {
  need java
  [[ -e $home/.complete ]] && return
  need mvn
  echo "installing $server" >&2
  (cd "$run" && mvn --quiet --batch-mode dependency:copy -DoutputDirectory=. \
    -Dartifact="org.apache.activemq:apache-artemis:$version:tar.gz:bin" >&2)
  tar -xzf "$run"/apache-artemis-*.tar.gz -C "$cache"
  touch "$home/.complete"
}

start_server() {
  if [[ ! -e $run/instance/etc/broker.xml ]]; then
    "$home/bin/artemis" create --silent --user artemis --password artemis --require-login --nio \
      --no-web --no-autotune --java-memory 1G "$run/instance" >>"$run/server.log" 2>&1
    local acceptor='protocols=AMQP;amqpIdleTimeout=20000;directDeliver=false;amqpCredits=1000;amqpLowCredits=300'
    local secure="sslEnabled=true;keyStoreType=PEM;keyStorePath=$tls/server-both.pem"
    sed -i.first -e '/<acceptor name=/d' -e 's|<max-disk-usage>90|<max-disk-usage>100|' -e "s|<acceptors>|&\\
      <acceptor name=\"plain\">tcp://127.0.0.1:$port?$acceptor</acceptor>\\
      <acceptor name=\"tls\">tcp://127.0.0.1:$((port - 1))?$acceptor;$secure</acceptor>|" "$run/instance/etc/broker.xml"
  fi
  spawn server "$run/instance/bin/artemis" run
}

# Sends a management operation, by its name and a JSON array of its arguments. The answer is not read.
control() {
  install_server
  local property='{"type":"string","key":"_AMQ_%s","value":"%s"}'
  # shellcheck disable=SC2059 # The format is the line above.
  "$home/bin/artemis" producer --protocol amqp --url "amqp://127.0.0.1:$port" --user artemis --password artemis \
    --destination queue://activemq.management --message-count 1 --message "$2" \
    --properties "$(printf "[$property,$property]" ResourceName broker OperationName "$1")"
}

ready() {
  grep -q 'AMQ221007' "$run/server.log"
}
