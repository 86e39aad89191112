//! `explain`, `doctor`, `profile`, `completions` and `--help`.

use crate::support::*;

const BUILT_IN: [&str; 5] = ["base", "dev", "fleet", "ci", "review"];

#[test]
fn explain_lists_each_path_with_its_access_and_source() {
    each_caller(|s| {
        for dir in ["~/out", "~/docs", "vault"] {
            s.mkdir(dir);
        }
        s.profile("mine", "paths.read = ['~/docs', '~/absent']");
        let plan = s.json("explain --json -p mine --grant ~/out --hide vault --net host");
        assert_eq!(plan["working_dir"]["path"], s.path("."));
        assert_eq!(plan["network"]["mode"], "host");
        for (path, access, source) in [
            ("~/out", "write", "--grant"),
            ("~/docs", "read", "mine"),
            ("vault", "hidden", "--hide"),
            ("/usr", "read", "base"),
        ] {
            let entry = entry(&plan["paths"], "path", &s.path(path));
            assert_eq!(entry["access"], access, "{entry}");
            assert!(entry["source"].to_string().contains(source), "{entry}");
        }
        assert_eq!(entry(&plan["paths"], "path", &s.path("~"))["access"], "private");
        let skipped = entry(&plan["skipped"], "path", &s.path("~/absent"));
        assert!(skipped["source"].to_string().contains("mine"), "{skipped}");
    });
}

#[test]
fn explain_agrees_with_the_kernel_about_a_path() {
    each_caller(|s| {
        s.repository(".");
        for file in ["token", "~/docs/file", "../other/file"] {
            s.write(file, "");
        }
        s.host("ln -s ../other/file link");
        let flags = "--hide token --grant-ro ~/docs --protect .git/config";
        let observe = "if test -w $0; then echo write; elif test -r $0; then echo read
                       elif test -e $0; then echo hidden; else echo none; fi";
        for (path, access) in [
            ("README", "write"),
            (".git/config", "read"),
            ("~/docs/file", "read"),
            ("token", "hidden"),
            ("../other/file", "none"),
            ("link", "none"),
        ] {
            s.sh(flags, observe).arg(s.path(path)).run().prints(access);
            let answer = s.json(&format!("explain --json {flags} {path}"));
            assert_eq!(answer["access"], access, "{answer}");
        }
    });
}

#[test]
fn explain_names_the_flag_that_changes_a_paths_access() {
    each_caller(|s| {
        s.repository(".");
        s.write("token", "");
        s.mkdir("../other");
        for (rest, flag) in
            [(".git/config", "--unprotect"), ("--hide token token", "--unhide"), ("../other", "--grant")]
        {
            let answer = s.json(&format!("explain --json {rest}"));
            let remedy = answer["remedy"].as_str().unwrap();
            assert!(remedy.contains(flag), "{answer}");
            s.runner(&format!("explain {rest}")).run().succeeds().shows(remedy);
        }
    });
}

#[test]
fn explain_shows_the_names_of_inherited_variables_but_not_their_values() {
    each_caller(|s| {
        for flags in ["explain -e API_TOKEN", "explain --json -e API_TOKEN"] {
            s.runner(flags)
                .env("API_TOKEN", "hunter2")
                .run()
                .succeeds()
                .shows("API_TOKEN")
                .never_shows("hunter2");
        }
    });
}

#[test]
fn explain_changes_nothing() {
    each_caller(|s| {
        let before = s.host("find ~");
        s.runner("explain -p fleet").run().succeeds().shows("projects/app");
        assert_eq!(s.host("find ~"), before);
    });
}

#[test]
fn explain_refuses_what_a_run_would() {
    each_caller(|s| {
        s.runner("explain --grant absent").run().is_refused(&["absent"]);
        s.runner("explain --json --cwd /").run().is_refused(&["--grant"]);
    });
}

#[test]
fn doctor_reports_the_kernels_landlock_abi() {
    each_caller(|s| {
        // landlock_create_ruleset(NULL, 0, LANDLOCK_CREATE_RULESET_VERSION)
        let ask = "print syscall(444, 0, 0, 1)";
        let abi = s.landlock_abi().to_string();
        s.bare_perl(ask).run().prints(&abi);
        if let Ok(expected) = std::env::var("SANDBOX_RUN_TEST_ABI") {
            assert_eq!(abi, expected);
        }
        s.runner("doctor").run().succeeds().shows("Landlock");
    });
}

