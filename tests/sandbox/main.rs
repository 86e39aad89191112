//! Black-box tests: the real binary on the real kernel, as root and as an ordinary user.
//!
//! | Variable | Effect |
//! |---|---|
//! | `SANDBOX_RUN_BIN` | Test this binary, not the one that cargo built. |
//! | `SANDBOX_RUN_TEST_ABI` | The Landlock ABI that the kernel must have. |
//! | `CI` | A test that would be skipped fails. |

#![forbid(unsafe_code)]

mod support;

mod environment;
mod files;
mod guards;
mod home;
mod layers;
mod litter;
mod namespaces;
mod network;
mod process;
mod profiles;
mod real_work;
mod root;
mod runtimes;
mod signals;
mod subcommands;
mod syscalls;
mod terminal;
mod working_dir;
