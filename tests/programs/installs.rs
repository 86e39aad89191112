//! Each toolchain, as a user has it, installs a package and builds, and then does so again without a download.
//!
//! `tests/fixtures/toolchains` has a script for each, and `tests/fixtures/registries.py` serves the packages.

use std::process::Command;

use crate::hosts::{each_caller_on_own_host, on_host};
use crate::support::*;

const SECRET: &str = "the-private-key";

fn source(path: &str) -> String {
    std::fs::read_to_string(format!("{}/{path}", env!("CARGO_MANIFEST_DIR"))).expect(path)
}

/// Runs `step` of a toolchain's script as the caller, on a host of its own that has the registries.
fn step(s: &Scratch, tools: &str, name: &str, step: &str) -> Outcome {
    let script =
        ["common", name].map(|name| source(&format!("tests/fixtures/toolchains/{name}.sh"))).concat();
    let ask =
        |script| String::from_utf8(Command::new("sh").args(["-c", script]).output().unwrap().stdout).unwrap();
    // Java takes the home from the user database.
    let setup = format!(
        r#"ip link set lo up; echo "127.0.0.1 localhost $(hostname)" > /etc/hosts
        echo "ada:x:$CALLER:$CALLER::$HOME:/bin/sh" > /etc/passwd
        {PYTHON} -c "$REGISTRIES" ~/../downloads; eval "$SCRIPT"; lay_out"#
    );
    let mut command = on_host(s, &setup, &format!("eval \"$SCRIPT\"; log_in; {step}"));
    command.env("TOOLS", tools).env("SCRIPT", script).env("CALLER", s.uid.to_string());
    if name == "rustup" {
        command.env("RUST_SYSROOT", ask("rustc --print sysroot").trim());
        command.env("RUSTUP_PROGRAM", ask("command -v rustup").trim());
    }
    command.env("REGISTRIES", source("tests/fixtures/registries.py")).run()
}

fn installs_builds_and_is_warm(name: &str) {
    let Ok(tools) = std::env::var("SANDBOX_RUN_TOOLCHAINS") else {
        return skip("SANDBOX_RUN_TOOLCHAINS must name a directory that scripts/install-toolchains filled");
    };
    each_caller_on_own_host(|s| {
        s.repository(".");
        s.write("~/.ssh/id_ed25519", SECRET);
        s.write("~/../downloads", "");
        step(s, &tools, name, "start").succeeds();
        let home =
            || s.host("find ~ -name projects -prune -o -name sandbox-run -prune -o -type f -print | sort");
        let before = home();
        let build = || {
            let inside = r#"$RUNNER -- sh -ec "$SCRIPT
                build; cat ~/.ssh/id_ed25519 2>&1 || true""#;
            let built = step(s, &tools, name, inside);
            built.succeeds().shows("hello\n").shows(&format!("id_ed25519: {ENOENT}")).never_shows(SECRET);
            for complaint in ["sandbox-run: ", "warn", "Warn", "WARN"] {
                built.never_shows(complaint);
            }
            s.read("~/../downloads")
        };
        let downloads = build();
        assert!(downloads.contains("greet"), "it downloaded only: {downloads}");
        step(s, &tools, name, "clean").succeeds();
        assert_eq!(build(), downloads, "the second run downloaded");
        assert_eq!(home(), before, "the host's home has changed");
    });
}

macro_rules! toolchains {
    ($($name:ident)*) => {$(
        #[test]
        #[ignore = "scripts/test-programs runs it"]
        fn $name() {
            installs_builds_and_is_warm(stringify!($name));
        }
    )*};
}

toolchains!(bun conda deno fnm go gradle maven mise npm pnpm pnpm10 poetry pyenv rustup uv yarn yarn4);

#[test]
fn the_manual_lists_the_versions_that_are_installed() {
    let (script, manual) = (source("scripts/install-toolchains"), source("docs/toolchains.md"));
    let pins = script
        .lines()
        .filter(|line| line.starts_with("from_") || line.starts_with("    [") && line.contains('\''));
    let words = pins.flat_map(|line| line.split(['=', '@', ' ', '\'', ')', '-']));
    let versions: Vec<_> = words.filter(|word| word.contains('.')).collect();
    assert!(versions.len() > 10, "{versions:?}");
    for version in versions {
        assert!(manual.contains(version), "docs/toolchains.md lacks {version}");
    }
}
