//! What sub-agents inherit of a live grant that overlaps an approval or a home entry.

use crate::asking::Team;
use crate::support::*;

#[test]
fn a_key_store_that_was_approved_outlasts_a_wider_grant_and_reaches_no_sibling_by_it() {
    each_caller(|s| {
        for is_there_at_launch in [true, false] {
            s.host("rm -rf ~/.local; mkdir -p ~/.local/share; echo text > ~/.local/share/plain");
            let make = || s.write("~/.local/share/keyrings/token", "hunter2");
            is_there_at_launch.then(make);
            let (team, read) = (Team::new(s, ""), "cd ~/.local/share; cat plain keyrings/token");
            make();
            team.hire("team", "asker", "");
            team.hire("team", "sibling", "");
            team.give_by_name("asker", "--grant-ro", "~/.local/share/keyrings");
            team.host("grant team ~/.local/share --ro").succeeds();
            team.host("grant team ~/.local/share/keyrings --ro").is_refused(&["to team: the run hides"]);
            team.hire("team", "later", "");
            team.hire("team", "named", "--grant-ro ~/.local/share/keyrings");
            for holder in ["team", "asker", "named"] {
                team.sh(holder, read).shows("hunter2");
            }
            for other in ["sibling", "later"] {
                team.sh(other, read).shows("text").never_shows("hunter2");
            }
            team.top.top.finish().succeeds();
        }
    });
}

#[test]
fn a_wider_grant_shows_no_sibling_the_login_that_was_approved_for_another() {
    each_caller(|s| {
        s.write("~/.local/share/plain", "text");
        s.write("~/.local/share/opencode/auth.json", "hunter2");
        let (team, read) = (Team::new(s, ""), "cd ~/.local/share; cat plain opencode/auth.json");
        team.hire("team", "asker", "");
        team.hire("team", "sibling", "");
        team.give_by_name("asker", "--grant-ro", "~/.local/share/opencode");
        team.host("grant team ~/.local/share --ro").succeeds();
        team.hire("team", "later", "-p ci");
        for holder in ["team", "asker"] {
            team.sh(holder, read).shows("hunter2");
        }
        for other in ["sibling", "later"] {
            team.sh(other, read).shows("text").never_shows("hunter2");
        }
    });
}

#[test]
fn a_read_only_grant_in_a_writable_home_entry_neither_gives_nor_takes_write_access() {
    each_caller(|s| {
        s.write("~/.tool/docs/file", "text");
        s.profile("tool", "extends = ['dev']\nhome.write = ['.tool']");
        for granted in ["~/.tool/docs", "~/.tool"] {
            let team = Team::new(s, "-p tool");
            team.hire("team", "running", "-p ci");
            team.host(&format!("grant team {granted} --ro")).succeeds();
            team.hire("team", "later", "-p ci");
            team.hire("team", "copy", "");
            team.hire("team", "same", "-p tool");
            team.hire("same", "below", "-p ci");
            team.hire("team", "narrowed", "--home-ro .tool");
            let script = "cd ~/.tool/docs; cat file; touch new";
            for writer in ["team", "copy", "same"] {
                team.sh(writer, script).prints("text");
            }
            for reader in ["running", "later", "below", "narrowed"] {
                team.sh(reader, script).fails_with(EROFS).shows("text");
            }
            team.top.top.finish().succeeds();
        }
    });
}

#[test]
fn a_read_only_grant_of_a_protected_path_in_an_approved_one_takes_nothing_from_later_subagents() {
    each_caller(|s| {
        s.write("~/w/sub/conf/local/file", "");
        let lists = "paths.protect = ['~/w/sub/conf']\npaths.unprotect = ['~/w/sub/conf/local']";
        s.profile("careful", format!("extends = ['dev']\n{lists}"));
        let team = Team::new(s, "-p careful");
        team.hire("team", "asker", "");
        team.ask("asker", "--grant ~/w/sub");
        team.approve(&s.path("~/w/sub"));
        team.host("grant team ~/w").succeeds();
        team.host("grant team ~/w/sub/conf --ro").succeeds();
        team.hire("team", "later", "");
        team.sh("later", "touch ~/w/sub/conf/local/new").succeeds();
        team.sh("later", "touch ~/w/sub/conf/new").fails_with(EROFS);
    });
}

