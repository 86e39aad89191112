//! What a sub-agent is told of its sandbox when it starts.

use super::Hook;
use super::state::Agent;
use crate::paths::{RealPath, Tree};
use crate::policy::mask::Mask;
use crate::policy::{Access, Network, Policy, Role};

pub const INLINE: &str =
    "Return the file inline in your final answer instead, as <file path=\"relative/path\">content</file>.";

/// Past this many, a list only takes up the model's attention.
const MAX_LISTED: usize = 30;

fn list(items: impl Iterator<Item = impl ToString>) -> Option<String> {
    let mut items: Vec<_> = items.map(|item| item.to_string()).collect();
    let more = items.len().saturating_sub(MAX_LISTED);
    items.truncate(MAX_LISTED);
    items.extend((more > 0).then(|| format!("and {more} more")));
    (!items.is_empty()).then(|| items.join(", "))
}

/// The command that asks for `what`. Its wait ends within the two minutes that Claude Code gives a command.
pub fn ask(what: &str) -> String {
    format!("`sandbox-run ask {what} --why 'what for' --wait 100s`")
}

/// None if it has been told just this before.
pub fn if_new(hook: &Hook, agent: &mut Agent, policy: &Policy) -> Option<String> {
    let text = of(policy, hook.args.persist.is_some());
    let digest = crate::text::digest(text.as_bytes());
    (std::mem::replace(&mut agent.record.briefing, digest) != agent.record.briefing).then_some(text)
}

fn of(policy: &Policy, is_persisted: bool) -> String {
    let granted = |access| {
        let work = policy
            .authority
            .grants
            .iter()
            .filter(|(_, grant)| grant.role == Role::Work)
            .map(|(path, _)| path);
        list(work.filter(|path| policy.verdict(path).access() == Some(access)))
    };
    let is_in_work = |path: &RealPath| {
        policy.authority.grants.covering(path).is_some_and(|(_, grant)| grant.role == Role::Work)
            && path.exists()
    };
    let guarded = |mask: &Mask| {
        list(mask.marks().iter().filter(|(path, mark)| mark.on && is_in_work(path)).map(|(path, _)| path))
    };
    let network = match policy.authority.network.value {
        Network::None => None,
        Network::Proxy => list(policy.authority.egress.allow.iter().map(|rule| &rule.value))
            .map(|hosts| format!("only {hosts}, through the proxy in HTTPS_PROXY")),
        Network::Host => Some("open".to_owned()),
    };
    let filter = policy.authority.egress.all_filters();
    let lines = [
        Some("You work in a sandbox. Do not look for a way around a denial.".to_owned()),
        Some(format!(
            "You can write: {}.",
            granted(Access::Write).unwrap_or("nothing of the host's".to_owned())
        )),
        granted(Access::Read).map(|paths| format!("You can only read: {paths}.")),
        guarded(&policy.authority.protected).map(|paths| format!("Read-only in those: {paths}.")),
        guarded(&policy.authority.hidden).map(|paths| format!("Hidden: {paths}.")),
        Some(
            "Your home and /tmp are private. They and your background processes last until you finish."
                .to_owned(),
        ),
        Some(format!("Network: {}.", network.unwrap_or("none".to_owned()))),
        list(filter.requests.iter().map(|rule| &rule.value))
            .map(|rules| format!("These hosts take only these requests: {rules}.")),
        list(filter.push.iter().map(|glob| &glob.value))
            .map(|refs| format!("You can push only to {refs}, and delete no ref.")),
        Some(format!(
            "If the task needs more, ask with Bash: {}. Use --grant-ro if reading will do{}. A person answers \
             elsewhere. Status 0: granted, and it holds at once for all your tools. Status 1: refused, which is \
             final. Status 2: no answer yet; ask again to wait on, or go on without it and say what you asked for.",
            ask("--grant PATH"),
            if policy.authority.network.value == Network::Proxy {
                ", and --allow-host HOST for a host"
            } else {
                ""
            }
        )),
        Some(format!(
            "If you cannot write a file: {INLINE}{}",
            if is_persisted { " It is saved for you." } else { "" }
        )),
    ];
    lines.into_iter().flatten().collect::<Vec<_>>().join("\n")
}
