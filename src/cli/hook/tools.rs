//! Judging the tools that run in Claude Code's own process, where no sandbox of the sub-agent's is
//! around them. The hook's answer enforces this, and the kernel does not.

use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use super::briefing::{INLINE, ask};
use super::state::{Agent, Claude};
use super::view::View;
use super::{Answer, Hook, approved, outputs, private_writes, staging};
use crate::error::{Result, error};
use crate::paths::{RealPath, Tree};
use crate::policy::filter::Request;
use crate::policy::host::{Host, Target};
use crate::policy::{Access, Network, Policy, Role, Verdict};
use crate::text::{quote, show};
use crate::work::Record;

pub const JUDGED: [&str; 12] = [
    "Read",
    "Write",
    "Edit",
    "MultiEdit",
    "NotebookEdit",
    "Grep",
    "Glob",
    "WebFetch",
    "WebSearch",
    "Monitor",
    "PowerShell",
    "EnterWorktree",
];

#[derive(Clone, Copy, PartialEq)]
enum Use {
    Read,
    Write,
    /// Of the names below a directory.
    List,
    /// Of the files below a directory.
    Search,
}

struct Call<'a> {
    hook: &'a Hook,
    claude: &'a Claude,
    agent: &'a Agent,
    view: View<'a>,
}

pub fn judge(hook: &Hook, claude: &Claude, agent: &Agent, policy: &Policy, tool: &str) -> Result<Answer> {
    let call = Call { hook, claude, agent, view: View::new(&claude.store, &agent.name(), policy) };
    let file = |field, how| call.judge_path(field, hook.required(field)?.as_ref(), how);
    let start = || hook.text("path").map(|path| Path::new(path.unwrap_or(".")));
    let objection = match tool {
        "Read" => return file("file_path", Use::Read),
        "Write" | "Edit" | "MultiEdit" => return file("file_path", Use::Write),
        "NotebookEdit" => return file("notebook_path", Use::Write),
        "Grep" => return call.judge_path("path", start()?, Use::Search),
        "Glob" => return call.judge_glob(start()?, hook.required("pattern")?),
        "WebFetch" => to_fetching(policy, hook.required("url")?),
        "PowerShell" => Some("Use Bash, which runs in your sandbox.".to_owned()),
        "EnterWorktree" => objection_to_writing(policy, &policy.authority.working_dir.value),
        // WebSearch, and Monitor on a WebSocket.
        _ => (policy.authority.network.value != Network::Host)
            .then(|| "Your sandbox has no open network.".to_owned()),
    };
    Ok(objection.map_or_else(Answer::default, Answer::deny))
}

