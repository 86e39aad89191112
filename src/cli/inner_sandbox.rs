//! Turning `allow_inner_sandbox` on for an agent that needs it, or saying why it stays off.

use std::ffi::OsString;

use crate::adapters::inner_sandbox::{Need, need};
use crate::policy::launchers::{Started, started};
use crate::policy::places::Places;
use crate::policy::plan::gaps;
use crate::policy::{Isolation, Policy, Sourced, name_of};

/// Before the policy is narrowed. Returns the agent's name if it is turned on.
pub fn turn_on<'a>(policy: &mut Policy, argv: &'a [OsString], places: &Places) -> Option<&'a str> {
    let (Started { program, arguments }, authority) = (started(argv)?, &policy.authority);
    if authority.allow_inner_sandbox.value {
        return None;
    }
    let need = need(program, arguments, places, &authority.working_dir.value)?;
    let refused = gaps::OF_INNER_SANDBOX.iter().find(|gap| !gaps::is_accepted(policy, **gap));
    let why = match (need, refused) {
        _ if authority.allow_inner_sandbox != Sourced::by_default(false) => {
            format!("{} turns allow_inner_sandbox off", authority.allow_inner_sandbox.source)
        }
        _ if authority.isolation.value == Isolation::Landlock => "it needs full isolation".to_owned(),
        (_, Some(gap)) => format!("the policy does not accept the gap {}", name_of(gap)),
        (Need::Untrusted(source), _) => {
            format!("only the project asks for it ({source}); allow it with: --allow-inner-sandbox")
        }
        (Need::Chosen(source), None) => {
            policy.authority.allow_inner_sandbox = Sourced { value: true, source };
            return Some(program);
        }
    };
    warn(program, &why);
    None
}

/// After the policy is narrowed.
pub fn warn_if_cut(agent: &str, policy: &Policy) {
    let Sourced { value, source } = &policy.authority.allow_inner_sandbox;
    if !value {
        warn(agent, &format!("{source} does not allow an inner sandbox"));
    }
}

fn warn(agent: &str, why: &str) {
    let how = match agent {
        "codex" => "--sandbox danger-full-access",
        _ => r#"--settings '{"sandbox": {"enabled": false}}'"#,
    };
    tracing::warn!(
        "{agent}'s own sandbox cannot start here, so its commands will fail: {why}\n  \
         to rely on this sandbox alone, run: {agent} {how}"
    );
}
