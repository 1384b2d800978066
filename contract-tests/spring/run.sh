#!/usr/bin/env bash
# Runs Failing.java until its standard input ends. With no arguments, it only installs and compiles.
#   run.sh [SERVERS PLAIN_TOPIC RETRIED_TOPIC]
# Outside CI, it exits with 69 if a tool is missing, so that callers can report a skip.
set -euo pipefail

here=$(cd "$(dirname "${BASH_SOURCE[0]}")" && pwd)
# shellcheck source=scripts/common.sh
source "$here/../../scripts/common.sh"
version=4.2.0
jars=$cache/spring-kafka-$version

install_or_skip() {
  if [[ -z ${CI:-} && ! -e $cache/conda/${1/=/-}/.complete ]] && ! command -v micromamba >/dev/null; then
    echo "Spring is skipped: it needs $1, or micromamba to install that" >&2
    exit 69
  fi
  use_conda_package "$1"
}

# macOS has a javac command even when it has no JDK, and Spring needs 17 or later.
javac --release 17 -version >/dev/null 2>&1 || install_or_skip openjdk=17
if [[ ! -e $jars/.complete ]]; then
  command -v mvn >/dev/null || install_or_skip maven=3.9
  mvn --quiet --batch-mode -f "$here/pom.xml" -Dspring.kafka.version=$version \
    dependency:copy-dependencies -DoutputDirectory="$jars" >&2
  touch "$jars/.complete"
fi
if [[ $here/Failing.java -nt $jars/classes/Failing.class ]]; then
  javac -Xlint:all,-classfile -Werror -proc:none -cp "$jars/*" -d "$jars/classes" "$here/Failing.java"
fi
(($# == 0)) || exec java -XX:TieredStopAtLevel=1 -cp "$jars/classes:$jars/*" \
  -Dservers="$1" -Dplain="$2" -Dretried="$3" Failing
