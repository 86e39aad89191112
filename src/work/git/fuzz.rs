//! The fuzz target for git's configuration, and the parsers of git's other files for that of the records.

use std::ffi::OsString;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use super::changes::{CheckoutChanges, RefChange, RepositoryChanges};
use super::config::{Edits, Settings, edit};
use super::harmless::{Judge, redirected_pushes};
use super::{refs, scratch};
use crate::fuzz::{self, Parser};
use crate::paths::RealPath;
use crate::policy::git_index;
use crate::text::is_active;

const HOST: &str = "[core]\n\tbare = false\n\tpager = less\n[remote \"origin\"]\n\turl = https://a.test/b\n";

/// From git-config(1): the sections, and the last parts of keys, that name a command or a file of settings.
const ARMING_SECTIONS: &str = "alias browser credential difftool filter gpg hook http include includeif \
    man mergetool pager protocol safe sendemail trailer uploadpack url";
const ARMING_NAMES: &str = "alternaterefscommand askpass attributesfile cmd command difffilter driver editor \
    external fsmonitor gitproxy helper hookspath pager path program proxy receivepack sshcommand templatedir \
    textconv uploadpack vcs worktree";

fn is_arming(key: &str, values: &[String]) -> bool {
    let (section, name) = (key.split('.').next().unwrap(), key.rsplit('.').next().unwrap());
    let is_url = ["url", "pushurl", "remote", "pushremote", "pushdefault"].contains(&name);
    let runs = |value: &String| match name {
        "update" => value.starts_with('!'),
        _ => is_url && ["ext::", "fd::", "-", "ssh://-"].iter().any(|start| value.starts_with(start)),
    };
    ARMING_SECTIONS.split_whitespace().any(|listed| listed == section)
        || ARMING_NAMES.split_whitespace().any(|listed| listed == name)
        || ["remote.origin.url", "remote.origin.pushurl"].contains(&key) && !values.is_empty()
        || values.iter().any(runs)
}

fn assert_is_harmless(before: &Settings, after: &Settings) {
    for (key, values) in before.edits_to(after) {
        assert!(!is_arming(&key, &values), "{key} = {values:?} has reached the host");
    }
}

/// `text` is a run's version of [`HOST`].
fn check_config(text: &[u8]) -> bool {
    let by_git = |text: &[u8]| Settings(scratch::parse_config(text).expect("git cannot read it"));
    // The product itself starts git for any text that is not regular.
    let (regular, asks_git) = (Settings::if_regular(text), fuzz::is_sampled(text, 64));
    if let Some(regular) = regular.as_ref().filter(|_| fuzz::is_sampled(text, 8)) {
        assert_eq!(regular.0, by_git(text).0, "git reads it otherwise");
    }
    let Some(after) = regular.or_else(|| asks_git.then(|| Settings::read(text).ok())?) else { return false };
    let before = Settings::read(HOST.as_bytes()).unwrap();
    let judge = Judge {
        before: &before,
        after: &after,
        is_new: false,
        is_per_worktree: false,
        allows_work_tree: &|_| false,
    };
    let (harmless, held) = judge.sort(before.edits_to(&after));
    assert!(!harmless.iter().any(|(key, values)| is_arming(key, values)), "{harmless:?}");
    assert!(!redirected_pushes(&RealPath::new("/config"), &before, &after).concat().contains(is_active));
    if !asks_git {
        return true;
    }

    // The harmless changes are put into the host's text, or the others are taken out of the run's.
    let old = before.by_key();
    let undone: Edits =
        held.into_keys().map(|key| (key.clone(), old.get(&key).cloned().unwrap_or_default())).collect();
    let results = [edit(HOST.as_bytes(), &harmless, &after), edit(text, &undone, &before)];
    for result in results.iter().flatten() {
        let read = by_git(result);
        assert_is_harmless(&before, &read);
        assert_eq!(before.edits_to(&read), harmless);
    }
    results.iter().all(Result::is_ok)
}

#[test]
fn fuzz_git_config() {
    let additions = [
        "[user]\n\tname = A b\n[branch \"a.b\"]\n\tremote = origin\n\tmerge = refs/heads/a\n",
        "[core]\n\tfsmonitor = x\n\thooksPath = x\n[include]\n\tpath = x\n[alias]\n\ta = !x\n",
        "[remote \"b\"]\n\turl = ssh://a@b.test:1/c\n\tpushurl = ext::x\n\tfetch = +a:refs/remotes/b\n",
        "[submodule \"a\"]\n\turl = a@b:c\n\tupdate = !x\n[remote]\n\tpushDefault = b\n",
        "[user] name = \"a\\n[core]\\n\\tpager=x\" ; b\r\n[Branch.A]\nrebase\n[filter \"a\\\"]\"]clean=\\\n x #",
    ];
    fuzz::run([Parser::new(additions.map(|addition| format!("{HOST}{addition}")), check_config)]);
}

