//! The directories that mean something on a host: home, the runner's own, and those that nobody
//! grants by accident.

use std::cell::OnceCell;
use std::env;
use std::path::{Path, PathBuf};

use super::catalog::Catalog;
use super::expand::home_in_flag;
use super::trace::{Trace, Tracer};
use crate::paths::RealPath;
use crate::paths::inside::{INSIDE_PROFILES, INSIDE_SOCKET};

/// With Landlock alone there is no view for the runner's own files. This variable names the run's directory,
/// and the paths after it are relative to that.
pub const LANDLOCK_RUN: &str = "SANDBOX_RUN_DIR";
pub const LANDLOCK_BIN: &str = "tmp/.sandbox-run/bin";
pub const LANDLOCK_POLICY: &str = "tmp/.sandbox-run/policy";
pub const LANDLOCK_GIT_CONFIG: &str = "tmp/.sandbox-run/gitconfig";
pub const LANDLOCK_HOME_LINK: &str = "tmp/.sandbox-run/home";
pub const LANDLOCK_SCRATCH: &str = "tmp/.scratch";

const SYSTEM_CONFIG: &str = "/etc/sandbox-run";

/// Where keys and tokens are kept, relative to home. A grant that names one shows it, and a wider grant does not.
pub(super) const KEY_STORES: &[&str] = &[
    ".aws",
    ".azure",
    ".cache/huggingface/stored_tokens",
    ".cache/huggingface/token",
    ".cargo/credentials",
    ".cargo/credentials.toml",
    ".config/containers/auth.json",
    ".config/doctl",
    ".config/gcloud",
    ".config/gh",
    ".config/git/credentials",
    ".config/github-copilot",
    ".config/glab-cli",
    ".config/gopass",
    ".config/hub",
    ".config/op",
    ".config/rclone",
    ".config/sops/age",
    ".docker",
    ".gem/credentials",
    ".git-credentials",
    ".gnupg",
    ".kube",
    ".local/share/gem/credentials",
    ".local/share/gopass/stores",
    ".local/share/keyrings",
    ".local/share/kwalletd",
    ".local/share/uv/credentials",
    ".my.cnf",
    ".netrc",
    ".npmrc",
    ".oci",
    ".password-store",
    ".pgpass",
    ".pki",
    ".pypirc",
    ".ssh",
    ".terraform.d/credentials.tfrc.json",
    ".vault-token",
];

/// The agents' logins, relative to home. A grant of the directory that one is in shows it, and a wider one does not.
pub(super) const AGENT_LOGINS: &[&str] = &[
    ".aider/oauth-keys.env",
    ".claude/.credentials.json",
    ".codex/.credentials.json",
    ".codex/auth.json",
    ".copilot/config.json",
    ".gemini/gemini-credentials.json",
    ".gemini/mcp-oauth-tokens.json",
    ".gemini/oauth_creds.json",
    ".local/share/opencode/auth.json",
    ".local/share/opencode/mcp-auth.json",
    ".pi/agent/auth.json",
    ".pi/agent/mcp-auth.json",
    ".qwen/mcp-oauth-tokens.json",
    ".qwen/oauth_creds.json",
    ".qwen/settings.json",
];

/// The variables that move those logins. Each names the first directory, and moves what is in the second.
const LOGIN_VARIABLES: [(&str, &str, &str); 7] = [
    ("CLAUDE_CONFIG_DIR", ".claude", ".claude"),
    ("CODEX_HOME", ".codex", ".codex"),
    ("COPILOT_HOME", ".copilot", ".copilot"),
    ("GEMINI_CLI_HOME", "", ".gemini"),
    ("PI_CODING_AGENT_DIR", ".pi/agent", ".pi/agent"),
    ("QWEN_HOME", ".qwen", ".qwen"),
    ("XDG_DATA_HOME", ".local/share", ".local/share"),
];

