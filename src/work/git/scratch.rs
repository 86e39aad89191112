//! Running git in a repository of our own, which borrows the host's objects.
//!
//! It has no hooks and reads nobody's configuration, so no hook, filter or helper can run: whatever a run
//! wrote is only data to it.

use std::ffi::OsStr;
use std::fs::{self, File};
use std::io::{self, BufRead, BufReader, Read, Write};
use std::os::fd::AsRawFd;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::process::{Child, ChildStdout, Command, Output, Stdio};
use std::rc::Rc;

use rustix::fs::RenameFlags;
use tempfile::TempDir;

use super::config::Settings;
use crate::paths::RealPath;
use crate::policy::git::read;
use crate::policy::trace::Tracer;
use crate::text::show;
use crate::work::history;
use crate::work::layer::{Layer, TEMPORARY};
use crate::work::tree::Tree;
use crate::work::version::{MAX_BYTES, Version};

const ALTERNATES: &str = "objects/info/alternates";
/// The length of a pack that holds no object, with the longer kind of checksum.
const EMPTY_PACK: u64 = 12 + 32;

pub struct Scratch {
    program: PathBuf,
    pub tree: Rc<Tree>,
    /// The git directory whose objects it borrows.
    pub host: RealPath,
    reader: Option<(Child, BufReader<ChildStdout>)>,
    directory: TempDir,
}

/// `PATH` may lead into a directory that a run could write, so it counts only where it ends in a store that
/// nobody can.
fn program() -> io::Result<PathBuf> {
    let path = std::env::var_os("PATH").unwrap_or_default();
    let listed =
        std::env::split_paths(&path).filter_map(|directory| directory.join("git").canonicalize().ok());
    let in_store = |git: &PathBuf| {
        git.ends_with("git") && ["/nix/store", "/gnu/store"].iter().any(|it| git.starts_with(it))
    };
    let system = ["/usr/local/bin/git", "/usr/bin/git", "/bin/git"].map(PathBuf::from);
    let found = system.into_iter().chain(listed.filter(in_store)).find(|git| git.is_file());
    found.ok_or_else(|| io::Error::other("this takes git, which is not in /usr/local/bin, /usr/bin or /bin"))
}

fn bare_command(program: &Path) -> Command {
    let mut command = Command::new(program);
    command.env_clear().env("LC_ALL", "C").stdin(Stdio::null()).current_dir("/");
    command
}

fn without_configuration(program: &Path) -> Command {
    let mut command = bare_command(program);
    command.envs([("GIT_CONFIG_NOSYSTEM", "1"), ("GIT_ATTR_NOSYSTEM", "1"), ("GIT_NO_REPLACE_OBJECTS", "1")]);
    command
}

fn succeeded(name: &str, output: Output) -> io::Result<Vec<u8>> {
    if output.status.success() {
        return Ok(output.stdout);
    }
    let complaint = output.stderr.trim_ascii().split(|&byte| byte == b'\n').next().unwrap_or_default();
    let is_full =
        output.stderr.windows(13).any(|words| words == b"No space left" || words == b"ut of diskspa");
    let kind = if is_full { io::ErrorKind::StorageFull } else { io::ErrorKind::Other };
    Err(io::Error::new(kind, format!("git {name} failed: {}", show(OsStr::from_bytes(complaint)))))
}

/// The keys and values in the text of a configuration file, as git reads them. Nothing is included.
pub fn parse_config(text: &[u8]) -> io::Result<Vec<(String, String)>> {
    let mut input = File::from(rustix::fs::memfd_create("config", rustix::fs::MemfdFlags::CLOEXEC)?);
    input.write_all(text).and_then(|()| io::Seek::rewind(&mut input))?;
    let mut command = without_configuration(&program()?);
    command.env("GIT_DIR", "/dev/null").args(["config", "--file", "-", "--no-includes", "--list", "-z"]);
    succeeded("config", command.stdin(input).output()?).map(|list| settings(&list))
}

