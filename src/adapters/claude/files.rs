//! Which settings files Claude Code reads, and how far each is trusted.

use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use crate::adapters::document::Node;
use crate::error::{Cannot, Result};
use crate::paths::RealPath;
use crate::policy::places::Places;
use crate::text::show;

const MANAGED: &str = "/etc/claude-code";

pub struct Settings {
    pub document: Node,
    /// What `/x` starts at in a rule, and `x` in the `sandbox` block.
    pub root: PathBuf,
    pub is_trusted: bool,
}

/// `~/.claude`, unless a variable moves it.
pub fn user_directory(places: &Places, project: &RealPath) -> RealPath {
    let configured = places.variable("CLAUDE_CONFIG_DIR").filter(|directory| !directory.is_empty());
    configured
        .map_or_else(|| places.home.real.join(".claude"), |directory| project.join_or_replace(directory))
}

/// The files that Claude Code itself reads when it starts in `project`, lowest first, each with
/// its root and whether it is out of a project's reach.
pub fn usual_files(places: &Places, project: &RealPath) -> Result<Vec<(PathBuf, PathBuf, bool)>> {
    let user = user_directory(places, project);
    let is_in_project = places.tracer.trace(project, &user).real.starts_with(project)
        && !places.home.real.starts_with(project);
    let repository = project.ancestors().find(|above| above.join(".git").exists()).unwrap_or(project);
    let mut files = vec![(Path::join(&user, "settings.json"), user.to_path_buf(), !is_in_project)];
    for (root, name) in
        [(&**project, "settings.json"), (project, "settings.local.json"), (repository, "settings.local.json")]
    {
        let file = root.join(".claude").join(name);
        if files.iter().all(|(known, ..)| *known != file) {
            files.push((file, root.to_owned(), false));
        }
    }
    files.extend(managed_files()?.into_iter().map(|file| (file, project.to_path_buf(), true)));
    Ok(files)
}

pub fn is_managed(file: &Path) -> bool {
    file.starts_with(MANAGED)
}

/// The main file, and then the drop-ins by name.
fn managed_files() -> Result<Vec<PathBuf>> {
    let directory = Path::new(MANAGED).join("managed-settings.d");
    let list = || directory.read_dir()?.map(|entry| Ok(entry?.path())).collect::<std::io::Result<Vec<_>>>();
    let mut files = match list() {
        Err(cause) if matches!(cause.kind(), ErrorKind::NotFound | ErrorKind::NotADirectory) => Vec::new(),
        listed => listed.cannot(format_args!("list {}", show(&directory)))?,
    };
    files.retain(|file| {
        let name = file.file_name().unwrap_or_default().as_encoded_bytes();
        name.ends_with(b".json") && !name.starts_with(b".") && !file.is_dir()
    });
    files.sort();
    files.insert(0, Path::new(MANAGED).join("managed-settings.json"));
    Ok(files)
}

/// An empty entry of `named` stands for the usual files.
pub fn read(named: &[PathBuf], places: &Places, project: &RealPath) -> Result<Vec<Settings>> {
    let usual = usual_files(places, project)?;
    let absolute = |file: &PathBuf| std::path::absolute(file).cannot(format_args!("resolve {}", show(file)));
    let files: Vec<_> =
        named.iter().filter(|file| !file.as_os_str().is_empty()).map(absolute).collect::<Result<_>>()?;
    let is_same =
        |a: &Path, b: &Path| a == b || a.canonicalize().is_ok_and(|a| b.canonicalize().is_ok_and(|b| a == b));
    let mut settings = Vec::new();
    for file in &files {
        let directory = file.parent().unwrap_or(file);
        let root = match usual.iter().find(|(usual, ..)| is_same(usual, file)) {
            Some((_, root, _)) => root,
            None => directory.parent().filter(|_| directory.ends_with(".claude")).unwrap_or(directory),
        };
        settings.push(Settings {
            document: Node::read(file, true)?,
            root: root.to_owned(),
            is_trusted: true,
        });
    }
    let is_missing =
        |file: &Path| file.metadata().is_err_and(|cause| cause.kind() != ErrorKind::PermissionDenied);
    let (mut below, mut managed) = (Vec::new(), Vec::new());
    for (file, root, is_trusted) in usual.into_iter().filter(|_| files.len() < named.len()) {
        if !is_missing(&file) && !files.iter().any(|named| is_same(named, &file)) {
            let found = Settings { document: Node::read(&file, false)?, root, is_trusted };
            if is_managed(&file) { managed.push(found) } else { below.push(found) }
        }
    }
    Ok(below.into_iter().chain(settings).chain(managed).collect())
}