/// The variables that move the directories in which all tools keep their files, and where those usually are.
pub(super) const BASE_DIRECTORIES: [(&str, &str); 4] = [
    ("XDG_CONFIG_HOME", ".config"),
    ("XDG_DATA_HOME", ".local/share"),
    ("XDG_STATE_HOME", ".local/state"),
    ("XDG_CACHE_HOME", ".cache"),
];

/// Where a desktop puts people's own files, relative to home.
const DOCUMENTS: &[&str] = &["Desktop", "Documents", "Downloads"];

/// System directories, with all that is in them.
const SYSTEM_TREES: &[&str] = &[
    "/bin",
    "/boot",
    "/etc",
    "/lib",
    "/lib32",
    "/lib64",
    "/nix/store",
    "/proc",
    "/run",
    "/sbin",
    "/sys",
    "/usr",
    "/var/spool",
    "/dev",
];

/// The places inside those system directories where people do keep projects.
const PROJECT_AREAS: &[&str] = &["/dev/shm", "/run/media", "/usr/local/src", "/usr/src"];

/// System directories whose children may be anybody's.
const SYSTEM_PARENTS: &[&str] = &[
    "/home",
    "/media",
    "/mnt",
    "/nix",
    "/opt",
    "/root",
    "/srv",
    "/tmp",
    "/var",
    "/var/cache",
    "/var/home",
    "/var/lib",
    "/var/log",
    "/var/tmp",
];

pub struct Places {
    pub tracer: Tracer,
    pub home: Trace,
    /// We are in a full sandbox ourselves.
    pub inside: bool,
    /// The run's directory, if we are in a sandbox that has Landlock alone.
    pub landlock_run: Option<RealPath>,
    /// Whether variables are looked up. For the ceiling they are not, or a user could move its paths.
    pub reads_environment: bool,
    own_directories: OnceCell<Vec<RealPath>>,
}

impl Places {
    pub fn find() -> Self {
        let landlock_run = env::var_os(LANDLOCK_RUN).filter(|path| !path.is_empty()).map(RealPath::new);
        let home =
            landlock_run.as_ref().and_then(|run| std::fs::read_link(run.join(LANDLOCK_HOME_LINK)).ok());
        let inside = Path::new(INSIDE_SOCKET).exists();
        Self { inside, landlock_run, reads_environment: true, ..Self::around(home.or_else(env::home_dir)) }
    }

    /// The places that the user database gives, whatever the environment says. For the ceiling.
    pub fn without_variables() -> Self {
        Self::around(nix::unistd::User::from_uid(nix::unistd::geteuid()).ok().flatten().map(|user| user.dir))
    }

    fn around(home: Option<PathBuf>) -> Self {
        let tracer = Tracer::default();
        let home = home.filter(|home| home.is_absolute()).map(|home| tracer.trace(&RealPath::new("/"), home));
        // A container gives `/` to a user that it does not know, and that cannot be made private.
        let home = home
            .filter(|home| home.real.parent().is_some())
            .unwrap_or_else(|| tracer.trace(&RealPath::new("/"), "/home/sandbox"));
        Self {
            tracer,
            home,
            inside: false,
            landlock_run: None,
            reads_environment: false,
            own_directories: OnceCell::new(),
        }
    }

    /// A path from the command line, with [a leading name for home](home_in_flag) replaced.
    pub fn argument(&self, path: &Path) -> PathBuf {
        home_in_flag(path, &self.home.real).unwrap_or_else(|| path.to_owned())
    }

    pub fn variable(&self, name: &str) -> Option<std::ffi::OsString> {
        self.reads_environment.then(|| env::var_os(name)).flatten()
    }

    /// The directory that an XDG variable names, then the one that holds without it. Another run
    /// may have other variables, so both are guarded.
    fn xdg(&self, variable: &str, default: &str) -> Vec<PathBuf> {
        let named = self.variable(variable).map(PathBuf::from).filter(|path| path.is_absolute());
        let mut both: Vec<_> = named.into_iter().chain([Path::join(&self.home.real, default)]).collect();
        both.dedup();
        both.into_iter().map(|directory| directory.join("sandbox-run")).collect()
    }