/// Whether `git merge-file` makes something other than `merged` of the host's text, the base and the run's.
/// False without git.
pub fn merges_otherwise(texts: [&[u8]; 3], merged: &[u8]) -> io::Result<bool> {
    let Ok(program) = program() else { return Ok(false) };
    let (mut command, mut files) = (without_configuration(&program), Vec::new());
    command.env("GIT_DIR", "/dev/null").args(["merge-file", "--stdout", "--quiet"]);
    for text in texts {
        let mut file = File::from(rustix::fs::memfd_create("text", rustix::fs::MemfdFlags::empty())?);
        file.write_all(text)?;
        command.arg(format!("/proc/self/fd/{}", file.as_raw_fd()));
        files.push(file);
    }
    let output = command.output()?;
    // A status up to 127 is the number of conflicts. Any other is git's own failure, and no opinion.
    Ok(matches!(output.status.code(), Some(0..=127)) && output.stdout != merged)
}

/// Whether the repository that has this configuration names its objects by SHA-256.
pub fn is_sha256(config: &[u8]) -> bool {
    // Without a version, or with -1, git ignores every extension.
    let is_named = |settings: Settings| {
        settings.last("extensions.objectformat") == Some("sha256")
            && settings.last("core.repositoryformatversion").is_some_and(|version| !version.contains('-'))
    };
    String::from_utf8_lossy(config).to_ascii_lowercase().contains("objectformat")
        && Settings::read(config).is_ok_and(is_named)
}

fn settings(list: &[u8]) -> Vec<(String, String)> {
    let list = String::from_utf8_lossy(list);
    let pairs = list.split_terminator('\0').map(|entry| entry.split_once('\n').unwrap_or((entry, "true")));
    pairs.map(|(key, value)| (key.to_owned(), value.to_owned())).collect()
}

impl Scratch {
    pub fn new(store: &RealPath, host: &RealPath) -> io::Result<Self> {
        let program = program()?;
        Tree::open(store)?.make_directory(history::DIRECTORY.as_ref(), 0o700)?;
        let directory = TempDir::with_prefix_in(history::SCRATCH, store.join(history::DIRECTORY))?;
        let (tree, hosts) = (Rc::new(Tree::open(directory.path())?), Tree::open(host)?);
        let config = read(&Tracer::default(), &host.join("config")).unwrap_or_default();
        let format = match is_sha256(&config) {
            true => "repositoryformatversion = 1\n[extensions]\nobjectformat = sha256",
            false => "repositoryformatversion = 0",
        };
        tree.write(
            "config".as_ref(),
            format!("[core]\nsplitIndex = false\nfsync = none\n{format}\n").as_bytes(),
        )?;
        tree.write("HEAD".as_ref(), b"ref: refs/heads/none\n")?;
        ["refs", "files"].iter().try_for_each(|name| tree.make_directory(name.as_ref(), 0o700))?;
        std::os::unix::fs::symlink(host.join("objects"), directory.path().join("host-objects"))?;
        hosts.copy("shallow".as_ref(), &tree, "shallow".as_ref(), MAX_BYTES)?;
        let scratch = Self { program, tree, host: host.clone(), reader: None, directory };
        scratch.make_object_directory().map(|()| scratch)
    }

    fn make_object_directory(&self) -> io::Result<()> {
        ["objects", "objects/info", "objects/pack"]
            .iter()
            .try_for_each(|it| self.tree.make_directory(it.as_ref(), 0o700))?;
        self.tree.write(ALTERNATES.as_ref(), b"../host-objects\n").map(drop)
    }

    pub fn path(&self, name: impl AsRef<Path>) -> PathBuf {
        self.directory.path().join(name)
    }

    /// Its work tree is the directory `files`, and its index the file `index`.
    pub fn command(&self, arguments: &[&str]) -> Command {
        let mut command = without_configuration(&self.program);
        command.env("GIT_DIR", self.directory.path()).env("GIT_WORK_TREE", self.path("files"));
        command.current_dir(self.path("files")).args(arguments);
        command
    }

    pub fn run(&self, arguments: &[&str], input: &[u8]) -> io::Result<Vec<u8>> {
        self.finish(&mut self.command(arguments), input)
    }

    pub fn finish(&self, command: &mut Command, input: &[u8]) -> io::Result<Vec<u8>> {
        if !input.is_empty() {
            self.tree.write("input".as_ref(), input)?;
            command.stdin(File::open(self.path("input"))?);
        }
        let output = command.output()?;
        let name = command.get_args().find(|word| *word != "-c" && !word.as_bytes().contains(&b'='));
        succeeded(&name.unwrap_or_default().to_string_lossy(), output)
    }

