//! The manual's examples work, it leaves nothing out, and its links lead somewhere.

mod guides;

use std::fs;
use std::path::{Path, PathBuf};

use serde_json::Value;

use crate::subcommands::listed_subcommands;
use crate::support::*;

const ROOT: &str = env!("CARGO_MANIFEST_DIR");

fn page(path: impl AsRef<Path>) -> String {
    fs::read_to_string(Path::new(ROOT).join(path)).unwrap()
}

fn pages_in(directory: &str) -> Vec<(PathBuf, String)> {
    let paths = fs::read_dir(Path::new(ROOT).join(directory)).unwrap().map(|entry| entry.unwrap().path());
    let mut paths: Vec<_> = paths.filter(|path| path.extension() == Some("md".as_ref())).collect();
    paths.sort();
    paths.into_iter().map(|path| (path.clone(), page(path))).collect()
}

/// The README and the reference. `guides.rs` runs the guides.
fn pages() -> Vec<(PathBuf, String)> {
    [vec![(Path::new(ROOT).join("README.md"), page("README.md"))], pages_in("docs")].concat()
}

/// What stands between single backticks.
fn spans(text: &str) -> impl Iterator<Item = &str> {
    text.split("```").step_by(2).flat_map(|prose| prose.split('`').skip(1).step_by(2))
}

/// What follows `sandbox-run` in each command of a page. A synopsis, which has placeholders, is none.
fn command_lines(text: &str) -> Vec<String> {
    let text = text.replace("\\\n", "");
    let is_synopsis = |line: &str| {
        line.split(' ').any(|word| word.starts_with('[') || ["RUN", "NAME", "HOST", "SOURCE"].contains(&word))
    };
    let lines = text.lines().filter_map(|line| line.rsplit(" && ").next());
    let lines = lines.map(|line| line.trim_start().trim_start_matches("$ ").trim_start_matches("exec "));
    let commands = lines.chain(spans(&text)).filter_map(|line| line.strip_prefix("sandbox-run "));
    commands.filter(|line| !is_synopsis(line)).map(str::to_owned).collect()
}

/// The files that the pages tell their reader to make, or take for granted.
fn furnish(s: &Scratch) {
    let block = |name, text| fenced_block(&page(format!("docs/{name}.md")), text).to_owned();
    s.repository(".");
    s.host("mkdir -p app design src ~/projects/next ~/projects/shared ~/noolog/default ~/noolog/jobs");
    s.write("~/.netrc", "machine git.example.org login ada password dummy\n");
    s.write("~/.aws/credentials", "dummy");
    s.write("agent.toml", "extends = ['ci']");
    s.write("isolation.toml", block("check", "can_read"));
    s.write("~/.claude/settings.json", block("claude-code", "additionalDirectories"));
    s.write("~/.openclaw/openclaw.json", block("openclaw", "acpx"));
    s.profile("noolog", block("noolog", "working_dir_roots"));
    s.write("new-job", block("noolog", "mktemp"));
    s.host("chmod +x new-job");
}

/// A run's program is not here, so `explain` gets the line as it is, and `true` is launched in its place.
fn try_run(net: &Internet, line: &str, words: &[&str]) {
    let (options, command) = words.split_at(words.iter().position(|word| *word == "--").expect(line));
    let comment = line.split_once(" # ").map_or("", |(_, comment)| comment);
    // The host's cgroups are not ours. `scripts/fleet` launches with limits, in a guest.
    let has_limits = options.contains(&"--memory");
    if comment.starts_with("inside") {
        let verb = if has_limits { "explain" } else { "" };
        let outcome = net.shell("-p fleet").run(&format!("sandbox-run {verb} {} -- true", options.join(" ")));
        outcome.exits(if comment.contains("refused") { 125 } else { 0 });
        return;
    }
    let policy = options.strip_prefix(&["learn"]).unwrap_or(options);
    net.runner("explain").args(policy).args(command).run().succeeds();
    if !has_limits {
        net.runner("").args(options).args(["--", "true"]).run().succeeds();
    }
}

fn try_subcommand(net: &Internet, words: &[&str]) {
    let _live = (words[0] == "grant").then(|| net.shell(&format!("--name {}", words[1])));
    if ["diff", "apply", "undo", "discard"].contains(&words[0]) {
        net.sh(&format!("--cow --name {}", words[1]), "echo more | tee -a README src/new").run().succeeds();
    }
    if words[0] == "undo" {
        net.runner("apply").arg(words[1]).run().succeeds();
    }
    let event = r#"{"hook_event_name": "SubagentStart", "agent_id": "a", "agent_type": "reviewer"}"#;
    net.runner("").args(words).env("DEPLOY_TOKEN", "dummy").feed(event).succeeds();
}

