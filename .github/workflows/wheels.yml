# Builds a wheel for each system, tests it there, and keeps it as an artifact. It publishes nothing.
name: Wheels

on:
  push:
    tags: ["v*"]
  schedule:
    - cron: "0 4 * * 1"
  workflow_dispatch:

permissions:
  contents: read

jobs:
  wheel:
    name: ${{ matrix.system }}
    strategy:
      fail-fast: false
      matrix:
        include:
          - { system: linux-x86-64, runner: ubuntu-24.04 }
          - { system: linux-aarch64, runner: ubuntu-24.04-arm }
          - { system: macos-aarch64, runner: macos-15 }
          - { system: windows-x86-64, runner: windows-2025 }
    runs-on: ${{ matrix.runner }}
    timeout-minutes: 60
    defaults:
      run:
        # A login shell has micromamba's environment.
        shell: bash -leo pipefail {0}
    steps:
      - name: Keep the licences' links and the line endings as they are
        shell: bash
        run: git config --global core.symlinks true && git config --global core.autocrlf false
      - uses: actions/checkout@v7
      - uses: mamba-org/setup-micromamba@v3
        with:
          environment-name: wheel
          create-args: python=3.13 pytorch-cpu=2.14.1 numpy pip
      - run: rustup toolchain install 1.95 --profile minimal && rustup default 1.95
      - run: python -m pip install --requirement checks/python/requirements.txt

      - name: Build the wheel for Linux
        if: runner.os == 'Linux'
        run: checks/manylinux-wheel && cp -r target/manylinux/wheels target/wheels
      - name: Build the wheel
        if: runner.os != 'Linux'
        run: maturin build --release --manifest-path bindings/python/Cargo.toml --out target/wheels

      - name: Test the wheel
        run: |
          python -m pip install --no-deps target/wheels/*.whl
          python -m pytest bindings/python/tests
      - name: Test the store against its recorded digests
        if: ${{ !cancelled() }}
        run: cargo test --locked --no-fail-fast --package tensorhold --test embedding --test store_folder

      - uses: actions/upload-artifact@v7
        with:
          name: wheel-${{ matrix.system }}
          path: target/wheels/*.whl
          if-no-files-found: error
