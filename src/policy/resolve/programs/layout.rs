//! What installations are made of, by name.
//!
//! An installation is never shown as a whole, because a tool's own directory is also where it keeps its
//! tokens. Only the parts that are listed here are.

use std::ffi::OsStr;

use crate::policy::glob;

/// Directories of programs whose parent is their installation.
const PROGRAMS: &[&str] = &["bin", "sbin", "libexec", "shims", "condabin"];

/// Programs and libraries, with the directories of cross compilers.
pub const USUAL_PARTS: &[&str] = &[
    "bin",
    "lib",
    "lib32",
    "lib64",
    "libexec",
    "include",
    "*-linux-gnu*",
    "*-linux-musl*",
    "*-none-e*",
    "*-elf",
];

/// Further parts, each list for the installations that have one of the paths before it. Elsewhere the same
/// names hold people's own files.
pub const MARKED_PARTS: &[(&[&str], &[&str])] = &[
    (&["lib", "libexec", "include", "share/man"], &["share"]),
    // A JDK. Not conf/management, which holds the passwords for JMX.
    (
        &["bin/java"],
        &[
            "release",
            "jre",
            "jmods",
            "conf/security",
            "conf/jaxp.properties",
            "conf/logging.properties",
            "conf/net.properties",
        ],
    ),
    // Maven. Not conf/settings.xml, which holds those of repositories.
    (&["bin/m2.conf"], &["boot", "conf/logging"]),
    (&["pkg/tool"], &["VERSION", "go.env", "misc", "pkg", "src"]),
    (&["pyvenv.cfg"], &["pyvenv.cfg"]),
    (&["conda-meta"], &["conda-meta/history", "etc/profile.d", "ssl"]),
    (&["Cellar"], &["Cellar", "opt", "etc/ca-certificates"]),
    (&["specifications"], &["specifications", "gems", "extensions"]),
    // Version managers, such as rbenv.
    (&["shims"], &["shims", "versions", "version", "installs", "plugins", "*env.d"]),
];

/// What a hidden directory of the home may have besides, such as `~/.volta` or `~/.elan`.
pub const HIDDEN_DIRECTORY_PARTS: &[&str] = &["toolchains", "tools", "versions", "version", "layout.v*"];

/// Secrets, whatever their mode.
const SECRETS: &[&str] = &[
    ".aws",
    ".env",
    ".env.*",
    ".envrc",
    ".git",
    ".gnupg",
    ".ssh",
    ".*rc",
    "*.env",
    "*.jks",
    "*.kdbx",
    "*.key",
    "*.keystore",
    "*.p12",
    "*.pem",
    "*.pfx",
    "auth.json",
    "auth.toml",
    "id_*sa",
    "id_ed25519",
    // .NET's private keys.
    "corefx",
];

/// A program may have one of these in its name, as `git-credential-manager` does.
const SECRET_WORDS: &[&str] = &["credential", "passwd", "password", "secret", "token"];

pub fn is_any(patterns: &[&str], name: &OsStr) -> bool {
    patterns.iter().any(|pattern| glob::matches(pattern.as_ref(), name))
}

pub fn is_for_programs(name: &OsStr) -> bool {
    is_any(PROGRAMS, name)
}

pub fn looks_secret(name: &OsStr, is_program: bool) -> bool {
    let has_word = || {
        let name = name.to_string_lossy().to_ascii_lowercase();
        SECRET_WORDS.iter().any(|word| name.contains(word))
    };
    is_any(SECRETS, name) || !is_program && has_word()
}
