//! After a command has failed: the denial that is its likely cause, as far as that shows without `--watch`.

use std::ffi::OsString;
use std::fs::File;
use std::path::Path;

use rustix::fs::FileType;

use super::diagnose;
use crate::paths::RealPath;
use crate::policy::places::Places;
use crate::policy::{Access, Isolation, Network, Policy, Verdict};
use crate::text::{quote, show};

const MAX_WORDS: usize = 200;
const SHELLS: [&str; 5] = ["sh", "bash", "dash", "zsh", "ksh"];
/// Every path that they are given is one to change.
const WRITERS: [&str; 8] = ["touch", "mkdir", "rm", "rmdir", "mv", "tee", "chmod", "truncate"];

/// The counters of a sandbox's own network, which stay readable after its last process.
pub struct Counters(File);

impl Counters {
    pub fn of(init: rustix::process::Pid) -> Option<Self> {
        File::open(format!("/proc/{init}/net/snmp")).ok().map(Self)
    }

    /// Whether anything was sent to an address that has no route.
    pub fn has_lacked_a_route(&self) -> Option<bool> {
        let text = std::io::read_to_string(&self.0).ok()?;
        let mut rows = text.lines().map(str::split_whitespace);
        let (_, count) = rows.next()?.zip(rows.next()?).find(|(name, _)| *name == "OutNoRoutes")?;
        Some(count != "0")
    }
}

/// One simple command of the command line.
#[derive(Default)]
struct Command {
    words: Vec<String>,
    /// The files that its output is sent to.
    outputs: Vec<String>,
}

/// What was denied and what allows it, in one line.
pub fn after_failure(
    argv: &[OsString],
    lacked_a_route: bool,
    policy: &Policy,
    places: &Places,
) -> Option<String> {
    let mut commands = commands(argv);
    // It explains its own failures.
    commands.retain(|command| command.words.first().is_none_or(|program| name_of(program) != "sandbox-run"));
    let of_paths = || commands.iter().find_map(|command| of_paths(command, policy, places));
    let of_programs = || commands.iter().find_map(|command| of_program(command, policy, places));
    let (what, flags) =
        of_paths().or_else(of_programs).or_else(|| of_network(&commands, lacked_a_route, policy))?;
    Some(format!("the command may have failed because {what}; allow it with: {flags}"))
}

/// The command itself, or those of the script that it gives a shell. This is a guess, so the script is only
/// cut at the operators that stand by themselves or end a word.
fn commands(argv: &[OsString]) -> Vec<Command> {
    let words: Vec<_> = argv.iter().take(MAX_WORDS).map(|word| word.to_string_lossy().into_owned()).collect();
    let script = match &words[..] {
        [shell, option, script, ..] if SHELLS.contains(&name_of(shell)) && option.ends_with('c') => script,
        _ => return vec![Command { words, outputs: Vec::new() }],
    };
    let (mut commands, mut command, mut is_output) = (Vec::new(), Command::default(), false);
    for word in shlex::Shlex::new(&script.replace('\n', " ; ")).take(MAX_WORDS) {
        let bare = word.trim_end_matches([';', '&', '|']);
        let target =
            bare.trim_start_matches(['1', '2']).strip_prefix('>').map(|it| it.trim_start_matches('>'));
        match target {
            Some("") => is_output = true,
            Some(path) => command.outputs.push(path.to_owned()),
            None if bare.is_empty() => {}
            None if std::mem::take(&mut is_output) => command.outputs.push(bare.to_owned()),
            None => command.words.push(bare.to_owned()),
        }
        if bare.len() < word.len() {
            commands.push(std::mem::take(&mut command));
        }
    }
    commands.push(command);
    commands
}

fn name_of(program: &str) -> &str {
    program.rsplit('/').next().unwrap_or(program)
}

fn of_paths(command: &Command, policy: &Policy, places: &Places) -> Option<(String, String)> {
    let (program, arguments) =
        command.words.split_first().map_or(("", &[][..]), |(it, rest)| (name_of(it), rest));
    let is_written = |at: usize| {
        WRITERS.contains(&program) || ["cp", "install"].contains(&program) && at + 1 == arguments.len()
    };
    let named = arguments.iter().enumerate().map(|(at, word)| (word, is_written(at)));
    named.chain(command.outputs.iter().map(|word| (word, true))).find_map(|(word, is_written)| {
        let word =
            word.split_once('=').filter(|_| word.starts_with('-')).map_or(word.as_str(), |(_, value)| value);
        let path = places.argument(Path::new(word));
        let trace = places.tracer.trace(&policy.authority.working_dir.value, path);
        let is_ours = trace.real.starts_with("/dev") || trace.real.starts_with("/proc");
        (!is_ours && !word.is_empty())
            .then(|| denial_at(&trace.real, trace.found.ok(), is_written, policy, places))?
    })
}