/// The examples whose lines depend on each other, with the flags of the sandbox that each runs in.
fn scripts() -> [(Option<&'static str>, String); 4] {
    let block = |name, text| fenced_block(&page(format!("docs/{name}.md")), text).to_owned();
    [
        (None, block("lasting", "http.server")),
        (None, block("lasting", "attach job")),
        (None, block("asking", "approve")),
        (Some("-p fleet"), block("subagents", "for worker")),
    ]
}

#[test]
fn every_script_works() {
    each_caller(|s| {
        s.needs(PYTHON);
        s.needs("curl");
        s.write("README", "served");
        s.mkdir("~/projects/shared");
        s.repository(".");
        for (parent, script) in scripts() {
            let script = format!("set -e; PATH=$PATH:$(dirname ${{RUNNER-/}})\n{script}");
            parent.map_or_else(|| s.bare_sh(&script), |flags| s.sh(flags, &script)).run().succeeds();
        }
        assert!(s.read("server.log").contains("GET /README"));
        assert_eq!(s.read("api.txt") + &s.read("web.txt"), "api\nweb\n");
    });
}

#[test]
fn every_command_line_works() {
    each_caller_online(|s, net| {
        furnish(s);
        let mut lines: Vec<_> = pages().iter().flat_map(|(_, text)| command_lines(text)).collect();
        // This puts runs first, so that `stop` finds its session.
        lines.sort();
        lines.dedup();
        assert!(lines.len() > 40, "{lines:#?}");
        for line in lines {
            println!("sandbox-run {line}");
            let words = s.host(&format!("printf '%s\\0' {line}"));
            let words: Vec<_> = words.split_terminator('\0').collect();
            if ["start", "exec", "cp", "attach", "logs", "wait", "approve"].contains(&words[0])
                || ["stop box", "stop agent"].contains(&&*line)
            {
                assert!(scripts().iter().any(|(_, script)| script.contains(&line)), "no script has it");
            } else if words[0].starts_with('-') || words[0] == "learn" {
                try_run(net, &line, &words);
            } else {
                try_subcommand(net, &words);
            }
        }
    });
}

#[test]
fn every_profile_is_accepted() {
    each_caller(|s| {
        furnish(s);
        let manual: String = pages().into_iter().map(|(_, text)| text).collect();
        let blocks = manual.split("```").filter_map(|block| block.strip_prefix("toml\n"));
        let profiles: Vec<_> = blocks.filter(|block| !block.contains("can_read")).collect();
        assert!(profiles.len() > 4, "{profiles:#?}");
        for profile in profiles {
            println!("{profile}");
            s.profile("example", profile);
            s.runner("explain -p example").env("API_KEY", "dummy").run().succeeds();
        }
    });
}

fn words(text: &str) -> impl Iterator<Item = &str> {
    text.split(|c: char| !c.is_alphanumeric() && !"-_.".contains(c))
}

#[track_caller]
fn assert_names<'a>(text: &str, names: impl IntoIterator<Item = &'a str>) {
    let (named, missing): (Vec<_>, Vec<_>) =
        names.into_iter().partition(|name| spans(text).flat_map(words).any(|word| word == *name));
    assert!(!named.is_empty() && missing.is_empty(), "the manual lacks {missing:?}");
}

#[test]
fn every_flag_and_subcommand_is_described() {
    each_caller(|s| {
        let (running, manual) =
            (page("docs/running.md"), pages().into_iter().map(|(_, text)| text).collect::<String>());
        let mut pending = vec![String::new()];
        while let Some(command) = pending.pop() {
            let help = s.runner(&format!("{command} --help")).run().succeeds().stdout.clone();
            let flags = words(&help).filter(|word| word.starts_with("--") && word.len() > 2);
            assert_names(if command.is_empty() { &running } else { &manual }, flags);
            for (name, _) in listed_subcommands(&help) {
                assert_names(&running, [name]);
                pending.extend((name != "help").then(|| format!("{command} {name}")));
            }
        }
    });
}

/// The dotted keys of a table. Those of a table in a list stand alone.
fn keys(schema: &Value, table: &Value, prefix: &str) -> Vec<String> {
    let target = |value: &Value| schema.pointer(value["$ref"].as_str()?.strip_prefix('#')?);
    let mut found = Vec::new();
    for (name, value) in table["properties"].as_object().into_iter().flatten() {
        let below = target(value).map_or(Vec::new(), |table| keys(schema, table, &format!("{name}.")));
        found.extend(if below.is_empty() { vec![format!("{prefix}{name}")] } else { below });
        found.extend(target(&value["items"]).map_or(Vec::new(), |table| keys(schema, table, "")));
    }
    found
}

#[test]
fn every_profile_key_is_described() {
    each_caller(|s| {
        let schema = s.json("profile schema");
        let keys = keys(&schema, &schema, "");
        assert!(["watch", "paths.read", "plain_http"].iter().all(|key| keys.contains(&key.to_string())));
        assert_names(&page("docs/profiles.md"), keys.iter().map(String::as_str));
    });
}

#[test]
fn every_link_and_cited_test_exists_and_the_readme_lists_every_page() {
    let anchor = |heading: &str| {
        let heading = heading.trim_start_matches('#').trim().to_lowercase().replace(' ', "-");
        heading.replace(|c: char| !c.is_alphanumeric() && !"-_".contains(c), "")
    };
    let readme = page("README.md");
    for (path, text) in [pages(), pages_in("docs/guides")].concat() {
        let name = path.strip_prefix(ROOT).unwrap().to_str().unwrap();
        assert!(name == "README.md" || readme.contains(&format!("]({name}) |")), "{name} is not listed");
        let links = text.split("](").skip(1).map(|rest| rest.split_once(')').unwrap().0);
        for link in links.filter(|link| !link.contains("://")) {
            let (file, section) = link.split_once('#').unwrap_or((link, ""));
            let target = if file.is_empty() { path.clone() } else { path.with_file_name(file) };
            let is_heading = |line: &str| line.starts_with('#') && anchor(line) == section;
            let is_live = target.exists() && (section.is_empty() || page(target).lines().any(is_heading));
            assert!(is_live, "{name}: {link}");
        }
    }
    for (module, test) in spans(&page("docs/security.md")).filter_map(|span| span.split_once("::")) {
        let file = match test.split_once("::") {
            Some((below, _)) => format!("tests/{module}/{below}.rs"),
            None => format!("tests/sandbox/{module}.rs"),
        };
        let name = test.rsplit("::").next().unwrap();
        assert!(page(file).contains(&format!("fn {name}()")), "{test}");
    }
}
