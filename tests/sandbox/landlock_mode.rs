//! `--isolation landlock`.