    /// The user's configuration directory comes first.
    pub fn config_directories(&self) -> Vec<PathBuf> {
        let mut directories = self.xdg("XDG_CONFIG_HOME", ".config");
        directories.push(SYSTEM_CONFIG.into());
        directories
    }

    pub fn user_profiles(&self) -> PathBuf {
        self.config_directories().swap_remove(0).join("profiles")
    }

    pub fn catalog(&self) -> Catalog {
        let handed_down = self.inside.then(|| INSIDE_PROFILES.into());
        let directories = [
            self.reads_environment.then(|| self.user_profiles()),
            handed_down,
            Some(Path::new(SYSTEM_CONFIG).join("profiles")),
        ];
        let is_absent = |directory: &PathBuf| {
            rustix::fs::lstat(directory).is_err_and(|cause| cause == rustix::io::Errno::NOENT)
        };
        Catalog {
            directories: directories
                .into_iter()
                .flatten()
                .filter(|directory| !is_absent(directory))
                .collect(),
        }
    }

    /// Where runs keep their state, best first. The last is for users without a writable home.
    pub fn state_directories(&self) -> Vec<PathBuf> {
        let mut directories = self.xdg("XDG_STATE_HOME", ".local/state");
        directories.push(format!("/tmp/sandbox-run-{}", rustix::process::geteuid().as_raw()).into());
        directories
    }

    /// Where projects' caches and copies are kept, best first.
    pub fn cache_directories(&self) -> Vec<PathBuf> {
        self.xdg("XDG_CACHE_HOME", ".cache")
    }

    /// Where the key stores really are, and the links that lead there.
    pub fn key_stores(&self) -> (Vec<RealPath>, Vec<RealPath>) {
        let (stores, links): (_, Vec<_>) =
            self.trace_key_stores().map(|trace| (trace.real, trace.links)).unzip();
        (stores, links.into_iter().flatten().map(|(link, _)| link).collect())
    }

    pub fn trace_key_stores(&self) -> impl Iterator<Item = Trace> {
        let mut moved = Vec::new();
        for (variable, usual) in BASE_DIRECTORIES.into_iter().chain([("CARGO_HOME", ".cargo")]) {
            let Some(directory) = self.moved(variable, usual) else { continue };
            let inside = KEY_STORES.iter().filter_map(|store| Path::new(store).strip_prefix(usual).ok());
            moved.extend(inside.map(|rest| directory.join(rest)));
        }
        let usual = KEY_STORES.iter().map(|store| self.tracer.trace(&self.home.real, store));
        usual.chain(moved.into_iter().map(|store| self.tracer.trace(&self.home.real, store)))
    }

    /// Where `variable` has moved a directory that is usually at `usual` in the home.
    pub fn moved(&self, variable: &str, usual: &str) -> Option<PathBuf> {
        let named = self.variable(variable).map(PathBuf::from);
        named.filter(|path| path.is_absolute() && *path != *self.home.real.join(usual))
    }

    /// Where the logins are that a variable has moved, each with that variable.
    pub fn moved_logins(&self) -> Vec<(RealPath, &'static str)> {
        let mut logins = Vec::new();
        for (variable, usual, moves) in LOGIN_VARIABLES {
            let Some(directory) = self.moved(variable, usual) else { continue };
            let directory = self.tracer.trace(&self.home.real, directory).real;
            let inside = AGENT_LOGINS.iter().map(Path::new).filter(|login| login.starts_with(moves));
            let inside = inside.filter_map(|login| login.strip_prefix(usual).ok());
            logins.extend(inside.map(|rest| (directory.join(rest), variable)));
        }
        logins
    }

