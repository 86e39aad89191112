//! Other tools' files, turned into profile layers. Keys that we have no use for are never errors.

pub mod claude;
mod document;
pub mod inner_sandbox;
mod middleware;
pub mod noolog;
pub mod openclaw;

use std::path::Path;

pub use self::middleware::become_middleware;
use crate::policy::profile::{Layer, Origin, Profile};

/// A layer for each file, so that every entry names the one that it came from.
#[derive(Default)]
struct Layers(Vec<Layer>);

impl Layers {
    fn push(&mut self, path: &Path, is_trusted: bool) -> &mut Profile {
        let origin = Origin::Foreign { path: path.to_owned(), is_trusted };
        &mut self.0.push_mut(Layer { profile: Profile::default(), origin }).profile
    }

    /// The layer of a trusted file.
    fn of(&mut self, file: &Path) -> &mut Profile {
        match self
            .0
            .iter()
            .position(|layer| matches!(&layer.origin, Origin::Foreign { path, .. } if path == file))
        {
            Some(index) => &mut self.0[index].profile,
            None => self.push(file, true),
        }
    }
}

impl Profile {
    /// Lists a setting in `explain` that has no counterpart here.
    fn leave_out(&mut self, setting: impl ToString, reason: impl ToString) {
        self.extra.left_out.push((setting.to_string(), reason.to_string(), false));
    }

    /// Lists a restriction that has no counterpart here, and warns of it.
    fn cannot_enforce(&mut self, setting: impl ToString, reason: impl ToString) {
        self.extra.left_out.push((setting.to_string(), reason.to_string(), true));
    }
}
