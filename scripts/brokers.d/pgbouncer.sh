# shellcheck shell=bash disable=SC2034,SC2154 # variables are shared with scripts/brokers
# PgBouncer in transaction mode, in front of a PostgreSQL of its own. `pgbouncer-old` is a release
# that does not track prepared statements.
# shellcheck source=scripts/brokers.d/postgres.sh
source "$here/brokers.d/postgres.sh"
if [[ -z $variant ]]; then
  version=1.24.1 port=16432 checksum=da72a3aba13072876d055a3e58dd4aba4a5de4ed6148e73033185245598fd3e0
else
  version=1.18.0 port=16434 checksum=9349c9e59f6f88156354f4f6af27cdb014a235b00ae184cbaa37688bd0df544c
fi
server="PgBouncer $version and PostgreSQL $postgres_version"
tools=("postgresql=$postgres_version" libevent=2.1.12)
url=postgres://postgres:postgres@127.0.0.1:$port/postgres
programs=$cache/pgbouncer-$version

# conda-forge has no PgBouncer, so it is built from its makers' source, which Debian mirrors.
install_server() {
  install_postgres
  [[ -e $programs/.complete ]] && return
  use_conda_package libevent=2.1.12
  local libevent=${PATH%%/bin:*}
  echo "installing PgBouncer $version" >&2
  rm -rf "$programs" && mkdir -p "$programs"
  curl --fail --silent --show-error --location --output "$programs/source.tar.gz" \
    "https://deb.debian.org/debian/pool/main/p/pgbouncer/pgbouncer_$version.orig.tar.gz"
  shasum --algorithm 256 --check --quiet <<<"$checksum  $programs/source.tar.gz"
  tar -xzf "$programs/source.tar.gz" -C "$programs" --strip-components 1
  if ! (cd "$programs" && ./configure --without-openssl --without-cares CFLAGS=-O1 \
    LIBEVENT_CFLAGS="-I$libevent/include" LIBEVENT_LIBS="-L$libevent/lib -Wl,-rpath,$libevent/lib -levent" &&
    make -j 2 pgbouncer) >"$programs/build.log" 2>&1; then
    fail "PgBouncer did not build; its log is $programs/build.log"
  fi
  touch "$programs/.complete"
}

start_server() {
  : >"$run/postgres.log"
  start_postgres postgres $((port + 1))
  echo '"postgres" "postgres"' >"$run/users.txt"
  cat >"$run/pgbouncer.ini" <<INI
[databases]
* = host=127.0.0.1 port=$((port + 1))
; With one server connection, each client meets what the others have left on it.
shared = host=127.0.0.1 port=$((port + 1)) dbname=postgres pool_size=1

[pgbouncer]
listen_addr = 127.0.0.1
listen_port = $port
unix_socket_dir =
auth_type = md5
auth_file = $run/users.txt
auth_user = postgres
admin_users = postgres
pool_mode = transaction
default_pool_size = 60
max_client_conn = 900
server_login_retry = 1
log_connections = 0
log_disconnections = 0
; sqlx sends this with each login.
ignore_startup_parameters = extra_float_digits
INI
  # Each test has a schema of its own.
  [[ -n $variant ]] ||
    printf '%s\n' 'max_prepared_statements = 200' 'track_extra_parameters = search_path' >>"$run/pgbouncer.ini"
  spawn server "${as_user[@]}" "$programs/pgbouncer" "$run/pgbouncer.ini"
}

ready() {
  grep -q 'ready to accept connections' "$run/postgres.log" && listening "$port"
}
