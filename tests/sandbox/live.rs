//! `ps`, `stop` and `grant`.
