//! What the fuzz targets share. `docs/fuzzing.md` lists them.
//!
//! A target is a unit test. Under `cargo test` it checks its seeds, and under `scripts/fuzz` it fuzzes.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::Path;
use std::process::{Command, Stdio};
use std::sync::atomic::{AtomicBool, Ordering};
use std::{env, fs};

/// A directory of inputs, which are checked besides the seeds.
const CORPUS: &str = "SANDBOX_RUN_FUZZ_CORPUS";
/// libFuzzer's arguments, one on each line. With these the corpus is fuzzed, and not only checked.
const ARGUMENTS: &str = "SANDBOX_RUN_FUZZ_ARGUMENTS";

static IS_FUZZING: AtomicBool = AtomicBool::new(false);

/// Panics if a parser has misread an input. Otherwise tells whether the parser took it.
type Check = Box<dyn Fn(&[u8]) -> bool>;

/// One parser of a target.
pub struct Parser {
    /// Each with whether the parser must take it.
    seeds: Vec<(Vec<u8>, bool)>,
    check: Check,
}

impl Parser {
    /// The parser must take each seed, so a check cannot go idle unnoticed when a format changes.
    pub fn new(
        seeds: impl IntoIterator<Item = impl Into<Vec<u8>>>,
        check: impl Fn(&[u8]) -> bool + 'static,
    ) -> Self {
        Self { seeds: seeds.into_iter().map(|seed| (seed.into(), true)).collect(), check: Box::new(check) }
    }

    pub fn of_text(
        seeds: impl IntoIterator<Item = impl Into<Vec<u8>>>,
        check: impl Fn(&str) -> bool + 'static,
    ) -> Self {
        Self::new(seeds, move |input| str::from_utf8(input).is_ok_and(&check))
    }

    /// Adds seeds that the parser must refuse. Few mutations lead from those to one that fools it.
    pub fn refusing(mut self, seeds: impl IntoIterator<Item = impl Into<Vec<u8>>>) -> Self {
        self.seeds.extend(seeds.into_iter().map(|seed| (seed.into(), false)));
        self
    }
}

/// An input's first byte chooses among `parsers`.
pub fn run(parsers: impl IntoIterator<Item = Parser>) {
    let parsers: Vec<_> = parsers.into_iter().collect();
    let corpus = env::var_os(CORPUS);
    for (index, Parser { seeds, check }) in parsers.iter().enumerate() {
        for (number, (seed, is_valid)) in seeds.iter().enumerate() {
            assert_eq!(check(seed), *is_valid, "parser {index}, seed {}", seed.escape_ascii());
            if let Some(corpus) = &corpus {
                let file = Path::new(corpus).join(format!("seed-{index}-{number}"));
                fs::write(file, [&[index as u8], &seed[..]].concat()).unwrap();
            }
        }
    }
    let Some(corpus) = corpus else { return };
    let check = move |input: &[u8]| {
        if let Some((&index, rest)) = input.split_first() {
            (parsers[usize::from(index) % parsers.len()].check)(rest);
        }
    };
    if let Ok(arguments) = env::var(ARGUMENTS) {
        IS_FUZZING.store(true, Ordering::Relaxed);
        let arguments = arguments.lines().chain(corpus.to_str());
        crate::sys::testing::libfuzzer::run(arguments, Box::leak(Box::new(check)));
    }
    for file in fs::read_dir(corpus).unwrap().map(|entry| entry.unwrap().path()) {
        println!("{}", file.display());
        check(&fs::read(file).unwrap());
    }
}

/// For a check that starts a program. While fuzzing, it is made for one input in `share`; otherwise for each.
pub fn is_sampled(input: &[u8], share: u64) -> bool {
    let mut hasher = DefaultHasher::new();
    input.hash(&mut hasher);
    hasher.finish().is_multiple_of(share) || !IS_FUZZING.load(Ordering::Relaxed)
}

/// What git prints in `directory`, with none of the user's settings. None if it fails.
pub fn git(directory: &Path, arguments: &[&str], input: &[u8]) -> Option<Vec<u8>> {
    let file = tempfile::NamedTempFile::new().unwrap();
    fs::write(&file, input).unwrap();
    let mut git = Command::new("git");
    git.env_clear().envs(env::var_os("PATH").map(|path| ("PATH", path))).env("GIT_CONFIG_NOSYSTEM", "1");
    git.current_dir(directory).args(arguments).stdin(file.into_file()).stderr(Stdio::null());
    let output = git.output().expect("these tests need git");
    output.status.success().then_some(output.stdout)
}

/// Asserts that `path` is made of plain names, so that it stays below the directory that it starts at.
#[track_caller]
pub fn assert_stays_below(path: &Path) {
    let mut names = path.as_os_str().as_encoded_bytes().split(|&byte| byte == b'/');
    assert!(path.is_relative() && names.all(|name| name != b".."), "{path:?} leads out");
}
