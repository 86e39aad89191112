//! The directory that holds the binary under test and every scratch directory.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};
use std::sync::LazyLock;

pub static SUITE: LazyLock<Suite> = LazyLock::new(Suite::new);

pub struct Suite {
    pub dir: PathBuf,
    /// A copy of `sandbox-run` that any user can reach.
    pub runner: PathBuf,
    /// A static is never dropped, so this process removes `dir` when our exit closes its stdin.
    _janitor: Child,
}

impl Suite {
    fn new() -> Self {
        let dir = tempfile::TempDir::with_prefix("sandbox-tests-").unwrap();
        let dir = dir.keep().canonicalize().unwrap();
        fs::set_permissions(&dir, Permissions::from_mode(0o755)).unwrap();
        let janitor = Command::new("sh")
            .args(["-c", r#"read _; chmod -R u+rwX "$0"; rm -rf "$0""#])
            .arg(&dir)
            .stdin(Stdio::piped())
            .stdout(Stdio::null())
            .stderr(Stdio::null())
            .process_group(0)
            .spawn()
            .unwrap();

        let built =
            std::env::var_os("SANDBOX_RUN_BIN").unwrap_or_else(|| env!("CARGO_BIN_EXE_sandbox-run").into());
        let runner = dir.join("bin/sandbox-run");
        // Another process copies it: a descriptor of ours could leak into a fork and cause ETXTBSY.
        let mut install = Command::new("install");
        install.arg("-D").arg(&built).arg(&runner);
        assert!(install.status().unwrap().success(), "cannot copy {built:?}");

        Self { dir, runner, _janitor: janitor }
    }
}
