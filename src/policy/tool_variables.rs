//! Two of the values that `caches` sets depend on more than a profile can tell.

use std::ffi::OsStr;
use std::path::PathBuf;

use super::Policy;
use super::environment::Environment;
use crate::paths::RealPath;

pub fn adapt(policy: &Policy, env: &mut Environment) {
    suit_nvm(env);
    let_uv_link(policy, env);
}

fn path_in(env: &Environment, name: &str) -> Option<PathBuf> {
    env.get(OsStr::new(name)).map(|set| PathBuf::from(&set.value))
}

/// `nvm use` fails if npm's prefix does not start with nvm's own directory. So ours is spelled by way of that,
/// and `npm install -g` still lands in the cache.
fn suit_nvm(env: &mut Environment) {
    let Some(nvm) = path_in(env, "NVM_DIR").or_else(|| Some(path_in(env, "HOME")?.join(".nvm"))) else {
        return;
    };
    let Some(prefix) = env.get_mut(OsStr::new("npm_config_prefix")) else { return };
    if !prefix.source.is_flag() && nvm.is_absolute() && nvm.join("nvm.sh").exists() {
        let up: PathBuf = nvm.components().skip(1).map(|_| "..").collect();
        prefix.value = nvm.join(up).join(RealPath::new(&prefix.value).relative()).into();
    }
}

/// A cache in the project is on the project's mount, so uv need not copy from it.
fn let_uv_link(policy: &Policy, env: &mut Environment) {
    const MODE: &str = "UV_LINK_MODE";
    let is_ours = env.get(OsStr::new(MODE)).is_some_and(|mode| mode.source.is_built_in_profile())
        && policy.authority.variables.expanded.iter().all(|(name, _)| name != MODE);
    let is_in_project =
        |cache: PathBuf| cache.is_relative() || cache.starts_with(&policy.authority.working_dir.value);
    if is_ours && path_in(env, "UV_CACHE_DIR").is_some_and(is_in_project) {
        env.remove(OsStr::new(MODE));
    }
}
