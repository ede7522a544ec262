# shellcheck shell=bash

# Installs a Rust that has the standard libraries of other systems under target/, unless it is there, and
# puts its tools first on the path. Source it from the repository's root. It needs micromamba.
cross_version=1.94.0
cross_rust=$PWD/target/cross-rust-$cross_version
if [ ! -e "$cross_rust/installed" ]; then
    micromamba create --quiet --yes --prefix "$cross_rust" --channel conda-forge \
        rust{,-std-aarch64-unknown-linux-gnu,-std-aarch64-apple-darwin,-std-x86_64-pc-windows-msvc}="$cross_version" >/dev/null
    touch "$cross_rust/installed"
fi
export PATH=$cross_rust/bin:$PATH
