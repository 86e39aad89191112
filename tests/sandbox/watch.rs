//! `--watch` and `learn`.