    /// Where our profiles, runs and caches really are.
    pub fn own_directories(&self) -> &[RealPath] {
        self.own_directories.get_or_init(|| {
            let all =
                [self.config_directories(), self.state_directories(), self.cache_directories()].concat();
            all.iter().map(|directory| self.tracer.trace(&RealPath::new("/"), directory).real).collect()
        })
    }

    /// Whether it is in one of the home's hidden entries, where tools keep their own files.
    pub fn is_hidden_in_home(&self, path: &Path) -> bool {
        path.strip_prefix(&self.home.real)
            .is_ok_and(|rest| rest.as_os_str().as_encoded_bytes().starts_with(b"."))
    }

    /// The file whose age tells since when sandboxes could write `grant`.
    pub fn write_note(&self, grant: &Path) -> PathBuf {
        let name = crate::text::digest(grant.as_os_str().as_encoded_bytes());
        self.write_notes().join(name)
    }

    pub fn write_notes(&self) -> PathBuf {
        self.state_directories().swap_remove(0).join("written")
    }

    pub fn holds_documents(&self, directory: &Path) -> bool {
        DOCUMENTS.iter().any(|name| *self.home.real.join(name) == *directory)
    }

    /// What makes `path` sensitive, if anything does. Such a path is granted only if the user names it.
    pub fn sensitivity(&self, path: &RealPath, key_stores: &[RealPath]) -> Option<&'static str> {
        let home = &self.home.real;
        let in_system_tree = SYSTEM_TREES.iter().any(|tree| path.starts_with(tree))
            && !PROJECT_AREAS.iter().any(|area| path.is_below(area.as_ref()))
            && !path.is_below(home);
        if path.parent().is_none() {
            Some("the root directory")
        } else if path == home {
            Some("your home directory")
        } else if home.starts_with(path) {
            Some("an ancestor of your home directory")
        } else if key_stores.iter().any(|store| path.starts_with(store)) {
            Some("a key store")
        } else if in_system_tree || SYSTEM_PARENTS.iter().any(|parent| **path == *Path::new(parent)) {
            Some("a system directory")
        } else {
            None
        }
    }

    /// As [`Self::sensitivity`], for a path that an agent has chosen. A directory with an agent's login counts too.
    pub fn caution(&self, path: &RealPath) -> Option<&'static str> {
        let shows = |login: RealPath| {
            let login = self.tracer.trace(&self.home.real, login).real;
            *path == login || *path == login.join("..")
        };
        let moved = self.moved_logins().into_iter().map(|(login, _)| login);
        let mut logins = AGENT_LOGINS.iter().map(|login| self.home.real.join(login)).chain(moved);
        let login = || logins.any(shows).then_some("where an agent keeps its login");
        self.sensitivity(path, &self.key_stores().0).or_else(login)
    }

    /// The flag that grants `path`, as a user would write it.
    pub fn flag_for(&self, path: &Path, access: super::Access) -> String {
        use crate::text::quote;
        let in_home =
            path.strip_prefix(&self.home.real).ok().filter(|rest| rest.to_string_lossy().starts_with('.'));
        match (in_home, access) {
            (Some(rest), super::Access::Read) => format!("--home-ro {}", quote(rest)),
            (Some(rest), super::Access::Write) => format!("--home-rw {}", quote(rest)),
            (None, super::Access::Read) => format!("--grant-ro {}", quote(path)),
            (None, super::Access::Write) => format!("--grant {}", quote(path)),
        }
    }
}

/// Whether `path` is, or would be made in, a directory that is the caller's or everybody's. After
/// `sudo` the home may be somebody else's, who must not be left with root's directories.
pub fn is_ours_to_make(path: &Path) -> bool {
    use rustix::fs::{Access, access, stat};
    let existing = path.ancestors().find_map(|above| Some((above, stat(above).ok()?)));
    existing.is_some_and(|(above, stat)| {
        (stat.st_uid == rustix::process::geteuid().as_raw() || stat.st_mode & 0o002 != 0)
            && access(above, Access::WRITE_OK).is_ok()
    })
}