#[test]
fn a_host_without_user_namespaces_is_refused_and_doctor_names_the_cause() {
    each_caller(|s| {
        // The limit belongs to the new user namespace, so the host's is untouched.
        let restricted = |args| {
            let script = format!("echo 0 > /proc/sys/user/max_user_namespaces; $RUNNER {args}");
            s.bare("unshare").args(["--map-root-user", "sh", "-ec", &script]).run()
        };
        restricted("-- echo started").is_refused(&["max_user_namespaces"]);
        assert!(!restricted("doctor").shows("max_user_namespaces").status.success());
    });
}

#[test]
fn profile_list_names_the_built_in_profiles_and_the_users() {
    each_caller(|s| {
        s.profile("mine", "");
        let outcome = s.runner("profile list").run();
        outcome.succeeds().shows("mine");
        for file in std::fs::read_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/profiles")).unwrap() {
            let path = file.unwrap().path();
            let name = path.file_stem().unwrap().to_str();
            assert!(outcome.stdout.lines().any(|row| row.split_whitespace().next() == name), "{name:?}");
        }
    });
}

#[test]
fn what_profile_show_prints_is_a_profile_with_the_same_effect() {
    each_caller(|s| {
        for name in BUILT_IN {
            s.host(&format!("$RUNNER profile show {name} > ~/copy.toml"));
            let effect = |profile| {
                s.sh(&format!("-p {profile}"), "env | cut -d= -f1; ls -A ~; test -w .; echo $?").run()
            };
            effect("~/copy.toml").prints(&effect(name).stdout);
        }
        s.runner("profile show absent").run().is_refused(&["absent"]);
    });
}

#[test]
fn the_schema_describes_the_keys_and_allows_no_others() {
    each_caller(|s| {
        let schema = s.json("profile schema");
        assert_eq!(schema["additionalProperties"], false);
        for key in ["extends", "working_dir", "paths", "home", "env", "network"] {
            assert!(schema["properties"][key].is_object(), "{key}");
        }
    });
}

#[test]
fn completions_cover_the_flags() {
    each_caller(|s| {
        for shell in ["bash", "zsh", "fish"] {
            s.runner(&format!("completions {shell}")).run().succeeds().shows("grant-ro");
        }
        s.bare_sh("$RUNNER completions bash | bash -n").run().succeeds().is_quiet();
        s.runner("completions no-such-shell").run().is_refused(&["no-such-shell"]);
    });
}

#[test]
fn help_has_examples_and_version_has_the_number() {
    each_caller(|s| {
        s.runner("--help").run().succeeds().shows("Examples").shows("--grant").is_quiet();
        s.runner("--version").run().prints(concat!("sandbox-run ", env!("CARGO_PKG_VERSION")));
    });
}

#[test]
fn short_help_names_every_subcommand_and_only_the_common_options() {
    each_caller(|s| {
        let (short, full) = (s.runner("-h").run(), s.runner("--help").run());
        short.succeeds().shows("--cow").never_shows("--keep-fd");
        assert!(short.stdout.lines().count() <= 42, "{}", short.stdout);
        for (name, _) in listed_subcommands(&full.stdout) {
            short.shows(name);
        }
        assert_eq!(s.runner("").run().exits(125).stderr, short.stdout);
        s.runner("start -h").run().succeeds().shows("--idle").shows("--cow").never_shows("--keep-fd");
        s.runner("check -h").run().succeeds().shows("--cannot-read").never_shows("--keep-fd");
        for line in ["--help", "help", "start --help", "help start"] {
            s.runner(line).run().succeeds().shows("--keep-fd");
        }
    });
}

#[test]
fn help_puts_every_subcommand_and_every_option_of_a_run_under_a_task() {
    each_caller(|s| {
        let text = |line| s.runner(line).run().succeeds().stdout.clone();
        let (help, man_page) = (text("--help"), text("manual"));
        // The man page has clap's own list.
        let mut all: Vec<_> = man_page
            .lines()
            .filter_map(|line| line.strip_prefix(r"sandbox\-run\-")?.strip_suffix("(1)"))
            .collect();
        let mut listed: Vec<_> = listed_subcommands(&help).into_iter().map(|(name, _)| name).collect();
        all.sort_unstable();
        listed.sort_unstable();
        assert_eq!(listed, all);
        let without_task = help.split("\n\n").find(|part| part.starts_with("Options:")).unwrap();
        let flags: Vec<_> = without_task.split_whitespace().filter(|word| word.starts_with("--")).collect();
        assert_eq!(flags, ["--verbose", "--quiet", "--json-errors", "--help", "--version"]);
    });
}

