# shellcheck shell=bash disable=SC2034,SC2154 # variables are shared with scripts/brokers
version=18.6
server="PostgreSQL $version"
port=15432
# A second server has TLS, since clients would use it wherever it is offered.
[[ -z $variant ]] || port=15433
url=postgres://postgres:postgres@127.0.0.1:$port/postgres

install_server() {
  use_conda_package postgresql=$version
}

start_server() {
  # It refuses to run as root. In a user namespace root has another id, and keeps its files.
  local as_user=()
  ((EUID != 0)) || as_user=(unshare --map-user=65534 --map-group=65534)
  if [[ ! -e $run/data/PG_VERSION ]]; then
    echo postgres >"$run/password"
    # A debug build hashes so slowly that, at the usual 4,096 rounds, many logins at once time out.
    ${as_user[@]+"${as_user[@]}"} initdb --pgdata "$run/data" --username postgres --pwfile "$run/password" \
      --auth scram-sha-256 --set scram_iterations=64 --encoding UTF8 --no-locale --no-sync >>"$run/server.log"
  fi
  local secure=()
  if [[ -n $variant ]]; then
    secure=(-c ssl=on -c "ssl_cert_file=$tls/server.pem" -c "ssl_key_file=$tls/server.key" -c "ssl_ca_file=$tls/ca.pem")
    printf '%s\n' 'hostssl template1 all all scram-sha-256 clientcert=verify-ca' \
      'hostssl all all all scram-sha-256' >"$run/data/pg_hba.conf"
  fi
  # After a kill, the old backends take a moment to notice, and hold the shared memory until then.
  # shellcheck disable=SC2016
  spawn server ${as_user[@]+"${as_user[@]}"} bash -c 'for _ in {1..20}; do "$@" && break; sleep 0.5; done' - \
    postgres -D "$run/data" -h 127.0.0.1 -p "$port" -k '' -c max_connections=300 ${secure[@]+"${secure[@]}"}
}

ready() {
  grep -q 'ready to accept connections' "$run/server.log"
}

# Runs one of its tools, such as psql.
control() {
  install_server
  "$1" --dbname "$url" "${@:2}"
}
