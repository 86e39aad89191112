//! The report as tables.

use super::{NetworkEntry, PathEntry, Report, Subagents};
use crate::cli::table;
use crate::policy::{limits, name_of};

impl Report {
    pub(super) fn render(&self) -> String {
        fn section<T, const N: usize>(title: &str, items: &[T], row: impl Fn(&T) -> [&str; N]) -> String {
            let rows: Vec<_> = items.iter().map(|item| row(item).map(str::to_owned)).collect();
            if rows.is_empty() { String::new() } else { format!("\n{title}\n{}", table("  ", &rows)) }
        }
        let PathEntry { path, access, source } = &self.working_dir;
        let mut head = vec![
            ["Profiles".to_owned(), self.profiles.join(", ")],
            ["Isolation".to_owned(), self.isolation.clone()],
            ["Working directory".to_owned(), format!("{path} ({access}; {source})")],
            ["Network".to_owned(), format!("{} ({})", self.network.mode, self.network.source)],
        ];
        head.extend(self.timeout_seconds.map(|seconds| ["Timeout".to_owned(), format!("{seconds} s")]));
        let size = |bytes| limits::Size(bytes).to_string();
        let others = [
            ("Memory", self.limits.memory_bytes.map(size)),
            ("Processes", self.limits.pids.map(|pids| pids.to_string())),
            ("Processors", self.limits.cpus.map(|cpus| cpus.to_string())),
            ("Each tmpfs", Some(size(self.limits.tmpfs_bytes))),
        ];
        head.extend(others.into_iter().filter_map(|(name, limit)| Some([name.to_owned(), limit?])));
        head.extend(
            self.logs.iter().map(|log| ["Log".to_owned(), format!("{} ({})", log.value, log.source)]),
        );
        head.extend(
            self.approver.iter().map(|it| ["Approver".to_owned(), format!("{} ({})", it.value, it.source)]),
        );
        let NetworkEntry { mode, allow, deny, credentials, publish, host_ports, .. } = &self.network;
        let lists = [("allow", allow), ("deny", deny), ("credential", credentials)]
            .into_iter()
            .chain([("request", &self.network.allow_requests), ("push", &self.network.allow_push)])
            .chain([("git host", &self.network.git_hosts)])
            .filter(|_| mode == "proxy");
        let lists = lists.chain([("publish", publish), ("host-port", host_ports)]);
        let ways: Vec<_> =
            lists.flat_map(|(kind, list)| list.iter().map(move |entry| (kind, entry))).collect();
        let Subagents { depth, max_depth, max_concurrent, inherit_grants } = &self.subagents;
        let limits = format!(
            "depth {depth} of {max_depth}, {max_concurrent} at once, inherit_grants {inherit_grants}"
        );
        head.push(["Sub-agents".to_owned(), limits]);
        head.push(["Landlock".to_owned(), format!("ABI {}", self.landlock_abi)]);
        head.push(["Seccomp denies".to_owned(), self.seccomp_denies.join(", ")]);
        let mounts: Vec<_> = self
            .mounts
            .iter()
            .map(|mount| (mount, mount.landlock.as_ref().map(name_of).unwrap_or_default()))
            .collect();
        [
            table("", &head),
            section("Paths", &self.paths, |entry| [entry.access, &entry.path, &entry.source]),
            section("Changes are reported", &self.alerts, |entry| [&entry.path, &entry.source]),
            section("Hosts and ports", &ways, |(kind, entry)| [kind, &entry.value, &entry.source]),
            section("Variables", &self.env, |variable| [&variable.name, &variable.source]),
            section("Skipped", &self.skipped, |entry| [&entry.path, &entry.source, &entry.reason]),
            section("Gaps", &self.gaps, |gap| {
                [&gap.name, if gap.accepted { "accepted" } else { "REFUSED" }, gap.detail]
            }),
            section("Mounts and Landlock rules, in order", &mounts, |(mount, rule)| {
                [mount.kind, &mount.path, rule]
            }),
        ]
        .concat()
    }
}
