# shellcheck shell=bash
# What the shell scripts share. Sourcing it moves to the top of the checkout.

set -euo pipefail
shopt -s inherit_errexit
cd "$(dirname "${BASH_SOURCE[0]}")/../.."

die() {
    echo "${0##*/}: $*" >&2
    exit 1
}

# require PROGRAM:DEBIAN_PACKAGE...
# Names all that are missing at once.
require() {
    local entry programs=() packages=()
    for entry; do
        if [[ ! -x $(command -v "${entry%:*}") ]]; then
            programs+=("${entry%:*}")
            packages+=("${entry#*:}")
        fi
    done
    ((${#programs[@]} == 0)) || die "missing programs: ${programs[*]}
  on Debian or Ubuntu: apt-get install ${packages[*]}"
}

# Sets $scratch to a new directory, which is removed at exit.
make_scratch() {
    scratch=$(mktemp -d --tmpdir "sandbox-run-${0##*/}.XXXXXX")
    trap 'rm -rf "$scratch"' EXIT
}

target_directory() {
    cargo metadata --no-deps --format-version 1 | sed 's/.*"target_directory":"\([^"]*\)".*/\1/'
}
