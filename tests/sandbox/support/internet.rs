//! A throwaway host with a small internet of its own, and the commands that run there.
//!
//! Every name under `.test` is 192.0.2.1. These are special:
//!
//! | Name | Is |
//! |---|---|
//! | `intranet.test` | 192.0.2.1, with a certificate from [`COMPANY_CA`], which the host does not trust. |
//! | `local.test` | 127.0.0.1. |
//! | `moving.test` | 192.0.2.1 when first asked for, and then 127.0.0.1. |
//! | `unlisted.test` | Known only to the company's proxy. |
//!
//! | Port | Server |
//! |---|---|
//! | 80, 8080 | HTTP; 8080 on 127.0.0.1 too. `tests/fixtures/internet.py` has the pages. |
//! | 443, 8443 | HTTPS, valid for `api.test`, its subdomains, `other.test` and `unlisted.test`. |
//! | 7; 5432 on 127.0.0.1 | Reads to the end, then answers in capitals. |
//! | 9 | Never accepts. |
//! | 22 | sshd, where the caller is `ada`. |
//! | 53 | DNS. |
//! | 3128 | The company's proxy. |

use std::fs;
use std::os::unix::process::CommandExt;
use std::process::Command;

use nix::unistd::Pid;
use serde_json::Value;

use super::running::Running;
use super::suite::SUITE;
use super::{PYTHON, Run, Scratch, Shell};
use crate::hosts::{each_caller_on_own_host, on_host};

pub const COMPANY_CA: &str = "~/../internet/company.pem";
const LOG: &str = "~/../internet/log";

pub struct Internet<'a> {
    scratch: &'a Scratch,
    init: Pid,
    _host: Running,
}

/// As `each_caller`, on a new host for each.
pub fn each_caller_online(test: impl Fn(&Scratch, &Internet)) {
    each_caller_on_own_host(|s| test(s, &Internet::new(s)));
}

impl<'a> Internet<'a> {
    fn new(s: &'a Scratch) -> Self {
        for program in [PYTHON, "curl", "ip", "openssl"] {
            s.needs(program);
        }
        let Scratch { uid, gid, .. } = s;
        let setup = format!(
            r#"PATH=$PATH:/usr/sbin; ip link set lo up; ip address add 192.0.2.1/32 dev lo
            echo '127.0.0.1 localhost local.test' > /etc/hosts; echo 'nameserver 192.0.2.1' > /etc/resolv.conf
            sed -i 's/^hosts:.*/hosts: files dns/' /etc/nsswitch.conf
            printf '%s\n' "ada:x:{uid}:{gid}::$HOME:/bin/sh" sshd:x:99:99::/:/bin/false > /etc/passwd
            mkdir -p /run/sshd /etc/ssl/certs ~/../internet; cd ~/../internet
            {PYTHON} -c "$SERVERS"; cp public.pem /etc/ssl/certs/ca-certificates.crt"#
        );
        let mut boot = on_host(s, &setup, "echo ready; read _");
        let host = boot.env("SERVERS", include_str!("../../fixtures/internet.py")).start();
        Self { scratch: s, init: host.descendants()[0], _host: host }
    }

    /// Moves one of `Scratch`'s commands to this host.
    fn enter(&self, command: &Command) -> Command {
        let Scratch { uid, gid, .. } = self.scratch;
        let mut entry = self.scratch.bare("nsenter");
        entry
            .args(format!("--target {} --mount --net --pid -S {uid} -G {gid} env -C", self.init).split(' '))
            .arg(self.scratch.path("."))
            .args(command.get_args())
            .uid(0)
            .gid(0);
        entry
    }

    /// Runs a set-up script as root. It must succeed.
    #[track_caller]
    pub fn as_root(&self, script: &str) {
        let mut entry = self.scratch.bare("nsenter");
        entry.args(["--target", &self.init.to_string(), "--mount", "--net", "--pid", "sh", "-ec", script]);
        entry.uid(0).gid(0).run().succeeds();
    }

    /// `sh -c SCRIPT`, unconfined.
    pub fn bare_sh(&self, script: &str) -> Command {
        self.enter(&self.scratch.bare_sh(script))
    }

    /// `sandbox-run FLAGS`
    pub fn runner(&self, flags: &str) -> Command {
        self.enter(&self.scratch.runner(flags))
    }

    /// `sandbox-run FLAGS -- sh -c SCRIPT`
    pub fn sh(&self, flags: &str, script: &str) -> Command {
        self.enter(&self.scratch.sh(flags, script))
    }

    /// `sandbox-run FLAGS -- python3 -c CODE`, with the functions of `proxy_client.py`.
    pub fn python(&self, flags: &str, code: &str) -> Command {
        let client = include_str!("../../fixtures/proxy_client.py");
        self.enter(&self.scratch.python(flags, &format!("{client}\n{code}")))
    }

    /// `sandbox-run FLAGS`, waiting for scripts.
    #[track_caller]
    pub fn shell(&self, flags: &str) -> Shell {
        Shell::open(&mut self.runner(flags))
    }

    /// What the servers were asked since the last look.
    pub fn seen(&self) -> Vec<Value> {
        let log = self.scratch.read(LOG);
        fs::write(self.scratch.path(LOG), "").unwrap();
        log.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
    }

    /// The part of `seen` that went to one service.
    pub fn seen_by(&self, service: &str) -> Vec<Value> {
        self.seen().into_iter().filter(|note| note["service"] == service).collect()
    }

    /// One header of each web request since the last look, or `-` where it was absent.
    pub fn headers(&self, name: &str) -> Vec<String> {
        let value = |request: &Value| request["headers"][name].as_str().unwrap_or("-").to_owned();
        self.seen_by("web").iter().map(value).collect()
    }

    /// Nothing has reached a server since the last look, not even a question about a name.
    #[track_caller]
    pub fn assert_untouched(&self) {
        assert_eq!(self.seen(), [] as [Value; 0]);
    }

    /// The `status` file of every process on this host that runs the binary under test.
    pub fn runners(&self) -> Vec<String> {
        let is_runner =
            |exe| fs::read_link(exe).is_ok_and(|path| path.file_name() == SUITE.runner.file_name());
        let processes = fs::read_dir(format!("/proc/{}/root/proc", self.init)).unwrap();
        processes
            .map(|entry| entry.unwrap().path())
            .filter(|dir| is_runner(dir.join("exe")))
            .filter_map(|dir| fs::read_to_string(dir.join("status")).ok())
            .collect()
    }

    /// The sum of one number over `runners`, such as `Threads` or `VmHWM`.
    pub fn total(&self, field: &str) -> u64 {
        let number = |status: &String| -> u64 {
            let line = status.lines().find_map(|line| line.strip_prefix(field)?.strip_prefix(':'));
            line.unwrap().split_whitespace().next().unwrap().parse().unwrap()
        };
        let runners = self.runners();
        assert!(!runners.is_empty(), "no process to measure");
        runners.iter().map(number).sum()
    }
}