impl Call<'_> {
    /// `path` with `~` and its start made explicit.
    fn absolute(&self, path: &Path) -> PathBuf {
        let in_home = path.strip_prefix("~").map(|rest| Path::join(&self.hook.places.home.real, rest));
        in_home.unwrap_or_else(|_| Path::join(&self.hook.cwd, path))
    }

    fn judge_glob(&self, start: &Path, pattern: &str) -> Result<Answer> {
        let (fixed, rest) = pattern.split_at(pattern.find(['*', '?', '[', '{']).unwrap_or(pattern.len()));
        if rest.contains("..") || rest.contains("{/") || rest.contains(",/") {
            return Ok(Answer::deny("This pattern may lead anywhere. Name the directory in `path`."));
        }
        let (directory, names) = pattern.split_at(fixed.rfind('/').map_or(0, |slash| slash + 1));
        let directory = if directory.starts_with('~') { directory.into() } else { start.join(directory) };
        let mut answer = self.judge_path("path", &directory, Use::List)?;
        answer.input.iter_mut().for_each(|input| input["pattern"] = names.into());
        Ok(answer)
    }

    fn judge_path(&self, field: &str, path: &Path, how: Use) -> Result<Answer> {
        let (places, policy, path) = (&self.hook.places, self.view.policy, self.absolute(path));
        let trace = places.tracer.trace(&self.hook.cwd, &path);
        // A path through a private directory leads wherever a background process wants it to, a moment from
        // now.
        let is_steerable = |step: &Path| step.starts_with(&self.claude.store.path);
        if !is_steerable(&path) && !trace.links.iter().any(|(link, _)| is_steerable(link)) {
            if matches!(how, Use::Read | Use::Search) && outputs::is_own(places, self.agent, &trace.real)? {
                return Ok(Answer::default());
            }
            if policy.verdict(&trace.real).access().is_some() {
                let passed =
                    || if trace.links.is_empty() { self.pass(&trace.real, how) } else { Answer::default() };
                return Ok(self.objection(&trace.real, how).map_or_else(passed, Answer::deny));
            }
        }
        let named =
            staging::original_of(self.agent, &RealPath::new(&path)).map_or(path, |it| it.to_path_buf());
        let Some(inside) = self.view.follow(&places.tracer, &self.hook.cwd, &named) else {
            return Ok(Answer::deny(format!("{} leads through too many links.", show(&named))));
        };
        match (self.view.backing(&inside), how) {
            (Some(kept), Use::Read) if staging::refresh(self.agent, &inside, &kept)? => {
                self.redirect(field, &inside)
            }
            (Some(kept), Use::Write) if self.is_meant(&inside) => {
                let session = policy.options.session.as_deref().unwrap_or(&self.view.name);
                self.claude.own_session(&self.view.name)?;
                self.claude.store.join_session(session, |path| Record::new(policy, &[]).write(path))?;
                staging::refresh(self.agent, &inside, &kept)
                    .and_then(|_| staging::note_write(self.agent, &inside))?;
                private_writes::pass_over(self.agent, &self.view, &inside)?;
                let mut answer = self.redirect(field, &inside)?;
                answer.for_agent.push(private_writes::notice(&inside.to_string()));
                Ok(answer)
            }
            _ => match self.objection(&inside, how) {
                Some(objection) => Ok(Answer::deny(objection)),
                None => Ok(self.hook.replace(field, text_of(&inside)?)),
            },
        }
    }

    /// Claude Code knows nothing of an approval, and would ask again, on the agent's terminal. So an approved
    /// path passes where one in its own directories would.
    fn pass(&self, path: &RealPath, how: Use) -> Answer {
        let is_unasked =
            how != Use::Write || self.hook.input.permission_mode.as_deref() == Some("acceptEdits");
        let allow = || ("allow", "The sub-agent's sandbox has been granted it.".to_owned());
        Answer {
            decision: (is_unasked && approved::covers(self.view.policy, path)).then(allow),
            ..Answer::default()
        }
    }

    /// Whether a write is meant for the private file, and not for the host's of the same name.
    fn is_meant(&self, inside: &RealPath) -> bool {
        // Claude Code has a scratch directory for each session in there, which it tells agents to use.
        let is_scratch =
            |own: &RealPath| own.ends_with(format!("claude-{}", rustix::process::geteuid().as_raw()));
        let has_it =
            |own: &RealPath| self.view.backing(own).is_some_and(|kept| kept.symlink_metadata().is_ok());
        self.view.outermost_own(inside).is_some_and(|own| has_it(&own) || !own.exists() || is_scratch(&own))
    }

    fn redirect(&self, field: &str, inside: &RealPath) -> Result<Answer> {
        let copy = staging::copy_of(self.agent, inside);
        Ok(Answer {
            // Claude Code would ask about a path outside its directories, where the user has nothing to lose.
            decision: Some(("allow", "It is the sub-agent's private file.".to_owned())),
            // Claude Code looks for the file of an Edit before it asks a hook.
            for_agent: vec![format!("To Edit the file that Bash calls {inside}, name {copy}.")],
            ..self.hook.replace(field, text_of(&copy)?)
        })
    }

    fn objection(&self, path: &RealPath, how: Use) -> Option<String> {
        let policy = self.view.policy;
        match how {
            Use::Write => objection_to_writing(policy, path),
            Use::Search => to_searching(policy, path),
            Use::Read if self.view.differs(path) => {
                Some(format!("Your sandbox has its own {path}. Read it with Bash."))
            }
            Use::Read | Use::List => to_reading(policy, path),
        }
    }
}

fn text_of(path: &RealPath) -> Result<&str> {
    path.to_str().ok_or_else(|| error!("{path} is not UTF-8, so only Bash can reach it"))
}

