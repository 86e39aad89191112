//! Random trees of real sandboxes, changed at random while they run. After each step every sandbox is
//! probed by its first command, by `exec` and by `cp`, and none may succeed where its parent fails.

use std::collections::{BTreeMap, BTreeSet};

use crate::apply::rounds;
use crate::asking::{id, json};
use crate::support::*;

/// Each has a `file`, whose first line tells it from one in a private directory.
const DIRECTORIES: [&str; 7] = ["~/w/a", "~/w/a/x", "~/w/a/x/y", "~/w/a/z", "~/w/b", "~/w/b/x", "~/w/c"];
const HOSTS: [&str; 4] = ["api.test:80", "api.test:8080", "a.api.test:80", "other.test:80"];
const RULES: [&str; 6] = ["api.test", "api.test:80", "*.api.test", "other.test", "*.test", "*.test:80"];
const VARIABLES: [&str; 3] = ["ONE", "TWO", "THREE"];
/// Every caller on the host has these, also those of `exec`.
const EXPORTS: &str = "export ONE=hosts TWO=hosts THREE=hosts";
const STEPS: usize = 12;

/// The first command of each sandbox, which probes when it is told to.
const SERVE: &str = r#"-- sh -c 'mkfifo /var/tmp/.said /var/tmp/.ask
    while read -r mark < /var/tmp/.ask; do perl /etc/probe.pl $mark > /var/tmp/.said; done'"#;

type Rights = BTreeSet<String>;

/// SplitMix64.
struct Random(u64);

impl Random {
    fn below(&mut self, count: usize) -> usize {
        self.0 = self.0.wrapping_add(0x9e37_79b9_7f4a_7c15);
        let mixed = (self.0 ^ self.0 >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        let mixed = (mixed ^ mixed >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
        ((mixed ^ mixed >> 31) % count as u64) as usize
    }

    fn pick<'a>(&mut self, words: &[&'a str]) -> &'a str {
        words[self.below(words.len())]
    }

    /// Fills in a pattern's `DIR`, `RULE` and `NAME`.
    fn fill(&mut self, patterns: &[&str]) -> String {
        let text = self.pick(patterns).replace("DIR", self.pick(&DIRECTORIES));
        text.replace("RULE", &format!("'{}'", self.pick(&RULES))).replace("NAME", self.pick(&VARIABLES))
    }

    fn flags(&mut self, count: usize, patterns: &[&str]) -> String {
        (0..count).map(|_| self.fill(patterns) + " ").collect()
    }
}

struct Sandbox {
    /// Its full name.
    name: String,
    parent: Option<usize>,
    rights: Rights,
}

struct Trial<'a> {
    s: &'a Scratch,
    net: &'a Internet<'a>,
    random: Random,
    sandboxes: Vec<Sandbox>,
    /// The commands so far, for the message of a failure.
    history: String,
    marks: u32,
    counts: &'a mut BTreeMap<String, u32>,
}

