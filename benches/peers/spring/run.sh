#!/usr/bin/env bash
# Runs through a link that lies beside the build's folder.
built=$(dirname "$0")/spring
exec java -Xms512m -Xmx512m -XX:+UseParallelGC -Dorg.slf4j.simpleLogger.defaultLogLevel=error \
  -cp "$built/classes:$built/dependency/*" Peer
