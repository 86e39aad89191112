# shellcheck shell=bash
# What the scripts of the Node client share.

# shellcheck source=scripts/support/common.sh
source "$(dirname "${BASH_SOURCE[0]}")/common.sh"

# shellcheck disable=SC2034 # For the scripts that source this.
tools=$PWD/clients/node_modules/.bin

# install_locked DIRECTORY
# Installs what its lock file lists, unless that has been done since the file changed.
install_locked() {
    require node:nodejs npm:npm
    [[ $1/node_modules/.package-lock.json -nt $1/package-lock.json ]] ||
        npm ci --prefix "$1" --ignore-scripts --no-audit --no-fund --loglevel error >&2
}

install_node_tools() {
    install_locked clients
}