#[test]
fn a_wider_grant_hides_from_siblings_what_a_pattern_finds_in_an_approved_directory() {
    each_caller(|s| {
        s.write("~/w/sub/plain", "text");
        s.profile("careful", "extends = ['dev']\npaths.hide = ['~/w/**/*.pem']");
        let (team, read) = (Team::new(s, "-p careful"), "cd ~/w/sub; cat plain new.pem");
        team.hire("team", "asker", "");
        team.hire("team", "sibling", "-p ci");
        team.ask("asker", "--grant ~/w/sub");
        team.approve(&s.path("~/w/sub"));
        s.write("~/w/sub/new.pem", "hunter2");
        team.host("grant team ~/w").succeeds();
        team.hire("team", "later", "-p ci");
        for (name, flags) in [("reader", "--ro"), ("writer", "")] {
            team.host(&format!("grant team ~/w/sub {flags}")).succeeds();
            team.hire("team", name, "-p ci");
        }
        for holder in ["team", "asker"] {
            team.sh(holder, read).shows("hunter2");
        }
        for other in ["sibling", "later", "reader", "writer"] {
            team.sh(other, read).shows("text").never_shows("hunter2");
        }
    });
}

#[test]
fn a_read_only_grant_in_a_writable_one_gives_a_narrowed_subagent_no_write_access() {
    each_caller(|s| {
        s.mkdir("~/w/docs");
        let team = Team::new(s, "--grant ~/w");
        team.host("grant team ~/w/docs --ro").succeeds();
        team.sh("team", "sandbox-run -p ci -- touch ~/w/docs/new").succeeds();
        team.sh("team", "sandbox-run --grant-ro ~/w -- touch ~/w/docs/new").fails_with(EROFS);
    });
}

#[test]
fn a_key_store_in_a_writable_grant_is_approved_for_reading_alone() {
    each_caller(|s| {
        s.write("~/.local/share/keyrings/token", "hunter2");
        s.mkdir("~/.local/share/keyrings/open");
        let team = Team::new(s, "--grant ~/.local/share --unhide ~/.local/share/keyrings/open");
        team.give_by_name("team", "--grant-ro", "~/.local/share/keyrings");
        team.hire("team", "later", "");
        for run in ["team", "later"] {
            team.sh(run, "cd ~/.local/share/keyrings; cat token; touch new")
                .fails_with(EROFS)
                .shows("hunter2");
            team.sh(run, "touch ~/.local/share/keyrings/open/new").succeeds();
        }
    });
}

#[test]
fn an_exception_in_an_approved_key_store_is_narrowed_with_the_grant_around_it() {
    for wider in ["--grant ~/.local/share", "--home-rw .local/share"] {
        each_caller(|s| {
            s.mkdir("~/.local/share/keyrings/open");
            let team = Team::new(s, &format!("{wider} --unhide ~/.local/share/keyrings/open"));
            team.give_by_name("team", "--grant-ro", "~/.local/share/keyrings");
            let touch = "touch ~/.local/share/keyrings/open/new";
            for launcher in ["sandbox-run", "sandbox-run -- sandbox-run"] {
                team.sh("team", &format!("{launcher} -- {touch}")).succeeds();
                for narrowed in ["~/.local/share", "~/.local/share/keyrings"] {
                    team.sh("team", &format!("{launcher} --grant-ro {narrowed} -- {touch}"))
                        .fails_with(EROFS);
                }
            }
        });
    }
}

#[test]
fn a_running_subagent_gets_the_exception_that_its_parent_had_as_a_home_entry() {
    each_caller(|s| {
        s.write("~/data/keys/public/key", "text");
        let team = Team::new(s, "--home-ro data/keys/public --hide ~/data/keys --unhide ~/data/keys/public");
        team.hire("team", "child", "-p ci");
        team.host("grant team ~/data").succeeds();
        team.sh("child", "cd ~/data/keys/public; cat key; touch new").fails_with(EROFS).shows("text");
    });
}

