//! The programs that a script hands over to: its interpreter, and what a shim or a wrapper execs.

use std::path::{Path, PathBuf};

/// A larger file is not read: it is no shim, and most are binaries.
pub const MAX_BYTES: u64 = 16 << 10;

/// What an interpreter runs without its being executable.
const CODE: &[&str] = &["cjs", "jar", "js", "mjs", "phar", "py", "rb"];

pub fn is_code(path: &Path) -> bool {
    path.extension().is_some_and(|extension| CODE.iter().any(|known| extension == *known))
}

/// The absolute paths that `text`, a script in `directory`, runs. Of a command's arguments only code counts:
/// any other may be a file of secrets.
pub fn runs(text: &[u8], directory: &Path, home: &Path) -> Vec<PathBuf> {
    let Some(text) = text.strip_prefix(b"#!").map(String::from_utf8_lossy) else { return Vec::new() };
    let locate = |word: &str| {
        // npm and pnpm call a shim's own directory `basedir`.
        let known = [("~/", home), ("$HOME/", home), ("${HOME}/", home), ("$basedir/", directory)];
        let path = known.iter().find_map(|(name, start)| Some(start.join(word.strip_prefix(name)?)));
        Some(path.unwrap_or_else(|| word.into())).filter(|path| path.is_absolute())
    };
    let mut found: Vec<_> = text.split_whitespace().next().and_then(locate).into_iter().collect();
    // pip writes `'''exec'` where the interpreter's path is too long for the first line.
    let commands = text.lines().filter_map(|line| {
        ["exec ", "'''exec' "].iter().find_map(|start| line.trim_start().strip_prefix(start))
    });
    for words in commands.filter_map(shlex::split) {
        let paths = words.iter().enumerate().filter_map(|(index, word)| Some((index, locate(word)?)));
        found.extend(paths.filter(|(index, path)| *index == 0 || is_code(path)).map(|(_, path)| path));
    }
    found
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_interpreter_the_program_and_its_code_count() {
        let text = "#! /kit/sh -e\r\n. /kit/settings\r\n  exec \"$HOME/my kit/run\" -i ~/key \"$@\"\r\n\
                    exec node \"$basedir/../cli.js\"\nexec 'unclosed /kit/other";
        let found = runs(text.as_bytes(), "/d".as_ref(), "/h".as_ref());
        assert_eq!(found, ["/kit/sh", "/h/my kit/run", "/d/../cli.js"].map(PathBuf::from));
        assert!(runs(b"exec /kit/run", "/d".as_ref(), "/h".as_ref()).is_empty());
    }
}