    /// For a command that prints one object id.
    pub fn id(&self, command: &mut Command, input: &[u8]) -> io::Result<String> {
        self.finish(command, input).map(|line| String::from_utf8_lossy(&line).trim().to_owned())
    }

    /// The user's settings for the host's repository. Listing them runs nothing.
    pub fn host_settings(&self) -> io::Result<Vec<(String, String)>> {
        let mut command = bare_command(&self.program);
        for name in
            ["HOME", "XDG_CONFIG_HOME", "GIT_CONFIG_GLOBAL", "GIT_CONFIG_SYSTEM", "GIT_CONFIG_NOSYSTEM"]
        {
            command.envs(std::env::var_os(name).map(|value| (name, value)));
        }
        command.env("GIT_DIR", &*self.host).args(["config", "--list", "-z"]);
        succeeded("config", command.output()?).map(|list| settings(&list))
    }

    /// The best common ancestor, if both are commits and have one.
    pub fn merge_base(&self, one: &str, other: &str) -> io::Result<Option<String>> {
        let output = self.command(&["merge-base", one, other]).output()?;
        Ok(output.status.success().then(|| String::from_utf8_lossy(&output.stdout).trim().to_owned()))
    }

    pub fn is_ancestor(&self, older: &str, newer: &str) -> io::Result<bool> {
        Ok(older == newer || self.merge_base(older, newer)?.is_some_and(|base| base == older))
    }