#[test]
fn files_of_a_key_store_in_a_wider_grant_are_approved_one_by_one() {
    each_caller(|s| {
        for name in ["first", "inner/second", "third"] {
            s.write(&format!("~/.local/share/keyrings/{name}"), name);
        }
        let team = Team::new(s, "--grant-ro ~/.local/share");
        team.hire("team", "asker", "");
        team.hire("team", "sibling", "");
        for name in ["first", "inner/second"] {
            team.give_by_name("asker", "--grant-ro", &format!("~/.local/share/keyrings/{name}"));
        }
        team.hire("team", "later", "");
        team.hire("asker", "heir", "");
        let read = "cd ~/.local/share; cat keyrings/first keyrings/inner/second keyrings/third";
        for holder in ["team", "asker", "heir"] {
            assert_eq!(team.sh(holder, read).fails_with(ENOENT).stdout, "firstinner/second");
        }
        for other in ["sibling", "later"] {
            assert_eq!(team.sh(other, read).fails_with("keyrings/first").stdout, "");
        }
    });
}

#[test]
fn a_fenced_subagent_keeps_a_home_entry_that_was_granted_read_only() {
    each_caller(|s| {
        s.mkdir("~/config/tool");
        let team = Team::new(s, "--grant ~/config --home-rw config/tool");
        team.host("grant team ~/config/tool --ro").succeeds();
        team.sh("team", "sandbox-run --fence . -- touch ~/config/tool/new").succeeds();
        team.sh("team", "sandbox-run --fence . -p ci -- touch ~/config/tool/new").fails_with(ENOENT);
    });
}

#[test]
fn a_read_only_grant_revives_no_write_access_that_a_siblings_profile_was_refused() {
    each_caller(|s| {
        s.write("~/p/data/sub/file", "text");
        for (listed, granted) in [("~/p/data", "~/p"), ("~/p/data/sub", "~/p/data")] {
            let (team, script) = (Team::new(s, ""), "cd ~/p/data/sub && cat file && touch new");
            team.hire("team", "asker", "");
            team.ask("asker", "--grant ~/p/data");
            team.approve(&s.path("~/p/data"));
            let eager = "-p ./eager.toml";
            s.write("eager.toml", format!("extends = ['ci']\npaths.write = ['{listed}']"));
            team.hire("team", "sibling", eager);
            team.sh("sibling", script).never_shows("text");
            team.host(&format!("grant team {granted} --ro")).succeeds();
            team.hire("team", "later", eager);
            team.sh("asker", script).prints("text");
            for reader in ["sibling", "later"] {
                team.sh(reader, script).fails_with(EROFS).shows("text");
            }
            team.host(&format!("grant team {granted}")).succeeds();
            team.sh("sibling", script).prints("text");
            team.top.top.finish().succeeds();
        }
    });
}

#[test]
fn a_read_only_grant_in_a_home_entry_is_narrowed_with_it_once_that_is_granted_too() {
    each_caller(|s| {
        s.mkdir("~/.tool/docs");
        let (team, touch) = (Team::new(s, "--home-rw .tool"), "touch ~/.tool/docs/new");
        for grant in ["~/.tool/docs --ro", "~/.tool/docs --ro", "~/.tool"] {
            team.host(&format!("grant team {grant}")).succeeds();
        }
        team.sh("team", &format!("sandbox-run -- {touch}")).succeeds();
        for narrowed in ["--grant-ro ~/.tool", "--inherit-grants read"] {
            team.sh("team", &format!("sandbox-run {narrowed} -- {touch}")).fails_with(EROFS);
        }
    });
}

#[test]
fn a_key_store_that_is_approved_for_one_subagent_keeps_its_exception_for_the_others() {
    each_caller(|s| {
        s.write("~/.local/share/keyrings/token", "hunter2");
        s.write("~/.local/share/keyrings/open/file", "text");
        let team = Team::new(s, "--grant ~/.local/share --unhide ~/.local/share/keyrings/open");
        team.hire("team", "asker", "");
        team.give_by_name("asker", "--grant-ro", "~/.local/share/keyrings");
        team.hire("team", "later", "");
        team.hire("team", "narrowed", "--grant-ro ~/.local/share");
        let script = "cd ~/.local/share/keyrings; cat token open/file; touch open/new";
        team.sh("asker", script).succeeds().shows("hunter2");
        team.sh("later", script).succeeds().shows("text").never_shows("hunter2");
        team.sh("narrowed", script).fails_with(EROFS).shows("text").never_shows("hunter2");
    });
}

