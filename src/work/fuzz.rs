//! The fuzz target for the store's records. A sandbox can write those of its sub-agents.

use std::fs;
use std::path::Path;
use std::rc::Rc;

use super::layer::Kind;
use super::ledger::{self, Base, Ledger};
use super::record::{self, Record};
use super::tree::Tree;
use super::version::Version;
use super::{git, parts};
use crate::fuzz::{self, Parser};
use crate::policy::places::Places;

const CHILD: &str = "sub/kept/child";
const TOP: &str = r#"{"format":2,"profiles":["dev"],"command":["sh",[255]],
"started":{"seconds":1,"nanoseconds":2},"home":"/h","working_dir":"/h/app","is_writable":true,
"repository":"/h/main/.git","copy_on_write":true,"hidden":[["/h/.ssh",true]],"protected":[],
"alerts":["/h/app/a"],"alert_patterns":[["/h/app","*.b"]],"logs":[null,"/h/log"],"scratch":["c"]}"#;

fn open(directory: &tempfile::TempDir) -> Rc<Tree> {
    Rc::new(Tree::open(&directory.path().canonicalize().unwrap()).unwrap())
}

/// Whatever a sub-agent's record says, its work goes only where the top run could write.
fn record_parser() -> Parser {
    let run = tempfile::tempdir().unwrap();
    for kind in [Kind::Project, Kind::Repository, Kind::Home] {
        fs::create_dir_all(run.path().join(CHILD).join(kind.directory()).join("work")).unwrap();
    }
    let (tree, places) = (open(&run), Places::without_variables());
    let top: Record = serde_json::from_str(TOP).unwrap();
    let nested = TOP.replace("/h/app\"", "/h/app/a/../b.git\"").replace("/h/main/", "/h/app/");
    Parser::new([TOP.to_owned(), nested], move |text| {
        fs::write(run.path().join(CHILD).join(record::FILE), text).unwrap();
        let child = parts::find(&places, &tree, "top", Some(&top)).pop().unwrap();
        for site in &child.sites {
            let target: &Path = &site.target;
            fuzz::assert_stays_below(site.target.relative());
            let is_in_git = target.iter().any(|name| name.eq_ignore_ascii_case(".git"));
            let is_placed = match site.kind {
                Kind::Project => target.starts_with("/h/app") && !target.iter().any(|name| name == ".git"),
                Kind::Repository => target.starts_with("/h/app") && is_in_git || target == "/h/main/.git",
                _ => target == "/h",
            };
            assert!(is_placed, "its work would go to {target:?}");
        }
        if let Ok(Some(record)) = Record::read(&tree, CHILD.as_ref()) {
            let written = serde_json::to_string(&record).unwrap();
            assert_eq!(
                serde_json::to_string(&serde_json::from_str::<Record>(&written).unwrap()).unwrap(),
                written
            );
            record.hidden.mask().union(&record.protected.mask());
        }
        child.sites.len() == 3
    })
}

/// A ledger's names are single names, and the contents that it points to are its own.
fn ledger_parser() -> Parser {
    let run = tempfile::tempdir().unwrap();
    let (tree, file) = (open(&run), run.path().join(ledger::DIRECTORY).join("ledger"));
    let mut first = Ledger::open(&tree, true).unwrap();
    for (key, size) in [("upper/a", 3), ("upper/.b.", 5000), ("upper/c/d", 0)] {
        let version =
            Version::holding(super::tree::Node { mode: 0o100644, ..Default::default() }, vec![7; size]);
        first.set(key.as_ref(), &Base::Present(version), None).unwrap();
    }
    first.mark_listed("upper/c".as_ref());
    first.save().unwrap();
    let copy = tempfile::tempfile().unwrap();
    Parser::new([fs::read(&file).unwrap()], move |bytes| {
        fs::write(run.path().join(&file), bytes).unwrap();
        let Ok(ledger) = Ledger::open(&tree, false) else { return false };
        let names = ledger.names("upper".as_ref());
        for name in &names {
            fuzz::assert_stays_below(name.as_ref());
            assert!(!name.is_empty() && name != "." && !name.as_encoded_bytes().contains(&b'/'), "{name:?}");
            let base = ledger.base(&Path::new("upper").join(name)).unwrap();
            let Some(version) = base.version() else { continue };
            if let Some(bytes) = version.small_bytes() {
                assert!(bytes.len() as u64 == version.node.size && bytes.iter().all(|&byte| byte == 7));
            }
            // It may fail, but it must end.
            let _ = version.copy_to(&copy, 0, &|_| ());
        }
        names.len() == 2
    })
}

#[test]
fn fuzz_records() {
    let own = [record_parser(), ledger_parser()];
    fuzz::run(own.into_iter().chain(git::fuzz::parsers()).chain(crate::store::fuzz::parsers()));
}