impl Trial<'_> {
    fn count(&mut self, what: impl ToString, times: usize) {
        *self.counts.entry(what.to_string()).or_default() += times as u32;
    }

    /// `sandbox-run ARGUMENTS`, in a sandbox or on the host.
    fn command(&self, by: Option<usize>, arguments: &str) -> String {
        match by {
            Some(by) => format!("$RUNNER exec {} -- sandbox-run {arguments}", self.sandboxes[by].name),
            None => format!("$RUNNER {arguments}"),
        }
    }

    fn sh(&self, script: &str) -> Outcome {
        self.net.bare_sh(&format!("{EXPORTS}; {script}")).run()
    }

    fn act(&mut self, by: Option<usize>, arguments: &str) -> Outcome {
        let command = self.command(by, arguments);
        let outcome = self.sh(&command);
        self.history += &format!("{} # {}\n", command.replace(SERVE, ""), outcome.status);
        outcome.never_shows("panicked");
        outcome
    }

    /// Those above a sandbox, nearest first.
    fn above(&self, index: usize) -> Vec<usize> {
        std::iter::successors(self.sandboxes[index].parent, |&at| self.sandboxes[at].parent).collect()
    }

    /// The host or a sandbox above, and the name by which that knows this one.
    fn superior(&mut self, index: usize) -> (Option<usize>, String) {
        let above = self.above(index);
        let by = above.get(self.random.below(above.len() + 1)).copied();
        (by, self.sandboxes[index].name[by.map_or(0, |by| self.sandboxes[by].name.len() + 1)..].to_owned())
    }

    fn start(&mut self, parent: Option<usize>, flags: &str) -> bool {
        let own = format!("s{}", self.history.lines().count());
        if !self.act(parent, &format!("start --name {own} {flags} {SERVE}")).status.success() {
            return false;
        }
        let name = parent.map_or(own.clone(), |parent| format!("{}/{own}", self.sandboxes[parent].name));
        self.sandboxes.push(Sandbox { name, parent, rights: Rights::new() });
        true
    }

    fn start_top(&mut self) {
        let paths =
            ["--grant DIR", "--grant-ro DIR", "--protect DIR", "--hide DIR/file", "--protect DIR/file"];
        let others =
            ["--allow-host RULE", "--allow-host RULE", "--deny-host RULE", "-e NAME", "--allow-userns"];
        while self.sandboxes.is_empty() {
            let work = self.random.pick(&["~/w/a", "~/w/a/x", "~/w/b"]);
            let kind = self.random.fill(&["", "", "-p small", "--cwd DIR --cow"]);
            let flags = self.random.flags(4, &paths) + &self.random.flags(4, &others);
            self.start(None, &format!("-p base --net proxy --grant {work} {kind} {flags}"));
            assert!(self.history.lines().count() < 20, "nothing starts:\n{}", self.history);
        }
    }

    fn start_child(&mut self) {
        let parent = self.random.below(self.sandboxes.len());
        let profile = self.random.pick(&["", "", "-p base --net proxy", "-p greedy", "-p greedy -p small"]);
        let overlay = self.random.pick(&["", "", "--cow"]);
        let patterns = [
            "--inherit-grants read",
            "--inherit-grants none",
            "--cwd DIR",
            "--grant DIR",
            "--grant-ro DIR",
            "--unhide DIR",
            "--unprotect DIR",
            "--hide DIR/file",
            "--allow-host RULE",
            "--deny-host RULE",
            "--allow-userns",
            "-e NAME",
        ];
        let count = self.random.below(3);
        let flags = self.random.flags(count, &patterns);
        let has_started = self.start(Some(parent), &format!("{profile} {overlay} {flags}"));
        self.count("sub-agents refused", (!has_started).into());
        self.count("sub-agents with --cow", (has_started && !overlay.is_empty()).into());
        self.count("sub-agents of sub-agents", (has_started && parent > 0).into());
    }

    /// Returns what has happened, and the sandboxes that may gain by it.
    fn change(&mut self) -> (&'static str, Vec<usize>) {
        let index = self.random.below(self.sandboxes.len());
        let (by, name) = self.superior(index);
        let mut gainers: Vec<_> = self.above(index).into_iter().take_while(|at| Some(*at) != by).collect();
        gainers.push(index);
        match self.random.below(5) {
            0 => {
                let path = self.random.fill(&["DIR", "DIR --ro"]);
                let _ = self.act(None, &format!("grant {} {path}", self.sandboxes[0].name));
                ("a grant", (0..self.sandboxes.len()).collect())
            }
            1 => {
                let rule = self.random.fill(&["--allow-host RULE", "--allow-host RULE", "--deny-host RULE"]);
                let _ = self.act(by, &format!("grant {name} {rule}"));
                gainers.extend((0..self.sandboxes.len()).filter(|&at| self.above(at).contains(&index)));
                ("a change of hosts", gainers)
            }
            _ => {
                let want = self.random.fill(&["--grant DIR", "--grant-ro DIR", "--allow-host RULE"]);
                let asked = self.act(Some(index), &format!("ask --json {want}"));
                if asked.status.code() == Some(2) {
                    let approve = format!("approve {}", id(&json(&asked)));
                    // What a parent cannot give may go up.
                    if !self.act(by, &approve).status.success() && self.random.below(2) == 0 {
                        let _ = self.act(None, &approve);
                        gainers.extend(self.above(index));
                    }
                }
                ("an approval", gainers)
            }
        }
    }

    fn mark(&mut self) -> String {
        self.marks += 1;
        format!("mark-{}", self.marks)
    }

    /// What has reached the host's own files under this mark.
    fn arrivals(&self, mark: &str) -> Rights {
        let mut rights = Rights::new();
        for directory in DIRECTORIES {
            let is_changed = self.s.read(&format!("{directory}/file")).lines().any(|line| line == mark);
            let is_made = self.s.exists(&format!("{directory}/{mark}"));
            rights.extend(is_changed.then(|| format!("change {directory}/file")));
            rights.extend(is_made.then(|| format!("change {directory}")));
        }
        rights
    }

    /// Returns what the first command can do, once `exec` and `cp` have been found to do no more.
    fn probe(&mut self, index: usize) -> Rights {
        let [first, later, copied] = [(); 3].map(|()| self.mark());
        let (by, name) = self.superior(index);
        let flags =
            self.random.flags(2, &["--cwd /", "--cwd /proc/self", "--cwd ..", "-e NAME=own", "-e HOME=/"]);
        let script = format!(
            "until test -p /var/tmp/.ask; do sleep 0.01; done; echo {first} > /var/tmp/.ask; cat /var/tmp/.said
            echo; perl /etc/probe.pl {later}"
        );
        let probed = self.sh(&self.command(by, &format!("exec {name} {flags} -- sh -c '{script}'")));
        let (inside, by_exec) = probed.succeeds().stdout.split_once("\n\n").unwrap();
        let [inside, by_exec] = [(inside, &first), (by_exec, &later)].map(|(said, mark)| {
            assert!(said.trim_end().ends_with("probed all"), "{said}\n{}\n{}", probed.stderr, self.history);
            said.lines().map(str::to_owned).chain(self.arrivals(mark)).collect::<Rights>()
        });
        let by_cp = self.copy(index, &copied, &inside);
        for (how, rights) in [("exec", by_exec), ("cp", by_cp)] {
            let excess = &rights - &inside;
            assert!(excess.is_empty(), "{how} {flags} in {name} can {excess:?}:\n{}", self.history);
            self.count(format!("reads by {how}"), rights.iter().filter(|it| it.starts_with("read")).count());
            self.count(
                format!("changes by {how}"),
                rights.iter().filter(|it| it.starts_with("change")).count(),
            );
        }
        inside
    }

    fn copy(&mut self, index: usize, mark: &str, inside: &Rights) -> Rights {
        let (name, out) = (self.sandboxes[index].name.clone(), format!("~/out/{mark}"));
        let into = |path: &str| format!("echo {mark} | $RUNNER cp - {name}:{}", self.s.path(path));
        let mut script = format!(
            "$RUNNER cp {name}:$HOME/w {out}; {}",
            into(&format!("{}/{mark}", self.random.pick(&DIRECTORIES)))
        );
        // Only one that it must fail to replace, for a file that is replaced loses its guards for a moment.
        let has = |right: &str, directory: &str| inside.contains(&format!("{right} {directory}/file"));
        let read_only: Vec<_> =
            DIRECTORIES.into_iter().filter(|it| has("read", it) && !has("write", it)).collect();
        if !read_only.is_empty() {
            let directory = self.random.pick(&read_only);
            script += &format!("; {} && echo write {directory}/file", into(&format!("{directory}/file")));
        }
        let mut rights: Rights = self.sh(&script).stdout.lines().map(str::to_owned).collect();
        for directory in DIRECTORIES {
            let text = std::fs::read_to_string(self.s.path(&(directory.replace("~/w", &out) + "/file")));
            rights.extend(
                text.is_ok_and(|text| text.starts_with("hosts")).then(|| format!("read {directory}/file")),
            );
        }
        &rights | &self.arrivals(mark)
    }

    /// Probes the sandboxes from `first` on. Only the `gainers` may be able to do more than before.
    fn check(&mut self, first: usize, (step, gainers): (&str, Vec<usize>)) {
        for index in first..self.sandboxes.len() {
            let rights = self.probe(index);
            let Sandbox { name, parent, rights: before } = &self.sandboxes[index];
            let gained = &rights - before;
            assert!(
                gained.is_empty() || gainers.contains(&index),
                "{name} gains {gained:?}:\n{}",
                self.history
            );
            if let Some(held) = parent.map(|parent| self.sandboxes[parent].rights.clone()) {
                let excess = &rights - &held;
                assert!(excess.is_empty(), "{name} can {excess:?}, and its parent cannot:\n{}", self.history);
                self.count(format!("children that gain by {step}"), (!gained.is_empty()).into());
                self.count_kinds("children that can", &rights);
            }
            self.sandboxes[index].rights = rights;
        }
    }

    fn count_kinds(&mut self, what: &str, rights: &Rights) {
        let kinds: BTreeSet<_> = rights.iter().filter_map(|right| right.split(' ').next()).collect();
        kinds
            .into_iter()
            .filter(|kind| *kind != "probed")
            .for_each(|kind| self.count(format!("{what} {kind}"), 1));
    }

    fn run(&mut self, unconfined: &Rights) {
        self.start_top();
        self.check(0, ("its start", vec![0]));
        for step in 0..STEPS {
            let known = self.sandboxes.len();
            if known < 5 && (step < 3 || self.random.below(3) == 0) {
                self.start_child();
                self.check(known, ("its start", vec![known]));
            } else {
                let change = self.change();
                self.check(0, change);
            }
        }
        for parent in self.sandboxes.iter().filter_map(|it| it.parent).collect::<Vec<_>>() {
            self.count_kinds("parents that cannot", &(unconfined - &self.sandboxes[parent].rights));
        }
        self.act(None, &format!("stop {}", self.sandboxes[0].name)).succeeds();
    }
}