#[test]
fn a_read_only_grant_in_or_of_a_key_stores_exception_changes_nothing_for_subagents() {
    for wider in ["--grant ~/.local/share", "--home-rw .local/share"] {
        each_caller(|s| {
            s.mkdir("~/.local/share/keyrings/open/sub");
            let team = Team::new(s, &format!("{wider} --unhide ~/.local/share/keyrings/open"));
            team.give_by_name("team", "--grant-ro", "~/.local/share/keyrings");
            let touch = "touch ~/.local/share/keyrings/open/sub/new";
            for granted in ["open/sub", "open"] {
                team.host(&format!("grant team ~/.local/share/keyrings/{granted} --ro")).succeeds();
                team.sh("team", &format!("sandbox-run -- {touch}")).succeeds();
                team.sh("team", &format!("sandbox-run --grant-ro ~/.local/share -- {touch}"))
                    .fails_with(EROFS);
            }
        });
    }
}

#[test]
fn a_running_subagent_gets_the_writable_exception_in_a_protected_directory() {
    each_caller(|s| {
        s.mkdir("~/data/conf/local");
        let team = Team::new(s, "--home-ro data --protect ~/data/conf --unprotect ~/data/conf/local");
        team.hire("team", "running", "");
        team.hire("team", "reader", "--inherit-grants read");
        team.host("grant team ~/data/conf").succeeds();
        team.hire("team", "later", "");
        for writer in ["team", "running", "later"] {
            team.sh(writer, "touch ~/data/conf/local/new").succeeds();
            team.sh(writer, "touch ~/data/conf/new").fails_with(EROFS);
        }
        team.sh("reader", "touch ~/data/conf/local/new").fails_with(EROFS);
    });
}

#[test]
fn a_profiles_entry_for_what_was_approved_for_another_stays_refused() {
    each_caller(|s| {
        s.write("~/p/data/file", "text");
        s.write("eager.toml", "extends = ['ci']\npaths.write = ['~/p/data']");
        let team = Team::new(s, "");
        team.hire("team", "asker", "");
        team.ask("asker", "--grant ~/p/data");
        team.approve(&s.path("~/p/data"));
        team.hire("team", "middle", "-p ./eager.toml");
        team.sh("team", "sandbox-run -p ci --cwd ~/p/data -- true")
            .is_refused(&["does not hold the working directory"]);
        team.hire("middle", "below", "");
        team.ask("below", "--grant ~/p");
        team.approve(&s.path("~/p"));
        team.sh("below", "cat ~/p/data/file && touch ~/p/data/new").prints("text");
        for flags in ["", "-p ci"] {
            team.sh("middle", &format!("sandbox-run {flags} -- cat ~/p/data/file")).fails_with(ENOENT);
        }
    });
}

#[test]
fn a_second_approval_gives_later_siblings_no_write_access() {
    each_caller(|s| {
        s.mkdir("~/p/data/sub");
        for second in ["~/p/data", "~/p/data/sub"] {
            let team = Team::new(s, "");
            team.hire("team", "asker", "");
            team.ask("asker", "--grant-ro ~/p/data");
            team.approve(&s.path("~/p/data"));
            team.host("grant team ~/p").succeeds();
            team.ask("asker", &format!("--grant {second}"));
            team.approve(&s.path(second));
            team.sh("asker", "touch ~/p/data/sub/new").succeeds();
            team.sh("team", "sandbox-run -- touch ~/p/data/sub/new").fails_with(EROFS);
            team.top.top.finish().succeeds();
        }
    });
}

#[test]
fn an_approval_takes_from_later_siblings_no_home_entry_that_lies_in_it() {
    each_caller(|s| {
        s.write("~/p/tool/file", "text");
        s.write("~/p/other", "hunter2");
        s.write("eager.toml", "extends = ['ci']\npaths.read = ['~/p']\nhome.write = ['p/tool']");
        let team = Team::new(s, "--home-rw p/tool");
        team.hire("team", "asker", "");
        team.ask("asker", "--grant-ro ~/p");
        team.approve(&s.path("~/p"));
        let script = "sh -c 'cat ~/p/other ~/p/tool/file; touch ~/p/tool/new'";
        team.sh("asker", script).succeeds().shows("hunter2");
        for flags in ["", "-p ./eager.toml"] {
            team.sh("team", &format!("sandbox-run {flags} -- {script}")).prints("text");
        }
    });
}
