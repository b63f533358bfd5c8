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

# cover_system DIRECTORY: in new mount and network namespaces, lays a throwaway layer over /etc, /usr and /var, and
# empties /tmp and /run. The changes go to a new file system at the directory, since /dev/shm may be noexec.
cover_system() {
    local directory
    mkdir "$1" && mount -t tmpfs none "$1"
    for directory in etc usr var; do
        mkdir -p "$1"/$directory/{upper,work}
        mount -t overlay none -o "lowerdir=/$directory,upperdir=$1/$directory/upper,workdir=$1/$directory/work" /$directory
    done
    mount -t tmpfs none /tmp
    mount -t tmpfs -o mode=755 none /run
    ip link set lo up
}

# Becomes the installed service, with only the capabilities of its unit.
serve_as_the_unit_would() {
    local kept
    kept=$(sed -n 's/^CapabilityBoundingSet=//p' /lib/systemd/system/tasio.service | sed 's/ \?CAP_/,+/g')
    exec setpriv --no-new-privs --bounding-set "-all${kept,,}" tasio serve --config /etc/tasio/tasio.toml
}
