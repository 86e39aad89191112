//! A sibling's supervisor runs in the parent's view. It takes nothing from what was approved for another.

use crate::asking::Team;
use crate::support::*;

/// Starts a team whose sub-agent `asker` has been approved each path with its flag.
fn team_with<'a>(s: &'a Scratch, flags: &str, approved: &[(&str, &str)]) -> Team<'a> {
    let team = Team::new(s, flags);
    team.hire("team", "asker", "");
    for (flag, path) in approved {
        team.give_by_name("asker", flag, path);
    }
    team
}

#[test]
fn a_flag_that_names_a_directory_around_an_approved_key_store_does_not_name_the_store() {
    each_caller(|s| {
        s.write("~/.local/share/plain", "text");
        s.write("~/.local/share/keyrings/token", "hunter2");
        let team = team_with(s, "", &[("--grant", "~/.local"), ("--grant", "~/.local/share/keyrings")]);
        let read = |flags| {
            team.sh(
                "team",
                &format!("sandbox-run {flags} -- sh -c 'cd ~/.local/share; cat plain keyrings/token'"),
            )
        };
        for flags in ["-p ci --grant ~/.local/share", "--grant-ro ~/.local/share", "--grant ~/.local"] {
            read(flags).shows("text").never_shows("hunter2");
        }
        read("--grant-ro ~/.local/share --grant-ro ~/.local/share/keyrings").prints("texthunter2");
    });
}

#[test]
fn a_profile_gets_no_copy_of_an_approved_file() {
    each_caller(|s| {
        s.write("~/.tool/login", "hunter2");
        s.write("~/.netrc", "machine example.test login me password hunter2\n");
        let team = team_with(s, "", &[("--grant", "~/.tool"), ("--grant-ro", "~/.netrc")]);
        team.sh("asker", "cat ~/.tool/login").prints("hunter2");
        team.sh("asker", "cat ~/.netrc").shows("hunter2");
        for entry in ["copy = ['.tool/login']", "write = ['.tool/login']", "netrc_hosts = ['example.test']"] {
            s.write("eager.toml", format!("extends = ['ci']\nhome.{entry}"));
            let script =
                "cat ~/.tool/login ~/.netrc; mkdir -p ~/.tool; echo changed > ~/.tool/login; echo ran";
            team.sh("team", &format!("sandbox-run -p ./eager.toml -- sh -c '{script}'"))
                .shows("ran")
                .never_shows("hunter2");
            assert_eq!(s.read("~/.tool/login"), "hunter2");
        }
        team.sh("team", "sandbox-run -p ci --home-rw .tool/login -- cat ~/.tool/login").prints("hunter2");
    });
}

#[test]
fn a_profile_gets_no_credential_from_an_approved_file() {
    each_caller(|s| {
        s.write("~/keys/token", "hunter2");
        s.write(
            "eager.toml",
            "extends = ['ci']\n[[credentials]]\nhost = 'example.test'\nfile = '~/keys/token'",
        );
        let team = team_with(s, "--allow-host example.test", &[("--grant-ro", "~/keys")]);
        let explain =
            |flags| team.sh("team", &format!("sandbox-run explain --net proxy -p ./eager.toml {flags}"));
        explain("").succeeds().shows("only for another sub-agent");
        explain("--grant-ro ~/keys")
            .succeeds()
            .shows("example.test")
            .never_shows("only for another sub-agent");
    });
}

#[test]
fn a_profile_makes_nothing_in_an_approved_directory() {
    for flag in ["--grant", "--grant-ro"] {
        each_caller(|s| {
            s.mkdir("~/.claude");
            s.write("logged.toml", "extends = ['ci']\naudit.file = '~/.claude/log'");
            let team = team_with(s, "", &[(flag, "~/.claude")]);
            team.sh("team", "sandbox-run -p claude -- true").succeeds();
            team.sh("team", "sandbox-run -p ./logged.toml -- true")
                .is_refused(&["only for another sub-agent"]);
            assert_eq!(s.host("ls -A ~/.claude"), "");
        });
    }
}

