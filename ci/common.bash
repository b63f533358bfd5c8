# shellcheck shell=bash
# What the scripts that start programs share.

fail() {
    echo "$0: $*" >&2
    exit 1
}

stop_all() {
    local running
    mapfile -t running < <(jobs -pr)
    [ ${#running[@]} = 0 ] || kill "${running[@]}" 2>/dev/null || true
    wait
}

eventually() {
    local deadline=$((SECONDS + 20))
    until "$@" >/dev/null 2>&1; do
        ((SECONDS < deadline)) || fail "\`$*\` never succeeded"
        sleep 0.05
    done
}
