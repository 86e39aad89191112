//! The store's parsers, for the fuzz target of the records.

use std::fs;
use std::path::Path;

use serde_json::Value;

use super::settings::document::{Format, pick};
use super::unsaved::{self, Entry, HostFile, ProjectFile};
use super::{merge, open_directory};
use crate::fuzz::{self, Parser};
use crate::paths::RealPath;

/// A sweep removes the copies that a list calls unchanged, and nothing outside the run's directory.
fn list_parser<T: Entry>(seed: T) -> Parser {
    let top = tempfile::tempdir().unwrap();
    let (run, outside) = (top.path().join("run"), top.path().join("a"));
    fs::create_dir_all(run.join("home")).unwrap();
    std::os::unix::fs::symlink("../..", run.join("home/up")).unwrap();
    let make = |file: &Path| fs::File::create(file).unwrap().set_modified(std::time::UNIX_EPOCH).unwrap();
    make(&outside);
    let directory = open_directory(rustix::fs::CWD, &run).unwrap();
    Parser::new([postcard::to_stdvec(&[seed][..]).unwrap()], move |list| {
        make(&run.join("home/a"));
        fs::write(run.join(T::LIST), list).unwrap();
        let entries = unsaved::read_list::<T>(&directory).unwrap();
        entries.iter().for_each(|entry| fuzz::assert_stays_below(&unsaved::place_of(entry)));
        unsaved::changed_copies(&directory).unwrap();
        assert!(top.path().join("a").exists(), "a file outside the run is gone");
        !run.join("home/a").exists()
    })
}

/// The base, the host's and the run's version of a home file, with a NUL between them.
fn check_merge(input: &[u8]) -> bool {
    let [base, earlier, later] = input.splitn(3, |&byte| byte == 0).collect::<Vec<_>>()[..] else {
        return false;
    };
    let Ok(merged) = merge::json(Some(base), earlier, later) else { return false };
    let value = |text: &[u8]| serde_json::from_slice::<Value>(text);
    let (base, merged) = (value(base).unwrap_or_default(), value(merged.text.as_bytes()).unwrap());
    let (earlier, later) = (value(earlier).unwrap(), value(later).unwrap());
    for key in [&earlier, &later, &merged].iter().flat_map(|version| version.as_object().unwrap().keys()) {
        for (idle, other) in [(&earlier, &later), (&later, &earlier)] {
            assert!(
                idle.get(key) != base.get(key) || merged.get(key) == other.get(key),
                "{key} has lost a change"
            );
        }
    }
    true
}

/// What is picked from an agent's settings holds no other key once it is written and read again.
fn check_settings(format: Format, text: &[u8]) -> bool {
    let Some(picked) = pick(Some(&format.parse(text)), &["model", "*_KEY"]) else { return false };
    let Ok(written) = format.render(&picked) else { return false };
    let read = format.parse(written.as_bytes());
    let mut keys = read.as_object().into_iter().flat_map(|object| object.keys());
    assert!(keys.all(|key| key == "model" || key.ends_with("_KEY")), "{written}");
    true
}

pub fn parsers() -> impl Iterator<Item = Parser> {
    let settings = [
        (Format::Json, r#"{"model": ["a", 1.5], /* b */ "hooks": {"A_KEY": "\n"},}"#),
        (Format::Toml, "model = '''a\nb'''\nnotify = ['c']\n[A_KEY.d]\ne = 1\n"),
        (Format::Env, "# a\nA_KEY=b\r\nNODE_OPTIONS=c\n"),
    ];
    let versions = [r#"{"a":[1],"b":{"c":1}}"#, r#"{"a":[1,2],"b":{"c":2}}"#, r#"{"a":[1,3],"b":{"d":"e"}}"#];
    let place = b"home/up/../a".to_vec();
    let files = [
        list_parser(HostFile { place: place.clone(), modified: (0, 0) }),
        list_parser(ProjectFile { place, project_store: RealPath::new("/store"), base: Some(Vec::new()) }),
        Parser::new([versions.join("\0")], check_merge),
    ];
    let settings =
        settings.map(|(format, seed)| Parser::new([seed], move |text| check_settings(format, text)));
    files.into_iter().chain(settings)
}
