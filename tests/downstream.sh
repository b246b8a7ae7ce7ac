#!/usr/bin/env bash
# Builds and runs examples/quickstart.rs as a crate outside the checkout, with no build script, that
# depends on the committed HEAD by git URL. Needs the environment of docs/rust.md.
set -euo pipefail

checkout=$(git -C "$(dirname "$0")" rev-parse --show-toplevel)
crate=$(mktemp -d)
trap 'rm -rf "$crate"' EXIT

mkdir "$crate/src"
cp "$checkout/examples/quickstart.rs" "$crate/src/main.rs"
cat >"$crate/Cargo.toml" <<MANIFEST
[package]
name = "downstream"
edition = "2024"

[dependencies]
naiad = { git = "file://$checkout", rev = "$(git -C "$checkout" rev-parse HEAD)" }
tch = "0.24"

MANIFEST

# With the checkout's versions, profiles and target folder, only Naiad itself is compiled again.
cp "$checkout/Cargo.lock" "$crate"
awk '/^\[/ { keep = /^\[profile/ } keep' "$checkout/Cargo.toml" >>"$crate/Cargo.toml"
export CARGO_TARGET_DIR=${CARGO_TARGET_DIR:-$checkout/target}
cd "$crate"
cargo run --release

# Without a GPU the run above passes even if the linker has dropped libtorch_cuda.
torch=${LIBTORCH:-$(python3 -c 'import torch; print(*torch.__path__)')}
needed=$(readelf --dynamic "$CARGO_TARGET_DIR/release/downstream")
if [[ -e $torch/lib/libtorch_cuda.so && $needed != *libtorch_cuda.so* ]]; then
    echo "error: the program does not load libtorch_cuda" >&2
    exit 1
fi
