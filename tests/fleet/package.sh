# shellcheck shell=bash
# The package installs, does the README's job, and leaves nothing behind.

# Every path on the disk, but for what the tests, the logs and dpkg's own books add.
system_files() {
    find / -xdev \( -path /home -o -path /root -o -path /tmp -o -path /var/tmp -o -path /var/log \
        -o -path /var/lib/systemd -o -path '/var/lib/dpkg/*-old' \) -prune -o -print | sort
}

profile_is_loaded() {
    grep -q '^usr.bin.sandbox-run ' /sys/kernel/security/apparmor/profiles
}

the_package_installs() {
    system_files >/tmp/files-before
    exits 0 dpkg --install /guest/sandbox-run.deb
    never_says 'sandbox-run: '
    exits 0 zgrep '^\.TH' /usr/share/man/man1/sandbox-run.1.gz
    exits 0 bash -c 'source /usr/share/bash-completion/completions/sandbox-run && complete -p sandbox-run'
    exits 0 grep '^#compdef sandbox-run' /usr/share/zsh/vendor-completions/_sandbox-run
    exits 0 grep -m 1 '^complete -c sandbox-run' /usr/share/fish/vendor_completions.d/sandbox-run.fish
    exits 0 systemd-analyze verify --man=no sandbox-run@ada.service
    never_says sandbox-run
}

the_readme_works_for_an_ordinary_user() {
    logged_in ada follow_the_readme
}

follow_the_readme() {
    mkdir ~/.ssh ~/next
    echo secret >~/.ssh/key
    echo granted >~/next/file
    exits 0 sandbox-run doctor

    exits 0 sandbox-run -- sh -c 'echo made > file; ls -A . ~'
    says file
    never_says .ssh
    same "$(<file)" made
    exits 0 ls -A ~
    says .ssh

    exits 0 sandbox-run --cow --name try -- sh -c 'echo changed > file'
    same "$(<file)" made
    exits 0 sandbox-run apply try
    same "$(<file)" changed

    hold -p fleet --name team
    same "$(ask 'sandbox-run -p review -- cat file')" changed
    [[ $(ask 'sandbox-run -p review -- touch file 2>&1 | grep touch:') == *'Read-only file system' ]]
    [[ $(ask 'cat ~/next/file 2>&1') == *'No such file or directory' ]]
    exits 0 sandbox-run grant team ~/next
    same "$(ask 'cat ~/next/file')" granted
    release
}

apparmor_has_the_profile_only_where_it_can_parse_it() {
    local link=/etc/apparmor.d/usr.bin.sandbox-run abi=/etc/apparmor.d/abi/4.0
    exits 0 aa-enabled
    if [[ -f $abi ]]; then
        profile_is_loaded
        exits 0 sandbox-run -- cat /proc/self/attr/apparmor/current
        says usr.bin.sandbox-run

        # As in a pod: the runtime enters the profile by name, and the program may be anywhere.
        cp /usr/bin/sandbox-run /tmp/in-a-pod
        exits 0 aa-exec --profile usr.bin.sandbox-run -- setpriv --no-new-privs /tmp/in-a-pod -- cat /proc/self/attr/apparmor/current
        says usr.bin.sandbox-run
        rm /tmp/in-a-pod

        # As if AppArmor 4 came after the package.
        apparmor_parser --remove $link
        rm $link
        dpkg-trigger --by-package apparmor --no-await $abi
        dpkg --triggers-only --pending
        profile_is_loaded

        # As at the next boot.
        apparmor_parser --remove $link
        systemctl restart apparmor
        profile_is_loaded
    else
        exits 1 apparmor_parser --skip-kernel-load --skip-cache /usr/share/sandbox-run/apparmor-profile
        says abi/4.0
        systemctl restart apparmor
        exits 1 profile_is_loaded
    fi
}

the_package_purges_leaving_nothing() {
    configure_agent '' 'sleep 777'
    systemctl enable --now sandbox-run@bob
    eventually pgrep --exact --full 'sleep 777'
    rm -r /etc/sandbox-run

    exits 0 dpkg --purge sandbox-run
    never_says warning
    exits 1 pgrep --full 'sleep 777'
    exits 1 profile_is_loaded
    exits 1 systemctl cat sandbox-run@bob
    system_files | diff /tmp/files-before -
}