fn why(verdict: Verdict<'_>) -> String {
    match verdict {
        Verdict::Outside => "it is outside your sandbox".to_owned(),
        Verdict::Private(at) => {
            format!("it is outside your sandbox, which has its own {at}; Bash reaches all of that")
        }
        Verdict::Hidden(at, _) => format!("{at} is hidden from you"),
        Verdict::Protected(at, _) | Verdict::Granted(at, _) => format!("{at} is read-only for you"),
    }
}

/// How to ask for `path`, unless a guard stands in the way, which no approval lifts.
fn how_to_ask(verdict: Verdict<'_>, flag: &str, path: &Path) -> String {
    match verdict {
        Verdict::Hidden(..) | Verdict::Protected(..) => String::new(),
        _ => format!(" If the task needs it, ask with Bash: {}.", ask(&format!("{flag} {}", quote(path)))),
    }
}

fn to_reading(policy: &Policy, path: &RealPath) -> Option<String> {
    // Claude Code may be root's. In the sandbox, root reads system files as any other user does.
    let is_private = |top: &RealPath| {
        path.ancestors()
            .take_while(|above| above.starts_with(top))
            .any(|above| above.metadata().is_ok_and(|found| found.uid() == 0 && found.mode() & 0o005 == 0))
    };
    match policy.verdict(path) {
        Verdict::Granted(top, grant) if grant.role == Role::System && is_private(top) => {
            Some(format!("You cannot read {path}: only root may."))
        }
        verdict => verdict.access().is_none().then(|| {
            format!("You cannot read {path}: {}.{}", why(verdict), how_to_ask(verdict, "--grant-ro", path))
        }),
    }
}

pub fn objection_to_writing(policy: &Policy, path: &RealPath) -> Option<String> {
    let verdict = policy.verdict(path);
    let why = match verdict.access() {
        Some(Access::Write) if policy.has_own_overlay() && policy.holds_back(path) => {
            "only Bash can write there".to_owned()
        }
        Some(Access::Write) if policy.authority.alerts.covering(path).is_some() => {
            "it can make the host run code".to_owned()
        }
        Some(Access::Write) => return None,
        _ => {
            // Making or replacing a file takes its directory.
            let directory = path.parent().filter(|_| !path.is_dir()).unwrap_or(path);
            let asking = how_to_ask(verdict, "--grant", directory);
            return Some(format!("You cannot write {path}: {}. {INLINE}{asking}", why(verdict)));
        }
    };
    Some(format!("You cannot write {path}: {why}. {INLINE}"))
}

fn to_searching(policy: &Policy, path: &RealPath) -> Option<String> {
    let mut hidden =
        policy.authority.hidden.marks().within(path).filter(|(hidden, mark)| mark.on && hidden.exists());
    let advice = |(hidden, _)| {
        format!(
            "Grep would search {hidden}, which is hidden from you. Search a narrower path, or run grep through Bash."
        )
    };
    to_reading(policy, path).or_else(|| hidden.next().map(advice))
}

fn to_fetching(policy: &Policy, url: &str) -> Option<String> {
    let target = || {
        let uri: hyper::Uri = url.parse().ok()?;
        // Claude Code upgrades plain HTTP.
        Some(Target {
            host: uri.host()?.parse::<Host>().ok().filter(|_| !url.contains(['\\', '@']))?,
            port: uri.port_u16().unwrap_or(443),
        })
    };
    let why = match (policy.authority.network.value, target()) {
        (Network::Host, _) => return None,
        (Network::None, _) => "your sandbox has no network".to_owned(),
        (Network::Proxy, None) => "its host is unclear".to_owned(),
        (Network::Proxy, Some(target)) => {
            let (egress, uri) = (&policy.authority.egress, url.parse::<hyper::Uri>().ok()?);
            let request = Request {
                method: "GET",
                path: uri.path(),
                has_query: uri.query().is_some(),
                content_type: "",
            };
            let asking = |rule| {
                format!(". If the task needs it, ask with Bash: {}", ask(&format!("--allow-host {rule}")))
            };
            let admitted =
                egress.admit(&target).map_err(|it| it.reason + &it.need.map(asking).unwrap_or_default());
            admitted.and_then(|()| egress.admit_request(&target, &request)).err()?
        }
    };
    Some(format!("You cannot fetch {}: {why}.", show(url)))
}
