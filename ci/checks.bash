# shellcheck shell=bash disable=SC2034 # The scripts that source this file use its variables.
# What the scripts that test share. They ask Cargo for the same things, so that each reuses what another has built.

# Debian keeps ethtool, nft and nginx off an ordinary user's path.
PATH=$PATH:/usr/sbin:/sbin

# Both would make a first build much slower. A panic still names its line.
export CARGO_INCREMENTAL=${CARGO_INCREMENTAL:-0} CARGO_PROFILE_DEV_DEBUG=${CARGO_PROFILE_DEV_DEBUG:-false}

target=$(realpath -m "${CARGO_TARGET_DIR:-target}")
readonly target

# Every crate but the benchmarks, with the features of `tasio` that they would have turned on.
readonly without_benchmarks=(--locked --workspace --exclude tasio-bench --features "tasio/in-process,tasio/tokio")

# The features that add code and take none away.
readonly additive_features=tasio-fuzz/driver,tasio/axum

step() {
    echo "ci: at $SECONDS s: $*"
    "$@"
}

# Builds the command and the preloaded libraries. Naming a test gives their dependencies the features that the tests need.
build_product() {
    cargo build "${without_benchmarks[@]}" --lib --bin tasio --test end_to_end
}
