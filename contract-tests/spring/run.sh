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

if [[ -z ${CI:-} && -n $(lacking java mvn) ]]; then
  echo "Spring is skipped: it needs JDK 17 and Maven, or micromamba to install them" >&2
  exit 69
fi
need java
if [[ ! -e $jars/.complete ]]; then
  need mvn
  mvn --quiet --batch-mode -f "$here/pom.xml" -Dspring.kafka.version=$version \
    dependency:copy-dependencies -DoutputDirectory="$jars" >&2
  touch "$jars/.complete"
fi
if [[ $here/Failing.java -nt $jars/classes/Failing.class ]]; then
  javac -Xlint:all,-classfile -Werror -proc:none -cp "$jars/*" -d "$jars/classes" "$here/Failing.java"
fi
(($# == 0)) || exec java -XX:TieredStopAtLevel=1 -cp "$jars/classes:$jars/*" \
  -Dservers="$1" -Dplain="$2" -Dretried="$3" Failing
