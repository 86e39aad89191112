//! npm, pip and cargo build and install inside.

use std::process::Command;

use crate::hosts::{each_caller_on_own_host, on_host};
use crate::support::*;
use crate::toolchains::path_with;

#[test]
#[ignore = "scripts/test-programs runs it"]
fn npm_installs_into_the_project_and_globally_into_the_cache() {
    each_caller(|s| {
        s.write("greet/package.json", r#"{"name": "greet", "version": "1.0.0", "bin": "cli.js"}"#);
        s.write("greet/cli.js", "#!/usr/bin/env node\nconsole.log('hello');");
        s.write("package.json", "{}");
        let install =
            "set -e; npm pack -s ./greet; npm install ./greet-1.0.0.tgz; npm install -g ./greet-1.0.0.tgz";
        s.sh("--net none -e npm_config_offline=true", install).run().succeeds().is_quiet();
        s.sh("", "node_modules/.bin/greet && greet && ls ~/.npm").run().shows("hello\nhello\n_cacache");
        assert!(!s.exists("~/.npm") && !s.exists("~/.cache/tools"));
    });
}

#[test]
#[ignore = "scripts/test-programs runs it"]
fn pip_installs_into_a_virtualenv() {
    each_caller(|s| {
        s.write("wheel/greet.py", "def main(): print('hello')");
        for (file, text) in [
            ("METADATA", "Metadata-Version: 2.1\nName: greet\nVersion: 1\n"),
            ("WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n"),
            ("entry_points.txt", "[console_scripts]\ngreet = greet:main\n"),
            ("RECORD", ""),
        ] {
            s.write(&format!("wheel/greet-1.dist-info/{file}"), text);
        }
        s.host(&format!("{PYTHON} -m zipfile -c greet-1-py3-none-any.whl wheel/*"));
        let install = format!("{PYTHON} -m venv env && env/bin/pip install -q --no-index -f . greet");
        s.sh("--net none", &install).run().succeeds().is_quiet();
        s.runner("-- env/bin/greet").run().prints("hello");
    });
}

/// Runs `sandbox-run --net none -- sh -ec SCRIPT` for a caller whose home has the suite's own Rust, as
/// rustup lays it out. The crates that the suite's cargo has downloaded are in `~/downloads`.
fn with_rust(s: &Scratch, script: &str) -> Outcome {
    let ask = |script| Command::new("sh").args(["-c", script]).output().unwrap().stdout;
    let found = ask("rustc --print sysroot; command -v rustup; echo ${CARGO_HOME:-~/.cargo}/registry");
    let found = String::from_utf8(found).unwrap();
    let [sysroot, rustup, registry] = found.lines().collect::<Vec<_>>()[..] else {
        panic!("no rustc or no rustup on PATH: {found}");
    };
    s.write("~/.rustup/settings.toml", "version = '12'\ndefault_toolchain = 'own'\n");
    for dir in ["~/.rustup/toolchains/own", "~/.cargo/bin", "~/downloads"] {
        s.mkdir(dir);
    }
    let setup = format!(
        "mount --bind -r '{sysroot}' ~/.rustup/toolchains/own; mount --bind -r '{registry}' ~/downloads
         install '{rustup}' ~/.cargo/bin; for name in cargo rustc; do ln -sf rustup ~/.cargo/bin/$name; done"
    );
    on_host(s, &setup, "$RUNNER --net none --home-ro downloads -- sh -ec \"$SCRIPT\"")
        .env("PATH", path_with(s, "~/.cargo/bin"))
        .env("SCRIPT", script)
        .run()
}

#[test]
#[ignore = "scripts/test-programs runs it"]
fn cargo_builds_with_a_read_only_toolchain_and_installs_into_the_cache() {
    each_caller_on_own_host(|s| {
        s.write("Cargo.toml", "[package]\nname = 'greet'\nedition = '2021'\n");
        s.write("src/main.rs", "fn main() { println!(\"hello\") }");
        with_rust(s, "cargo build -q; target/debug/greet; cargo install -q --debug --path .")
            .prints("hello")
            .is_quiet();
        s.runner("-- greet").run().prints("hello");
        assert_eq!(s.host("ls -A ~/.cargo"), "bin\n");
        assert!(!s.exists("~/.cargo/bin/greet"));
    });
}

#[test]
#[ignore = "scripts/test-programs runs it"]
fn this_project_builds_under_dev() {
    each_caller_on_own_host(|s| {
        // Once is enough for a build this long.
        if s.uid == 0 {
            return;
        }
        let mut copy = Command::new("cp");
        copy.current_dir(env!("CARGO_MANIFEST_DIR"));
        copy.args(["-r", "Cargo.toml", "Cargo.lock", "build.rs", "src", "profiles", "clients", &s.path(".")]);
        copy.run().succeeds();
        with_rust(s, "mkdir ~/.cargo/registry; cp -r ~/downloads/index ~/downloads/cache ~/.cargo/registry")
            .succeeds();
        // Cargo goes on where it was stopped, so that no step outlasts the deadline on a slow machine.
        let step = |_| with_rust(s, "timeout 110 cargo build -q --frozen --config profile.dev.debug=0");
        (0..6).map(step).find(|step| step.status.code() != Some(124)).expect("a build that ends").succeeds();
        s.runner("-- target/debug/sandbox-run --version").run().shows(env!("CARGO_PKG_VERSION"));
    });
}