#[test]
fn an_approval_leaves_siblings_the_substitutes_that_their_parent_had() {
    each_caller(|s| {
        s.write("~/.gitconfig", "[user]\nname = me\n[github]\ntoken = hunter2\n");
        s.write(
            "~/.netrc",
            "machine a.test login me password shared\nmachine b.test login me password hunter2\n",
        );
        s.write("own.toml", "extends = ['dev']\nhome.netrc_hosts = ['a.test']");
        s.write("eager.toml", "extends = ['./own.toml']\nhome.netrc_hosts = ['b.test']");
        let team =
            team_with(s, "-p ./own.toml", &[("--grant-ro", "~/.gitconfig"), ("--grant-ro", "~/.netrc")]);
        let read = "cat ~/.gitconfig ~/.netrc";
        team.sh("asker", read).succeeds().shows("token = hunter2").shows("password hunter2");
        for flags in ["", "-p ./own.toml", "-p ./eager.toml", "-p fleet"] {
            let sibling = team.sh("team", &format!("sandbox-run {flags} -- {read}"));
            sibling.succeeds().shows("name = ").shows("shared").never_shows("hunter2");
        }
    });
}

#[test]
fn an_approval_of_netrc_changes_no_siblings_logins() {
    each_caller(|s| {
        s.write(
            "~/.netrc",
            ["a", "b", "c"].map(|it| format!("machine {it}.test login me password {it}-secret\n")).concat(),
        );
        for (name, machines) in [("own", "'a.test', 'b.test'"), ("less", "'a.test'"), ("other", "'c.test'")] {
            s.write(&format!("{name}.toml"), format!("extends = ['dev']\nhome.netrc_hosts = [{machines}]"));
        }
        let team = Team::new(s, "-p ./own.toml");
        team.hire("team", "middle", "");
        team.hire("middle", "asker", "");
        let siblings = [
            ("-p ./less.toml", "a-secret"),
            ("-p ./other.toml", ""),
            ("-p ./own.toml --credential a.test", "b-secret"),
        ];
        let check = || {
            for parent in ["team", "middle"] {
                for (flags, secrets) in siblings {
                    let script = format!(
                        "sandbox-run {flags} -- sh -c 'cat ~/.netrc && echo read' | grep -o '.-secret\\|read'"
                    );
                    team.sh(parent, &script).prints(format!("{secrets}\nread").trim_start());
                }
            }
        };
        check();
        team.give_by_name("asker", "--grant-ro", "~/.netrc");
        team.sh("asker", "cat ~/.netrc").shows("c-secret");
        check();
    });
}

#[test]
fn a_link_at_netrc_leads_no_profile_to_an_approved_file() {
    each_caller(|s| {
        s.write("~/keys/netrc", "machine a.test login me password hunter2\n");
        s.write("eager.toml", "extends = ['ci']\nhome.netrc_hosts = ['a.test']");
        let team = team_with(s, "", &[("--grant-ro", "~/keys")]);
        team.sh("team", "ln -s keys/netrc ~/.netrc").succeeds();
        let read = |flags| team.sh("team", &format!("sandbox-run -p ./eager.toml {flags} -- cat ~/.netrc"));
        read("").never_shows("hunter2");
        read("--grant-ro ~/keys").shows("hunter2");

        s.write("lent.toml", "extends = ['ci']\n[[credentials]]\nhost = 'a.test'");
        let explain =
            |flags| team.sh("team", &format!("sandbox-run explain --net proxy -p ./lent.toml {flags}"));
        explain("").succeeds().shows("only for another sub-agent");
        explain("--grant-ro ~/keys").succeeds().shows("a.test").never_shows("only for another sub-agent");
    });
}

