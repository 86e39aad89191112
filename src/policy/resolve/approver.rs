//! `--approver`: a program that runs outside the sandbox, so the command must not be able to change it.

use std::os::unix::ffi::OsStrExt;

use rustix::fs::{Access, access};

use super::{Resolver, launch_dir};
use crate::error::{Result, error};
use crate::paths::RealPath;
use crate::policy::{Isolation, Source, Sourced};
use crate::text::show;

impl Resolver<'_> {
    pub(super) fn approver(&mut self) -> Result<()> {
        let Some(Sourced { value, source }) = self.last("--approver", |profile| profile.approver.clone())
        else {
            return Ok(());
        };
        let why_not = match self.policy.authority.isolation.value {
            Isolation::Landlock => Some("with --isolation landlock a command cannot ask"),
            // Or a profile that a run shares with its sub-agents would start the program once for each level.
            _ if self.parent.is_some() && !source.is_flag() => Some("a sub-agent has one only by the flag"),
            _ => None,
        };
        match why_not {
            Some(why) if source.is_flag() => return Err(error!("{source}: {why}")),
            Some(why) => {
                self.policy.skip(format_args!("the approver {}", show(&value.0)), why, &source);
                return Ok(());
            }
            None => {}
        }
        let written = self.expand_required(&value, &source)?;
        let candidates: Vec<_> = if !written.as_bytes().contains(&b'/') {
            let search_path =
                self.places.variable("PATH").unwrap_or_else(|| "/usr/local/bin:/usr/bin:/bin".into());
            let directories = std::env::split_paths(&search_path).filter(|directory| directory.is_absolute());
            directories.map(|directory| directory.join(&written)).collect()
        } else if source.is_flag() {
            vec![launch_dir()?.to_path_buf().join(&written)]
        } else {
            vec![self.policy.authority.working_dir.value.to_path_buf().join(&written)]
        };
        let found = candidates.iter().find(|path| path.is_file() && access(*path, Access::EXEC_OK).is_ok());
        let found = found.ok_or_else(|| {
            error!("the approver {} ({source}) is not an executable file", show(&written))
                .remedy("give a program's path, or its name in PATH, without arguments")
        })?;
        let program: RealPath = self.policy.follow_trusted_links(&self.places.tracer, found)?;
        self.policy.authority.protected.set(program.clone(), true, Source::rule("the approver"));
        self.policy.authority.approver = Some(Sourced { value: program, source });
        Ok(())
    }
}
