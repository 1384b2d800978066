# shellcheck shell=bash disable=SC2034,SC2154 # variables are shared with scripts/brokers
postgres_version=18.6
server="PostgreSQL $postgres_version"
tools=("postgresql=$postgres_version")
case $variant in
  # TLS has a server of its own, since clients would use it wherever it is offered.
  tls) port=15433 ;;
  # A test fails over from one of these to the other, so it starts them anew.
  primary) port=15434 ;;
  replica) port=15435 ;;
  *) port=15432 ;;
esac
url=postgres://postgres:postgres@127.0.0.1:$port/postgres

# It refuses to run as root. In a user namespace root has another id, and keeps its files.
as_user=(env)
((EUID != 0)) || as_user=(unshare --map-user=65534 --map-group=65534)

install_postgres() {
  use_conda_package postgresql=$postgres_version
}

install_server() {
  install_postgres
}

# Starts it as the process $1 on the port $2. The other arguments are its options.
start_postgres() {
  if [[ ! -e $run/data/PG_VERSION ]]; then
    echo postgres >"$run/password"
    # A debug build hashes so slowly that, at the usual 4,096 rounds, many logins at once time out.
    "${as_user[@]}" initdb --pgdata "$run/data" --username postgres --pwfile "$run/password" \
      --auth scram-sha-256 --set scram_iterations=64 --encoding UTF8 --no-locale --no-sync >>"$run/$1.log"
  fi
  # After a kill, the old backends take a moment to notice, and hold the shared memory until then.
  # shellcheck disable=SC2016
  spawn "$1" "${as_user[@]}" bash -c 'for _ in {1..20}; do "$@" && break; sleep 0.5; done' - \
    postgres -D "$run/data" -h 127.0.0.1 -p "$2" -k '' -c max_connections=300 "${@:3}"
}

start_server() {
  case $variant in
    tls)
      printf '%s\n' 'hostssl template1 all all scram-sha-256 clientcert=verify-ca' \
        'hostssl all all all scram-sha-256' >"$run/pg_hba.conf"
      start_postgres server "$port" -c "hba_file=$run/pg_hba.conf" -c ssl=on -c "ssl_ca_file=$tls/ca.pem" \
        -c "ssl_cert_file=$tls/server.pem" -c "ssl_key_file=$tls/server.key"
      ;;
    replica)
      [[ -e $run/data/PG_VERSION ]] || pg_basebackup --dbname "${url/$port/15434}" --pgdata "$run/data" \
        --write-recovery-conf --checkpoint fast --no-sync
      start_postgres server "$port"
      ;;
    *) start_postgres server "$port" ;;
  esac
}

ready() {
  grep -q -E 'ready to accept (read-only )?connections' "$run/server.log"
}

# Runs one of its tools, such as psql.
control() {
  install_postgres
  "$1" --dbname "$url" "${@:2}"
}
