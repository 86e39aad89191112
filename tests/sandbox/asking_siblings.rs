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
fn an_approval_leaves_siblings_the_copies_and_substitutes_that_their_parent_had() {
    each_caller(|s| {
        s.write("~/.gitconfig", "[user]\nname = me\n[github]\ntoken = hunter2\n");
        s.write(
            "~/.netrc",
            "machine a.test login me password shared\nmachine b.test login me password hunter2\n",
        );
        s.write("~/.tool/login", "copied");
        s.write("own.toml", "extends = ['dev']\nhome.write = ['.tool/login']\nhome.netrc_hosts = ['a.test']");
        s.write("eager.toml", "extends = ['./own.toml']\nhome.netrc_hosts = ['b.test']");
        let approved = ["~/.gitconfig", "~/.netrc", "~/.tool"].map(|path| ("--grant-ro", path));
        let team = team_with(s, "-p ./own.toml", &approved);
        let read = "cat ~/.gitconfig ~/.netrc ~/.tool/login";
        team.sh("asker", read).succeeds().shows("token = hunter2").shows("password hunter2");
        for flags in ["", "-p ./own.toml", "-p ./eager.toml"] {
            let sibling = team.sh("team", &format!("sandbox-run {flags} -- {read}"));
            sibling.succeeds().shows("name = ").shows("shared").shows("copied").never_shows("hunter2");
        }
    });
}
