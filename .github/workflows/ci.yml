name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  test:
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    env:
      CARGO_INCREMENTAL: 0
      CHROMIUM: /usr/bin/google-chrome
    steps:
      - uses: actions/checkout@v4
      - run: rustup toolchain install
      - uses: mamba-org/setup-micromamba@v2
      - uses: Swatinem/rust-cache@v2
      - run: scripts/test
      - run: scripts/test clients

  containers:
    name: contract suite on the ${{ matrix.broker }} image
    runs-on: ubuntu-24.04
    timeout-minutes: 45
    strategy:
      fail-fast: false
      matrix:
        # Service Bus is left out, because its images need someone to accept their licences.
        broker: [postgres, kafka, rabbitmq, amqp1, sqs, kinesis, pubsub, nats]
    env:
      CARGO_INCREMENTAL: 0
      # librdkafka is otherwise optimised even in a debug build, which takes minutes.
      CFLAGS: -O0 -g0
      AWS_EC2_METADATA_DISABLED: true
      FERRYBUS_LAUNCHER: docker
    steps:
      - uses: actions/checkout@v4
      - run: rustup toolchain install
      - uses: Swatinem/rust-cache@v2
        with:
          # Every job of the matrix builds the same program.
          save-if: ${{ matrix.broker == 'postgres' }}
      # A first download of Spring could take longer than its case is allowed.
      - if: matrix.broker == 'kafka'
        run: contract-tests/spring/run.sh
      - run: scripts/test contract ${{ matrix.broker }}
