name: CI

on:
  push:
    branches: [main]
  pull_request:
  schedule:
    - cron: "0 3 * * 1"
  workflow_dispatch:

permissions:
  contents: read

jobs:
  checks:
    name: .ci/${{ matrix.script }}
    strategy:
      fail-fast: false
      matrix:
        # The slow checks run weekly, and on request.
        script: ${{ fromJSON((github.event_name == 'push' || github.event_name == 'pull_request') && '["run"]' || '["run", "full"]') }}
    runs-on: ubuntu-latest
    timeout-minutes: ${{ matrix.script == 'run' && 25 || 180 }}
    container:
      # The record of the API is read with this version's rustdoc.
      image: rust:1.95-bookworm
      # MPI's network namespace, strace and the sanitizers need this.
      options: --privileged
    steps:
      - uses: actions/checkout@v7
      - run: git config --global --add safe.directory "$GITHUB_WORKSPACE"
      - run: rustup component add clippy rustfmt
      - uses: mamba-org/setup-micromamba@v3
        with:
          micromamba-binary-path: /usr/local/bin/micromamba
      - run: .ci/${{ matrix.script }}

  miri:
    runs-on: ubuntu-latest
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v7
      - run: rustup toolchain install nightly --profile minimal --component miri,rust-src
      - run: checks/miri
