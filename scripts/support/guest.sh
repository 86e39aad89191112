# shellcheck shell=bash
# What the scripts that boot QEMU guests share. A guest is named by its kernel's series, and has
# $scratch/SERIES to itself.

# shellcheck source=scripts/support/debian.sh
source "$(dirname "${BASH_SOURCE[0]}")/debian.sh"

declare -A debian_suite=([6.1]=bookworm [6.12]=trixie)
declare -A debian_architecture=([x86_64]=amd64 [aarch64]=arm64)
guest_architecture=x86_64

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
    [[ $(uname -m) == x86_64 ]] || die "the host must be x86_64"
    require cpio:cpio unxz:xz-utils
    umask 022
    "prepare_$guest_architecture"
}

# Each of these two sets $guest_usr, $busybox, and $machine: QEMU's options for a machine with two serial
# ports. The first is $console, and the second is $results_port.

prepare_x86_64() {
    require busybox:busybox-static qemu-system-x86_64:qemu-system-x86
    guest_usr=/usr busybox=$(command -v busybox)
    ! ldd "$busybox" &>/dev/null || die "busybox is not static: apt-get install busybox-static"
    machine=(-serial chardev:console -serial chardev:results) console=ttyS0 results_port=ttyS1
}

prepare_aarch64() {
    require qemu-system-aarch64:qemu-system-arm
    guest_usr=$(target_directory)/userland-aarch64
    [[ -d $guest_usr ]] || scripts/support/fetch-userland arm64 "$guest_usr"
    busybox=$guest_usr/bin/busybox
    # This processor runs 32-bit programs too, and has no pointer authentication, which is slow to emulate.
    machine=(-machine virt -cpu cortex-a72 -serial chardev:console -device "pci-serial,chardev=results")
    console=ttyAMA0 results_port=ttyS0
}

# initramfs KERNEL_DIRECTORY STAGE
initramfs() {
    # What guest-init loads, with all that it depends on.
    local modules='/(drivers/virtio|net/9p|fs/(9p|netfs|fscache|overlayfs|ext4|jbd2))/'
    modules+='|/(vsock|af_alg|virtio_blk|mbcache|crc16|crc32c_generic)\.ko'
    modules+='|/(nfnetlink|nf_(tables|nat|conntrack|defrag_ipv[46])|nft_(chain_nat|redir|ct)|libcrc32c)\.ko'
    mkdir -p "$2"/{bin,lib/modules,modules}
    install scripts/support/guest-init "$2/init"
    install "$busybox" "$2/bin"
    find "$1/modules" -type f | grep -E "$modules" | xargs -d '\n' cp -t "$2/modules"
    find "$2/modules" -name '*.xz' -exec unxz {} +
    (cd "$2" && find . | cpio --quiet --create --format newc --owner 0:0)
}

# boot SERIES DEADLINE KERNEL_ARGS [QEMU_ARG]...
# What is in $scratch/SERIES/stage joins the initramfs. Prints the guest's second serial port, and
# fails unless that shows the right kernel and success.
boot() {
    local own=$scratch/$1 kernel
    kernel=$(target_directory)/kernels/$1-$guest_architecture
    [[ -d $kernel ]] ||
        scripts/support/fetch-kernel "${debian_suite[$1]}" "${debian_architecture[$guest_architecture]}" "$kernel"
    initramfs "$kernel" "$own/stage" >"$own/initramfs"
    # Each of these saves a third of the emulator's time: one processor, which needs no atomic
    # instructions, and fixed addresses, which let it reuse the code that it has translated.
    timeout --foreground "$2" "qemu-system-$guest_architecture" \
        -accel tcg -m 2G -nodefaults -display none -no-reboot \
        -kernel "$kernel/vmlinuz" -initrd "$own/initramfs" \
        -append "console=$console RESULTS_PORT=/dev/$results_port quiet panic=-1 mitigations=off norandmaps $3" \
        -chardev "file,id=console,path=$own/console" -chardev stdio,id=results \
        "${machine[@]}" "${@:4}" </dev/null | tee "$own/output"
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
