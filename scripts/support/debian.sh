# shellcheck shell=bash
# Fetching Debian's packages without installing them. apt's sources and state stay as they are.

# shellcheck source=scripts/support/common.sh
source "$(dirname "${BASH_SOURCE[0]}")/common.sh"

debian_keyring=/usr/share/keyrings/debian-archive-keyring.gpg

# find_mirror VARIABLE LABEL
# Prints that variable, or else the host's mirror with that label.
find_mirror() {
    [[ -f $debian_keyring ]] || die "missing $debian_keyring: apt-get install debian-archive-keyring"
    # shellcheck disable=SC2016 # apt expands it.
    echo "${!1:-$(apt-get indextargets --format '$(REPO_URI)' "Label: $2" | sed -n 1p)}" |
        grep . || die "apt knows no $2 mirror: run apt-get update, or set $1"
}

debian_mirror() {
    find_mirror DEBIAN_MIRROR Debian
}

# private_apt SUITE[,SUITE] ARCHITECTURE[,ARCHITECTURE] DIRECTORY
# Afterwards `apt-get -c DIRECTORY/apt.conf` downloads from those suites, by default for the first architecture.
private_apt() {
    local architectures=$2 top=$3 suite mirror
    require apt-get:apt dpkg-deb:dpkg
    mkdir -p "$top/lists/partial" "$top/cache"
    for suite in ${1//,/ }; do
        case $suite in
        *-security) mirror=$(find_mirror DEBIAN_SECURITY_MIRROR Debian-Security) ;;
        *) mirror=$(debian_mirror) ;;
        esac
        echo "deb [arch=$architectures signed-by=$debian_keyring] $mirror $suite main"
    done >"$top/sources.list"
    # Read after the host's settings, so that its proxy still applies. Its hooks would change the host.
    cat >"$top/apt.conf" <<END
#clear APT::Update;
Dir::Etc::SourceList "$top/sources.list";
Dir::Etc::SourceParts "-";
Dir::State::Lists "$top/lists";
Dir::State::status "/dev/null";
Dir::Cache "$top/cache";
Dir::Cache::pkgcache "pkgcache.bin";
APT::Architecture "${architectures%%,*}";
APT::Architectures "$architectures";
APT::Default-Release "";
APT::Sandbox::User "$(id -un)";
Acquire::Languages "none";
Acquire::Retries "3";
END
    apt-get -c "$top/apt.conf" -qq update --error-on=any
}

# download_with_dependencies APT_DIRECTORY PACKAGE...
# Leaves them in APT_DIRECTORY/cache/archives.
download_with_dependencies() {
    apt-get -c "$1/apt.conf" -qq install --download-only --no-install-recommends "${@:2}"
}

# unpack DIRECTORY DEB...
# Runs none of their scripts. What they have in /bin, /sbin and /lib goes into DIRECTORY/usr.
unpack() {
    local name deb
    for name in bin sbin lib; do
        mkdir -p "$1/usr/$name"
        ln -sfT "usr/$name" "$1/$name"
    done
    for deb in "${@:2}"; do
        dpkg-deb --fsys-tarfile "$deb" | tar -x -C "$1" --keep-directory-symlink --no-same-owner \
            --exclude ./usr/share/doc --exclude ./usr/share/man --exclude ./usr/share/locale
    done
}