fn denial_at(
    path: &RealPath,
    found: Option<FileType>,
    is_written: bool,
    policy: &Policy,
    places: &Places,
) -> Option<(String, String)> {
    let access = if is_written { Access::Write } else { Access::Read };
    let needed = if found.is_some() { path.clone() } else { path.join("..") };
    let is_too_much = || places.sensitivity(&needed, &[]).is_some() && needed.is_dir();
    match policy.verdict(path) {
        Verdict::Hidden(at, _) if found.is_some() => {
            Some((format!("{path} is hidden"), format!("--unhide {}", quote(&**at))))
        }
        Verdict::Protected(at, _) if is_written => {
            Some((format!("{path} is protected"), format!("--unprotect {}", quote(&**at))))
        }
        Verdict::Granted(at, grant) if grant.access < access && !is_too_much() => {
            Some((format!("{path} is read-only"), places.flag_for(at.max(&needed), access)))
        }
        Verdict::Outside | Verdict::Private(_) if found == Some(FileType::Socket) => {
            Some((format!("{path} is outside the sandbox"), format!("--socket {}", quote(&**path))))
        }
        // A private directory takes any new file, and is itself in view.
        Verdict::Private(at) if found.is_none() || at == path => None,
        Verdict::Outside | Verdict::Private(_)
            if (found.is_some() || is_written && needed.is_dir()) && !is_too_much() =>
        {
            Some((format!("{path} is outside the sandbox"), places.flag_for(&needed, access)))
        }
        _ => None,
    }
}

fn of_program(command: &Command, policy: &Policy, places: &Places) -> Option<(String, String)> {
    let (authority, program) = (&policy.authority, command.words.iter().find(|word| !word.contains('='))?);
    let (name, is_full) = (name_of(program), authority.isolation.value == Isolation::Full);
    let has_namespaces = authority.allow_userns.value || authority.allow_inner_sandbox.value;
    let lacks = |variable: &str| {
        places.variable(variable).is_some() && authority.variables.inherits(variable.as_ref()).is_none()
    };
    let (what, flags) = match name {
        "bwrap" | "unshare" if is_full && !authority.allow_inner_sandbox.value => {
            ("cannot make namespaces and mounts", "--allow-inner-sandbox")
        }
        "chromium" | "chromium-browser" | "google-chrome" if is_full && !has_namespaces => {
            ("cannot start its own sandbox", "--allow-userns")
        }
        "ssh" | "scp" | "sftp" | "ssh-add" if lacks("SSH_AUTH_SOCK") => {
            ("cannot use your ssh agent", "-p ssh-agent")
        }
        _ => return diagnose::lack_of(program.as_ref(), policy, places),
    };
    // A profile that is named takes the place of the default one.
    let kept = authority.depth == 0 && flags.starts_with("-p");
    let kept = policy.options.profiles.iter().filter(|_| kept).map(|name| format!("-p {} ", quote(name)));
    Some((format!("{name} {what}"), kept.chain([flags.to_owned()]).collect()))
}

/// The proxy names its own denials.
fn of_network(commands: &[Command], lacked_a_route: bool, policy: &Policy) -> Option<(String, String)> {
    (policy.authority.network.value == Network::None).then_some(())?;
    let host_in = |word: &String| {
        let (scheme, rest) = word.split_once("://")?;
        let host = rest
            .split(['/', '?', '#'])
            .next()?
            .rsplit('@')
            .next()?
            .parse::<crate::policy::host::Rule>()
            .ok()?;
        let is_own = ["localhost", "127.", "[::1]"].iter().any(|own| host.to_string().starts_with(own));
        (["http", "https", "ssh", "git"].contains(&scheme) && !is_own).then_some(host)
    };
    let what = format!("it has no network ({})", policy.authority.network.source);
    match commands.iter().flat_map(|command| &command.words).find_map(host_in) {
        Some(host) => Some((what, format!("--allow-host {}", show(&host.to_string())))),
        None => lacked_a_route.then(|| (what, "--net proxy, or --net host".to_owned())),
    }
}