#[test]
fn help_fits_a_terminal_of_80_columns() {
    each_caller(|s| {
        for line in ["-h", "--help", "check --help", "apply --help"] {
            let help = s.runner(line).env("COLUMNS", "80").run().succeeds().stdout.clone();
            assert!(help.lines().all(|line| line.len() <= 80), "{help}");
        }
    });
}

/// The names and descriptions in the text of `--help`.
pub fn listed_subcommands(help: &str) -> Vec<(&str, &str)> {
    let is_list = |part: &&str| part.starts_with("Subcommands to ") || part.starts_with("Commands:");
    let lines = help.split("\n\n").filter(is_list).flat_map(|list| list.lines().skip(1));
    lines.filter_map(|line| line.trim().split_once(' ')).collect()
}

#[test]
fn each_subcommands_help_starts_with_its_line_in_the_list() {
    each_caller(|s| {
        let help = s.runner("--help").run().stdout;
        let entries = listed_subcommands(&help);
        assert!(entries.len() > 25, "{help}");
        for (name, description) in entries.into_iter().filter(|(name, _)| *name != "help") {
            let own = s.runner(&format!("{name} -h")).run().stdout;
            assert_eq!(own.lines().next(), Some(description.trim()));
        }
    });
}

#[test]
fn a_mistyped_subcommand_gets_the_right_one() {
    each_caller(|s| {
        s.runner("aplly try").run().is_refused(&["did you mean the subcommand 'apply'?"]);
        s.runner("make").run().is_refused(&["put --"]).never_shows("did you mean");
    });
}

#[test]
fn each_man_page_that_the_first_refers_to_is_written() {
    each_caller(|s| {
        s.runner("manual --into .").run().succeeds();
        let first = s.read("sandbox-run.1").replace(r"\-", "-");
        let pages: Vec<_> = first.lines().filter_map(|line| line.strip_suffix("(1)")).collect();
        assert!(pages.contains(&"sandbox-run-exec"), "{pages:?}");
        for page in pages {
            assert!(s.exists(&format!("{page}.1")), "{page}");
        }
        assert!(s.read("sandbox-run-exec.1").contains("timeout"));
    });
}

#[test]
fn a_command_without_its_dashes_gets_a_tip() {
    each_caller(|s| {
        for line in ["make test", "-p ci make", "start make", "exec box make"] {
            s.runner(line).run().is_refused(&["put -- before it: -- make"]);
        }
        for line in ["ps make", "--make", "profile make"] {
            s.runner(line).run().is_refused(&["make"]).never_shows("put --");
        }
    });
}

#[test]
fn a_command_may_have_the_name_of_a_subcommand() {
    each_caller(|s| {
        s.runner("-- doctor").run().exits(127).says("doctor");
        s.runner("-q -p ci -- doctor").run().exits(127).says("doctor");
    });
}

#[test]
fn quiet_works_before_a_subcommand_as_it_does_after() {
    each_caller(|s| {
        s.profile("mine", "home.netrc_hosts = ['absent.test']");
        s.runner("explain -p mine").run().succeeds().says("absent.test");
        for line in ["-q explain -p mine", "--quiet explain -p mine", "explain -q -p mine"] {
            s.runner(line).run().succeeds().shows("mine").is_quiet();
        }
        for line in ["-q ps --json", "-q runs", "-q profile list", "-v completions bash"] {
            s.runner(line).run().succeeds();
        }
    });
}

#[test]
fn a_flag_of_a_run_is_refused_before_a_subcommand() {
    each_caller(|s| {
        s.runner("-p ci explain").run().is_refused(&["--profile", "explain"]);
        s.runner("-q --grant . check").run().is_refused(&["--grant", "check"]);
        s.runner("explain -p ci").run().succeeds();
    });
}

#[test]
fn output_that_cannot_be_written_is_an_error_and_no_panic() {
    each_caller(|s| {
        for args in ["explain", "doctor --json", "profile schema", "completions bash"] {
            s.bare_sh(&format!("$RUNNER {args} > /dev/full")).run().is_refused(&["No space left"]);
        }
    });
}