/// Where we read an index ourselves, git finds the same entries in it, or refuses it.
fn check_index(repository: &Path, bytes: &[u8]) -> bool {
    let mut ours = Vec::new();
    let note = |entry: git_index::Entry| ours.push((entry.mode, entry.path.as_os_str().as_bytes().to_vec()));
    if !git_index::for_each_in(bytes, false, note) || !fuzz::is_sampled(bytes, 64) {
        return false;
    }
    std::fs::write(repository.join(".git/index"), bytes).unwrap();
    let Some(listing) = fuzz::git(repository, &["ls-files", "--stage", "-z"], b"") else { return false };
    let entry = |line: &[u8]| {
        let mode = str::from_utf8(line.split(|&byte| byte == b' ').next()?).ok()?;
        Some((u32::from_str_radix(mode, 8).ok()?, line.splitn(2, |&byte| byte == b'\t').nth(1)?.to_vec()))
    };
    assert_eq!(ours, listing.split(|&byte| byte == 0).filter_map(entry).collect::<Vec<_>>());
    true
}

fn index_parser() -> Parser {
    let repository = tempfile::tempdir().unwrap();
    let git =
        |arguments: &[&str], input: &str| fuzz::git(repository.path(), arguments, input.as_bytes()).unwrap();
    let id = "1".repeat(40);
    git(&["init", "--template=", "--object-format=sha1"], "");
    git(&["update-index", "--index-info"], &format!("100644 {id} 0\tdir/a\n160000 {id} 0\tdir/link\n"));
    let changes = [&["--index-version=2"][..], &["--skip-worktree", "dir/a"], &["--index-version=4"]];
    let seeds = changes.map(|change| {
        git(&[&["update-index"], change].concat(), "");
        std::fs::read(repository.path().join(".git/index")).unwrap()
    });
    Parser::new(seeds, move |bytes| check_index(repository.path(), bytes))
}

fn check_packed_refs(text: &[u8]) -> bool {
    let Ok(mut packed) = refs::parse_packed(text) else { return false };
    packed.keys().for_each(|name| fuzz::assert_stays_below(name.as_ref()));
    let removed = packed.pop_first().unwrap_or_default().0;
    assert_eq!(refs::parse_packed(&refs::packed_without(text, |name| name == removed)).unwrap(), packed);
    true
}

/// From a ledger. Its names become files in the host's repository, and its ids arguments of git.
fn check_changes(bytes: &[u8]) -> bool {
    let Ok(changes) = postcard::from_bytes::<RepositoryChanges>(bytes) else { return false };
    assert!(!changes.describe().concat().contains(char::is_control), "{:?}", changes.describe());
    if changes.check().is_err() {
        return false;
    }
    for name in changes.refs.keys().chain(changes.checkouts.keys()).map(Path::new) {
        fuzz::assert_stays_below(name);
        assert!(name.starts_with("refs") || name.ends_with("HEAD"), "{name:?} is no ref");
    }
    let values = changes.refs.values().flat_map(|change| &change.new);
    for value in values.chain(changes.checkouts.values().flat_map(|checkout| &checkout.commit)) {
        assert!(!value.starts_with('-') && !value.contains('\n'), "{value:?}");
    }
    true
}

pub fn parsers() -> [Parser; 3] {
    let id = "1".repeat(40);
    let packed = format!("# pack-refs with: peeled\n{id} refs/tags/a\n^{id}\n{id} refs/tags/b.c\n");
    let change = RefChange { seen: None, is_known: true, new: Some(id.clone()) };
    let entry = super::index::Entry { mode: 0o100644, id: id.clone(), stage: 0 };
    let checkout = CheckoutChanges {
        head: "ref: refs/heads/a".into(),
        commit: Some(id.clone()),
        seen_commit: None,
        staged: [("a".into(), (Vec::new(), vec![entry]))].into(),
        is_mid_operation: false,
    };
    let changes = RepositoryChanges {
        refs: [(OsString::from("refs/heads/a.b"), change)].into(),
        checkouts: [("worktrees/ab/HEAD".into(), checkout)].into(),
        stashes: vec![(id, b"a <b> 1 +0000\tWIP".to_vec())],
        dropped_stashes: 0,
    };
    [
        index_parser(),
        Parser::new([packed], check_packed_refs),
        Parser::new([postcard::to_stdvec(&changes).unwrap()], check_changes),
    ]
}