#[test]
fn a_file_that_covers_the_parents_copy_is_neither_copied_nor_written_back() {
    for approved in ["~/.tool", "~/.tool/login"] {
        each_caller(|s| {
            s.write("~/.tool/login", "old");
            s.write("copy.toml", "extends = ['dev']\nhome.copy = ['.tool/login']");
            s.write("write.toml", "extends = ['dev']\nhome.write = ['.tool/login']");
            let team = team_with(s, "-p ./copy.toml", &[]);
            team.sh(
                "team",
                "sandbox-run -p ./write.toml -- sh -c 'printf new > ~/.tool/login'; cat ~/.tool/login",
            )
            .prints("new");
            team.hire("team", "early", "-p ./write.toml");
            // The same text as the early sibling's copy began with, so that it sees no change from outside.
            s.write("~/.tool/login", "new");
            team.give_by_name("asker", "--grant", approved);
            team.sh("early", "printf early > ~/.tool/login").succeeds();
            team.sh("team", "sandbox-run stop early; sandbox-run diff early").shows("+early");
            assert_eq!(
                (s.read("~/.tool/login").as_str(), s.host("ls -A ~/.tool").as_str()),
                ("new", "login\n")
            );

            team.sh("asker", "printf hunter2 > ~/.tool/login").succeeds();
            for flags in ["", "-p ./copy.toml", "-p ./write.toml"] {
                let script = "cat ~/.tool/login; mkdir -p ~/.tool; echo changed > ~/.tool/login; echo ran";
                team.sh("team", &format!("sandbox-run {flags} -- sh -c '{script}'"))
                    .shows("ran")
                    .never_shows("hunter2");
                assert_eq!(s.read("~/.tool/login"), "hunter2");
            }
        });
    }
}

#[test]
fn the_parents_own_flag_for_its_copy_does_not_hand_an_approval_on() {
    each_caller(|s| {
        s.write("~/.tool/login", "old");
        let team = team_with(s, "-p dev --home-rw .tool/login", &[]);
        team.sh("team", "sandbox-run -- cat ~/.tool/login").prints("old");
        team.give_by_name("asker", "--grant", "~/.tool");
        team.sh("asker", "printf hunter2 > ~/.tool/login").succeeds();
        let script = "cat ~/.tool/login; mkdir -p ~/.tool; echo changed > ~/.tool/login; echo ran";
        team.sh("team", &format!("sandbox-run -- sh -c '{script}'")).shows("ran").never_shows("hunter2");
        assert_eq!(s.read("~/.tool/login"), "hunter2");
    });
}

#[test]
fn a_sibling_that_waits_for_a_slot_during_an_approval_keeps_the_parents_substitute() {
    each_caller(|s| {
        s.write(
            "~/.netrc",
            "machine a.test login me password shared\nmachine b.test login me password hunter2\n",
        );
        s.write("own.toml", "extends = ['dev']\nhome.netrc_hosts = ['a.test']");
        let team = team_with(s, "-p ./own.toml --max-concurrent 2", &[]);
        team.hire("team", "other", "");
        let mut queued =
            team.command("team", "sandbox-run -vv -p fleet -- cat ~/.netrc 2>&1").in_background();
        queued.expect("waiting for a slot");
        team.give_by_name("asker", "--grant-ro", "~/.netrc");
        team.sh("team", "sandbox-run stop other").succeeds();
        queued.finish().succeeds().shows("password shared").never_shows("hunter2");
    });
}

#[test]
fn a_siblings_end_holds_nothing_back_from_an_approved_directory() {
    each_caller(|s| {
        let (logins, armed) = ("~/.local/share/opencode", "git config core.sshCommand dummy");
        let login = r#"{"https://corp.test":{"type":"wellknown"}}"#;
        s.write(&format!("{logins}/auth.json"), login);
        s.host("git init -q ~/work");
        s.write("own.toml", "extends = ['ci']\nhome.write = ['.local/share/opencode/']");
        let team = team_with(s, "-p dev", &[]);
        team.sh("team", &format!("mkdir -p {logins}; git init -q ~/work")).succeeds();
        let (flags, arm) =
            ("-p ./own.toml --grant ~/work", format!("git init -q ~/work/new; cd ~/work/new; {armed}"));
        team.hire("team", "control", flags);
        team.sh("control", &format!("{arm}; echo '{login}' > {logins}/auth.json")).succeeds();
        let held = format!("sandbox-run stop control; cat ~/work/new/.git/config {logins}/auth.json");
        team.sh("team", &held).succeeds().shows("{}").never_shows("= dummy");

        team.hire("team", "early", flags);
        team.give_by_name("asker", "--grant", logins);
        team.give_by_name("asker", "--grant", "~/work");
        s.host(&arm);
        team.sh("team", "sandbox-run stop early").succeeds().says("were not checked");
        assert_eq!(s.read(&format!("{logins}/auth.json")), login);
        assert!(s.read("~/work/new/.git/config").contains("= dummy"));
    });
}
