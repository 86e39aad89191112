//! The fuzz target for the files in an agent's answer.

use std::collections::BTreeMap;
use std::fs;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};

use super::{judge, parse, persist};
use crate::fuzz::{self, Parser};
use crate::paths::RealPath;
use crate::policy::places::Places;

/// Each entry below `directory`, with its content if it is a file.
fn snapshot(directory: &Path) -> BTreeMap<PathBuf, Option<Vec<u8>>> {
    let mut entries = BTreeMap::new();
    for entry in fs::read_dir(directory).unwrap().map(Result::unwrap) {
        let kind = entry.file_type().unwrap();
        entries.insert(entry.path(), kind.is_file().then(|| fs::read(entry.path()).unwrap()));
        if kind.is_dir() {
            entries.extend(snapshot(&entry.path()));
        }
    }
    entries
}

/// A project with a link, and a hard link, that lead out of it.
fn furnish(top: &Path) {
    let _ = fs::remove_dir_all(top.join("app"));
    fs::create_dir_all(top.join("app/.git")).unwrap();
    fs::write(top.join("outside"), "the host's").unwrap();
    fs::hard_link(top.join("outside"), top.join("app/hard")).unwrap();
    symlink("..", top.join("app/up")).unwrap();
    symlink("../outside", top.join("app/out")).unwrap();
}

/// All of the files are written, in the project and nowhere else, or none is.
fn check_answer(top: &RealPath, places: &Places, text: &str) -> bool {
    let (project, Ok(files)) = (top.join("app"), parse(text)) else { return false };
    // Before anything is written, so that a fault here damages nothing outside `top`.
    let judged: Vec<_> = files.iter().flat_map(|(path, _)| judge(path, &project, &[], places)).collect();
    judged.iter().for_each(|path| fuzz::assert_stays_below(path));
    // A longer path can be written, name by name, but `snapshot` could not read it.
    if judged.is_empty() || judged.iter().any(|path| path.as_os_str().len() > 3000) {
        return false;
    }
    let mut expected = snapshot(top);
    let written = persist(text, &project, &project, places, &|_| false).unwrap_or_default();
    for (path, _) in &written {
        let lower = PathBuf::from(path.as_os_str().to_ascii_lowercase());
        assert!(
            lower.iter().all(|name| name != ".git") && !lower.ends_with(".claude/settings.json"),
            "{path:?}"
        );
        let place = project.join(path);
        let (_, body) = files.iter().rfind(|(named, _)| project.join(named) == place).unwrap();
        expected.extend(path.ancestors().skip(1).map(|above| (project.join(above).to_path_buf(), None)));
        expected.insert(place.to_path_buf(), Some(body.as_bytes().to_vec()));
    }
    assert_eq!(snapshot(top), expected);
    if !written.is_empty() {
        furnish(top);
    }
    !written.is_empty()
}

/// A body without tags of ours comes back as it was sent.
fn check_body(body: &str) -> bool {
    let text = format!("<file path=\"a\">\n{body}</file> and <file path='b'/>");
    let has_tags = body.contains("<file") || body.contains("</file>");
    assert!(has_tags || parse(&text).unwrap() == [("a", body), ("b", "")]);
    !has_tags
}

#[test]
fn fuzz_inline_files() {
    let (directory, places) = (tempfile::tempdir().unwrap(), Places::without_variables());
    furnish(directory.path());
    let answers = [
        "See <file path=\"./a/.b./c\">\nx <file path='d'>y</file></file>, as <file> says.",
        "<file lang=\"md\" path = 'hard'>1</file>2</file><file path=\"upp/outt\"/>",
        "<file path=\".gitt/config\">a</file><file path=\".claude/settings.jsonn\">b</file>",
    ];
    let top = RealPath::new(directory.path().canonicalize().unwrap());
    let check = move |text: &str| directory.path().exists() && check_answer(&top, &places, text);
    let unfit = [
        "../outside",
        "a/../../b",
        "/a",
        "~/a",
        "up/outside",
        "out",
        "a/.GIT/config",
        ".claude/settings.json",
    ];
    let unfit = unfit.map(|path| format!("<file path='a'>1</file><file path='{path}'>2</file>"));
    fuzz::run([
        Parser::of_text(answers, check).refusing(unfit),
        Parser::of_text(["<b>fil</b>\r\n"], check_body),
    ]);
}
