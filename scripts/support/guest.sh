# shellcheck shell=bash
# What the scripts that boot QEMU guests share. A guest is named by its kernel's series, and has
# $scratch/SERIES to itself.

# shellcheck source=scripts/support/common.sh
source "$(dirname "${BASH_SOURCE[0]}")/common.sh"

declare -A debian_suite=([6.1]=bookworm [6.12]=trixie)
debian_keyring=/usr/share/keyrings/debian-archive-keyring.gpg

# Prints DEBIAN_MIRROR, or else the host's mirror.
debian_mirror() {
    [[ -f $debian_keyring ]] || die "missing $debian_keyring: apt-get install debian-archive-keyring"
    # shellcheck disable=SC2016 # apt expands it.
    echo "${DEBIAN_MIRROR:-$(apt-get indextargets --format '$(REPO_URI)' 'Label: Debian' | sed -n 1p)}" |
        grep . || die "apt knows no Debian mirror: run apt-get update, or set DEBIAN_MIRROR"
}

# choose_guests [SERIES]...
# Sets $guests, by default to all, and checks that this host can boot them.
choose_guests() {
    local known series
    mapfile -t known < <(printf '%s\n' "${!debian_suite[@]}" | sort -V)
    (($#)) || set -- "${known[@]}"
    for series; do
        [[ ${debian_suite[$series]-} ]] || die "unknown kernel $series: choose from ${known[*]}"
    done
    guests=("$@")
    [[ $(uname -m) == x86_64 ]] || die "a guest runs the host's programs, so the host must be x86_64"
    require busybox:busybox-static cpio:cpio qemu-system-x86_64:qemu-system-x86 unxz:xz-utils
    ! ldd "$(command -v busybox)" &>/dev/null || die "busybox is not static: apt-get install busybox-static"
    umask 022
}

# initramfs KERNEL_DIRECTORY STAGE
initramfs() {
    # What guest-init loads, with all that it depends on.
    local modules='/(drivers/virtio|net/9p|fs/(9p|netfs|fscache|overlayfs|ext4|jbd2))/'
    modules+='|/(vsock|af_alg|virtio_blk|mbcache|crc16|crc32c_generic)\.ko'
    modules+='|/(nfnetlink|nf_(tables|nat|conntrack|defrag_ipv[46])|nft_(chain_nat|redir|ct)|libcrc32c)\.ko'
    mkdir -p "$2"/{bin,lib/modules,modules}
    install scripts/support/guest-init "$2/init"
    install "$(command -v busybox)" "$2/bin"
    find "$1/modules" -type f | grep -E "$modules" | xargs -d '\n' cp -t "$2/modules"
    find "$2/modules" -name '*.xz' -exec unxz {} +
    (cd "$2" && find . | cpio --quiet --create --format newc --owner 0:0)
}

# boot SERIES DEADLINE KERNEL_ARGS [QEMU_ARG]...
# What is in $scratch/SERIES/stage joins the initramfs. Prints the guest's second serial port, and
# fails unless that shows the right kernel and success.
boot() {
    local own=$scratch/$1 kernel
    kernel=$(target_directory)/kernels/$1
    [[ -d $kernel ]] || scripts/support/fetch-kernel "${debian_suite[$1]}" "$kernel"
    initramfs "$kernel" "$own/stage" >"$own/initramfs"
    # Each of these saves a third of the emulator's time: one processor, which needs no atomic
    # instructions, and fixed addresses, which let it reuse the code that it has translated.
    timeout --foreground "$2" qemu-system-x86_64 \
        -accel tcg -m 2G -nodefaults -display none -no-reboot \
        -kernel "$kernel/vmlinuz" -initrd "$own/initramfs" \
        -append "console=ttyS0 quiet panic=-1 mitigations=off norandmaps $3" \
        -serial "file:$own/console" -serial stdio "${@:4}" </dev/null | tee "$own/output"
    grep -qF "guest: Linux $1." "$own/output"
    grep -q '^guest: exit status 0' "$own/output"
}

# side_by_side FUNCTION
# Calls FUNCTION SERIES for all of $guests at once, with the series before each line that it prints.
side_by_side() {
    local series failed=()
    for series in "${guests[@]}"; do
        mkdir "$scratch/$series"
    done
    for series in "${guests[@]}"; do
        (
            trap - INT # A background job would ignore Ctrl-C.
            "$1" "$series"
            touch "$scratch/$series/passed"
        ) 2>&1 | sed -u "s/^/[$series] /" &
    done
    wait
    for series in "${guests[@]}"; do
        [[ ! -f $scratch/$series/passed ]] || continue
        failed+=("$series")
        [[ -f $scratch/$series/console ]] || continue
        echo "-- the end of the console of Linux $series"
        tail -n 40 "$scratch/$series/console"
    done
    ((${#failed[@]} == 0)) || die "failed on Linux ${failed[*]}"
}

# private_apt SUITE ARCHITECTURE DIRECTORY
# Afterwards `apt-get -c DIRECTORY/apt.conf` downloads from that suite. apt's sources and state stay as they are.
private_apt() {
    local suite=$1 architecture=$2 top=$3 mirror
    mirror=$(debian_mirror)
    mkdir -p "$top/lists/partial" "$top/cache"
    echo "deb [arch=$architecture signed-by=$debian_keyring] $mirror $suite main" >"$top/sources.list"
    # Read after the host's settings, so that its proxy still applies. Its hooks would change the host.
    cat >"$top/apt.conf" <<END
#clear APT::Update;
Dir::Etc::SourceList "$top/sources.list";
Dir::Etc::SourceParts "-";
Dir::State::Lists "$top/lists";
Dir::State::status "/dev/null";
Dir::Cache "$top/cache";
APT::Architecture "$architecture";
APT::Default-Release "";
APT::Sandbox::User "$(id -un)";
Acquire::Languages "none";
Acquire::Retries "3";
END
    apt-get -c "$top/apt.conf" -qq update --error-on=any
}