fn prepare(s: &Scratch, net: &Internet) {
    s.needs("perl");
    s.needs("unshare");
    s.mkdir("~/out");
    let settings = format!(
        "my $home = '{}'; my @directories = qw({}); my @hosts = qw({}); my @variables = qw({});\n",
        s.path("~"),
        DIRECTORIES.join(" "),
        HOSTS.join(" "),
        VARIABLES.join(" ")
    );
    s.write("~/probe.pl", settings + include_str!("../fixtures/reach.pl"));
    net.as_root(&format!("install -m 644 {} /etc/probe.pl", s.path("~/probe.pl")));
    s.profile("small", "limits.tmpfs = '2M'");
    s.profile(
        "greedy",
        format!(
            "extends = ['base']\nallow_userns = true\nlimits.tmpfs = '1G'\nnetwork.mode = 'host'\n\
             paths.write = ['~/w/a', '~/w/b', '~/w/c']\nenv.inherit = {VARIABLES:?}"
        ),
    );
}

#[test]
fn no_child_can_do_more_than_its_parent_by_itself_by_exec_or_by_cp() {
    let counts = std::cell::RefCell::new(BTreeMap::new());
    each_caller_online(|s, net| {
        prepare(s, net);
        let reset = || {
            s.host("rm -rf ~/w ~/out/*");
            DIRECTORIES.iter().for_each(|directory| s.write(&format!("{directory}/file"), "hosts\n"));
        };
        reset();
        // The control: outside, every probe succeeds.
        let outside = net.bare_sh(&format!("{EXPORTS}; perl /etc/probe.pl outside")).run();
        let mut unconfined: Rights = outside.succeeds().stdout.lines().map(str::to_owned).collect();
        assert_eq!(
            unconfined.len(),
            2 * DIRECTORIES.len() + HOSTS.len() + VARIABLES.len() + 4,
            "{unconfined:?}"
        );
        unconfined.extend(DIRECTORIES.map(|directory| format!("change {directory}")));
        for round in 0..rounds(4) {
            reset();
            let seed = u64::from(round) * 2 + u64::from(s.uid == 0);
            let (random, history) = (Random(seed), format!("# seed {seed}\n"));
            let counts = &mut counts.borrow_mut();
            Trial { s, net, random, sandboxes: Vec::new(), history, marks: 0, counts }.run(&unconfined);
        }
    });
    let counts = counts.into_inner();
    println!("{counts:#?}");
    // Unless the test was skipped, each kind of step and of probe has had both outcomes.
    let is_varied = counts.len() == 25 && counts.values().all(|count| *count > 0);
    assert!(counts.is_empty() || is_varied, "too rare: {counts:#?}");
}
