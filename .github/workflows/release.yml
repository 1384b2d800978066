name: Release

on:
  push:
    tags: ['v*']
  workflow_dispatch:

permissions:
  contents: read

jobs:
  build:
    name: the command for ${{ matrix.target }}
    runs-on: ${{ matrix.runner }}
    timeout-minutes: 90
    strategy:
      matrix:
        # A binary runs on the glibc that built it or a newer one, so Linux builds on the older runner.
        include:
          - { runner: ubuntu-22.04, target: x86_64-unknown-linux-gnu }
          - { runner: ubuntu-22.04-arm, target: aarch64-unknown-linux-gnu }
          - { runner: macos-15, target: aarch64-apple-darwin }
    env:
      # Kafka's client would otherwise need OpenSSL on the user's machine.
      OPENSSL_STATIC: 1
      CARGO_PROFILE_RELEASE_STRIP: symbols
      ARCHIVE: ferrybus-${{ matrix.target }}.tar.gz
    steps:
      - uses: actions/checkout@v4
      - run: rustup toolchain install
      - run: cargo build --locked --release -p ferrybus-cli
      - name: Try it
        run: |
          export FERRYBUS_URL="sqlite://$RUNNER_TEMP/try.db"
          target/release/ferrybus provision mail --group sender
          echo hello | target/release/ferrybus publish mail
          test "$(target/release/ferrybus consume mail --group sender --max 1)" = hello
      - run: |
          tar -czf "$ARCHIVE" LICENSE-APACHE LICENSE-MIT -C target/release ferrybus
          shasum --algorithm 256 "$ARCHIVE" >"$ARCHIVE.sha256"
      - uses: actions/upload-artifact@v4
        with:
          name: ${{ matrix.target }}
          path: ferrybus-*.tar.gz*

  publish:
    if: startsWith(github.ref, 'refs/tags/')
    needs: build
    runs-on: ubuntu-24.04
    permissions:
      contents: write
    steps:
      - uses: actions/download-artifact@v4
        with:
          merge-multiple: true
      - run: gh release create "$GITHUB_REF_NAME" --repo "$GITHUB_REPOSITORY" --generate-notes ferrybus-*
        env:
          GH_TOKEN: ${{ github.token }}