    /// The type of each object that exists.
    pub fn types<'a>(&self, ids: impl Iterator<Item = &'a str>) -> io::Result<Vec<(String, String)>> {
        let input: String = ids.flat_map(|id| [id, "\n"]).collect();
        let list = self.run(&["cat-file", "--batch-check=%(objectname) %(objecttype)"], input.as_bytes())?;
        let list = String::from_utf8_lossy(&list);
        let found =
            list.lines().filter_map(|line| line.split_once(' ')).filter(|(_, kind)| *kind != "missing");
        Ok(found.map(|(id, kind)| (id.to_owned(), kind.to_owned())).collect())
    }

    /// None if it is missing, or too large to hold.
    pub fn blob(&mut self, id: &str) -> io::Result<Option<Vec<u8>>> {
        if self.reader.is_none() {
            let mut command = self.command(&["cat-file", "--batch"]);
            let mut child =
                command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::null()).spawn()?;
            self.reader = child.stdout.take().map(|output| (child, BufReader::new(output)));
        }
        let Some((Child { stdin: Some(input), .. }, output)) = &mut self.reader else { return Ok(None) };
        let mut header = String::new();
        input.write_all(format!("{id}\n").as_bytes()).and_then(|()| output.read_line(&mut header))?;
        let words: Vec<_> = header.split_whitespace().collect();
        let [_, kind, size] = words[..] else { return Ok(None) };
        let size: u64 = size.parse().map_err(io::Error::other)?;
        let mut bytes = Vec::new();
        if kind != "blob" || size > MAX_BYTES {
            return io::copy(&mut output.take(size + 1), &mut io::sink()).map(|_| None);
        }
        output.take(size + 1).read_to_end(&mut bytes)?;
        Ok((bytes.pop().is_some() && bytes.len() as u64 == size).then_some(bytes))
    }

    /// Takes in the objects that a run wrote in the git directory `path`, unchecked. Nothing else of its
    /// object directory is taken: not its alternates, nor its commit graph.
    pub fn borrow_objects(&self, layer: &Layer, path: &Path) -> io::Result<()> {
        let (source, objects) = (&layer.source, path.join("objects"));
        let is_hex = |name: &[u8]| name.iter().all(u8::is_ascii_hexdigit);
        for group in source.names_if_any(&objects)? {
            let (from, to) = (objects.join(&group), Path::new("objects").join(&group));
            if !(group == "pack" || group.len() == 2 && is_hex(group.as_bytes()))
                || !source.has_directory(&from)?
            {
                continue;
            }
            self.tree.make_directory(&to, 0o700)?;
            for name in source.names(&from)? {
                let is_pack = Path::new(&name).extension().is_some_and(|it| it == "pack" || it == "idx");
                if if group == "pack" { is_pack } else { is_hex(name.as_bytes()) } {
                    source.share(&from.join(&name), &self.tree, &to.join(&name))?;
                }
            }
        }
        self.tree.unlink("shallow".as_ref())?;
        let shallow = layer.in_view(&path.join("shallow"))?.filter(Version::is_file);
        shallow.map_or(Ok(()), |list| self.tree.write("shallow".as_ref(), &list.bytes()?).map(drop))
    }

    /// Replaces its own objects by one pack of those that the host lacks. Each gets its id from its content
    /// on the way, as in a fetch, so none can pass for another.
    pub fn repack(&mut self) -> io::Result<()> {
        self.stop_reader();
        self.tree.rename(ALTERNATES.as_ref(), "alternates".as_ref(), RenameFlags::empty())?;
        let ids = self.run(&["cat-file", "--batch-all-objects", "--batch-check=%(objectname)"], b"")?;
        self.tree.rename("alternates".as_ref(), ALTERNATES.as_ref(), RenameFlags::empty())?;
        if ids.is_empty() {
            return Ok(());
        }
        let pack = self.tree.write("pack".as_ref(), b"")?;
        let mut command = self.command(&["pack-objects", "--stdout", "--local", "--delta-base-offset", "-q"]);
        self.finish(command.stdout(pack.try_clone()?), &ids)?;
        fs::remove_dir_all(self.path("objects"))?;
        self.make_object_directory()?;
        if pack.metadata()?.len() > EMPTY_PACK {
            self.finish(self.command(&["index-pack", "--stdin"]).stdin(File::open(self.path("pack"))?), b"")?;
        }
        self.tree.unlink("pack".as_ref())
    }

    /// Fails unless all that `tips` lead to is there, down to what `known` leads to.
    pub fn check_connected<'a>(&self, tips: &[&str], known: impl Iterator<Item = &'a str>) -> io::Result<()> {
        if tips.is_empty() {
            return Ok(());
        }
        let known = self.types(known)?.into_iter().map(|(id, _)| format!("^{id}\n"));
        let input: String = tips.iter().map(|id| format!("{id}\n")).chain(known).collect();
        self.run(&["rev-list", "--objects", "--quiet", "--stdin"], input.as_bytes()).map(drop)
    }

    /// Adds its pack to the host's repository. That is never taken back: an object that nothing refers to
    /// does no harm, and by then something may.
    pub fn export(&self) -> io::Result<()> {
        let mut names = self.tree.names("objects/pack".as_ref())?;
        names.retain(|name| Path::new(name).extension().is_some_and(|it| it == "pack" || it == "idx"));
        if names.is_empty() {
            return Ok(());
        }
        let objects = Tree::open(&self.host.join("objects").canonicalize()?)?;
        let mode = objects.node(Path::new(""))?.map_or(0o700, |node| node.permissions());
        objects.make_directory("pack".as_ref(), mode)?;
        // `git gc` removes a file with this prefix that a crash has left.
        let draft = PathBuf::from(format!("pack/tmp_{TEMPORARY}pack"));
        // Git finds a pack by its `.idx`, so that comes last.
        for name in names.iter().rev() {
            let place = Path::new("pack").join(name);
            let copy = || {
                let mut file = objects.write(&draft, b"")?;
                io::copy(&mut self.tree.file(&Path::new("objects").join(&place))?, &mut file)?;
                rustix::fs::fchmod(&file, rustix::fs::Mode::from_raw_mode(mode & 0o444))?;
                file.sync_all().and_then(|()| objects.rename(&draft, &place, RenameFlags::empty()))
            };
            copy().inspect_err(|_| _ = objects.unlink(&draft))?;
        }
        Ok(rustix::fs::fsync(objects.directory("pack".as_ref())?)?)
    }

    fn stop_reader(&mut self) {
        if let Some((mut child, output)) = self.reader.take() {
            drop(output);
            let _ = child.wait();
        }
    }
}

impl Drop for Scratch {
    fn drop(&mut self) {
        self.stop_reader();
    }
}
