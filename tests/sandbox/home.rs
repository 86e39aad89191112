//! Home is private, and holds only what the policy lists.

use nix::sys::signal::Signal;

use crate::support::*;

#[test]
fn home_keeps_its_path_and_shows_none_of_the_hosts_files() {
    each_caller(|s| {
        s.write("~/.notes", "secret");
        s.sh("", "echo $HOME").run().prints(&s.path("~"));
        s.sh("", "cat ~/.notes").run().fails_with(ENOENT);
        s.sh("--home-ro .notes", "cat ~/.notes").run().prints("secret");
    });
}

#[test]
fn a_write_to_the_private_home_reaches_neither_the_host_nor_the_next_run() {
    each_caller(|s| {
        s.write("~/.bashrc", "host");
        s.sh("", "echo inside > ~/.bashrc && cat ~/.bashrc").run().prints("inside");
        assert_eq!(s.read("~/.bashrc"), "host");
        s.sh("", "cat ~/.bashrc").run().fails_with(ENOENT);
    });
}

#[test]
fn no_built_in_profile_shows_ssh_keys() {
    each_caller(|s| {
        s.write("~/.ssh/id_ed25519", "secret");
        let read = "cat ~/.ssh/id_ed25519";
        for profile in ["base", "dev", "fleet", "ci", "review"] {
            s.sh(&format!("-p {profile}"), read).run().fails_with(ENOENT);
        }
        s.sh("--home-ro .ssh", read).run().prints("secret");
    });
}

#[test]
fn key_stores_stay_hidden_when_all_of_home_is_granted() {
    each_caller(|s| {
        s.write("~/notes", "public");
        s.sh("--grant ~", "cat ~/notes").run().prints("public");
        for store in [".ssh", ".gnupg", ".aws"] {
            s.write(&format!("~/{store}/key"), "secret");
            let read = format!("cat ~/{store}/key");
            s.sh("--grant ~", &read).run().fails_with(EACCES);
            s.sh(&format!("--grant ~ --home-ro {store}"), &read).run().prints("secret");
        }
    });
}

#[test]
fn a_home_directory_is_writable_only_with_home_rw() {
    each_caller(|s| {
        s.mkdir("~/.config/tool");
        let save = "echo saved | tee ~/.config/tool/state";
        s.sh("--home-ro .config/tool", save).run().fails_with(EROFS);
        s.sh("--home-rw .config/tool", save).run().succeeds();
        assert_eq!(s.read("~/.config/tool/state"), "saved\n");
    });
}

#[test]
fn a_writable_home_file_can_be_saved_in_place_or_by_rename() {
    each_caller(|s| {
        for save in ["echo new > .tool.json", "echo new > .tmp && mv .tmp .tool.json"] {
            s.write("~/.tool.json", "old\n");
            s.sh("--home-rw .tool.json", &format!("cd && cat .tool.json && {save}")).run().prints("old");
            assert_eq!(s.read("~/.tool.json"), "new\n");
        }
    });
}

#[test]
fn a_linked_dotfile_is_readable_without_the_rest_of_its_directory() {
    each_caller(|s| {
        s.write("~/dotfiles/gitconfig", "[user]\nname = Linked\n");
        s.write("~/dotfiles/tokens", "secret");
        s.host("ln -s dotfiles/gitconfig ~/.gitconfig");
        s.sh("", "git config user.name").run().prints("Linked");
        s.sh("", "cat ~/dotfiles/tokens").run().fails_with(ENOENT);
    });
}

#[test]
fn fleet_shows_credentials_that_dev_does_not() {
    each_caller(|s| {
        for file in ["~/.netrc", "~/.config/gopass/config"] {
            s.write(file, "secret");
            s.sh("-p dev", &format!("cat {file}")).run().fails_with(ENOENT);
            s.sh("-p fleet", &format!("cat {file}")).run().prints("secret");
        }
    });
}

#[test]
fn the_runners_own_config_is_read_only_whatever_is_granted() {
    each_caller(|s| {
        s.profile("mine", "");
        let edit = "tee ~/.config/sandbox-run/profiles/mine.toml";
        s.sh("--grant ~", "touch ~/.config/other").run().succeeds();
        for flags in ["--grant ~", "--home-rw .config", "--grant ~ --unprotect ~"] {
            s.sh(flags, edit).run().fails_with(EROFS);
            s.sh(flags, "mv ~/.config ~/moved").run().fails_with(EBUSY);
        }
    });
}

#[test]
fn another_runs_state_is_unreadable_whatever_is_granted() {
    each_caller(|s| {
        let other = s.sh("", "echo secret > /tmp/.draft; echo ready; cat").start();
        let search = "grep -rhsx secret ~/.local/state; echo searched";
        assert_eq!(s.host(search), "secret\nsearched\n");
        for flags in ["--grant ~", "--home-ro .local/state", "--grant ~ --unhide ~"] {
            s.sh(flags, search).run().prints("searched");
        }
        other.finish().succeeds();
    });
}

const SAVE: &str = "cd; echo inside > .tmp; mv .tmp .tool.json";
const FIND_KEPT: &str = "find ~/.local/state/sandbox-run/kept -name .tool.json -exec cat {} +";

#[test]
fn a_home_file_is_written_back_through_its_link_with_its_mode() {
    each_caller(|s| {
        s.write("~/dotfiles/tool", "old\n");
        s.host("chmod 600 ~/dotfiles/tool && ln -s dotfiles/tool ~/.tool.json");
        s.sh("--home-rw .tool.json", SAVE).run().succeeds().is_quiet();
        let state =
            s.host("cd; readlink .tool.json; ls -A dotfiles; stat -c %a dotfiles/tool; cat .tool.json");
        assert_eq!(state, "dotfiles/tool\ntool\n600\ninside\n");
    });
}

#[test]
fn a_home_file_is_written_back_after_a_failure_and_left_alone_if_unchanged() {
    each_caller(|s| {
        s.write("~/.tool.json", "old\n");
        let run = s.sh("--home-rw .tool.json", "echo ready; cat").start();
        s.write("~/.tool.json", "host\n");
        run.finish().succeeds().is_quiet();
        assert_eq!(s.read("~/.tool.json"), "host\n");
        s.sh("--home-rw .tool.json", &format!("{SAVE}; exit 3")).run().exits(3);
        assert_eq!(s.read("~/.tool.json"), "inside\n");
    });
}

#[test]
fn a_home_file_that_both_sides_changed_is_kept_apart() {
    each_caller(|s| {
        s.write("~/.tool.json", "old\n");
        let run = s.sh("--home-rw .tool.json", &format!("{SAVE}; echo ready; cat")).start();
        s.write("~/.tool.json", "new\n");
        run.finish().warns_about(".tool.json").says("kept/");
        assert_eq!(s.read("~/.tool.json"), "new\n");
        assert_eq!(s.host(FIND_KEPT), "inside\n");
    });
}

#[test]
fn a_killed_runs_home_file_is_kept() {
    each_caller(|s| {
        s.write("~/.tool.json", "old\n");
        let run = s.sh("--home-rw .tool.json", &format!("{SAVE}; echo ready; cat")).start();
        run.signal(Signal::SIGKILL);
        run.finish().dies_by(libc::SIGKILL);
        assert!(eventually(|| s.launch("").stderr.contains("kept")));
        assert_eq!(s.read("~/.tool.json"), "old\n");
        assert_eq!(s.host(FIND_KEPT), "inside\n");
    });
}

#[test]
fn only_a_regular_file_is_written_back() {
    each_caller(|s| {
        s.write("~/.secret", "secret");
        s.write("~/.tool.json", "old\n");
        for replace in ["ln -s ~/.secret", "mkfifo", "mkdir", "true"] {
            let script = format!("cd; rm .tool.json && {replace} .tool.json && echo replaced");
            s.sh("--home-rw .tool.json", &script).run().shows("replaced");
            assert_eq!(s.host("cd; stat -c %F .tool.json; cat .tool.json"), "regular file\nold\n");
        }
    });
}

#[test]
fn a_granted_file_that_the_host_replaces_stays_readable() {
    each_caller(|s| {
        for flags in ["--home-ro .tool.json", "--home-rw .tool.json", "--grant-ro ~/.tool.json"] {
            s.write("~/.tool.json", "old\n");
            let run = s.sh(flags, "echo ready; read _; cat ~/.tool.json").start();
            s.host("cd; echo new > .tmp; mv .tmp .tool.json");
            run.finish().prints("ready\nold");
            assert_eq!(s.read("~/.tool.json"), "new\n");
        }
    });
}

#[test]
fn a_copied_file_is_seeded_once_for_each_project_and_never_written_back() {
    each_caller(|s| {
        s.mkdir("../other");
        s.write("~/.tool.json", "seed\n");
        s.profile("tool", "home.copy = ['.tool.json']");
        s.sh("-p tool", &format!("cat ~/.tool.json; {SAVE}")).run().prints("seed").is_quiet();
        assert_eq!(s.read("~/.tool.json"), "seed\n");
        s.write("~/.tool.json", "later\n");
        s.sh("-p tool", "cat ~/.tool.json").run().prints("inside");
        s.sh("-p tool --cwd ../other", "cat ~/.tool.json").run().prints("later");
    });
}

#[test]
fn a_copied_file_that_the_host_lacks_is_kept_between_runs() {
    each_caller(|s| {
        s.profile("tool", "home.copy = ['.tool.json']");
        s.sh("-p tool", SAVE).run().succeeds().is_quiet();
        s.sh("-p tool", "cat ~/.tool.json").run().prints("inside");
        assert!(!s.exists("~/.tool.json"));
    });
}

#[test]
fn a_writable_home_directory_with_a_final_slash_is_made_by_a_run() {
    each_caller(|s| {
        s.profile("tool", "home.write = ['.config/tool/', '.absent']");
        s.runner("explain -p tool").run().succeeds();
        assert!(!s.exists("~/.config/tool"));
        s.sh("-p tool", "echo saved > ~/.config/tool/state").run().succeeds();
        assert_eq!(s.read("~/.config/tool/state"), "saved\n");
        assert!(!s.exists("~/.absent"));
    });
}

#[test]
fn the_commands_name_adds_its_profile_and_no_other() {
    each_caller(|s| {
        s.write("~/.token", "secret");
        s.profile("keys", "home.read = ['.token']");
        s.profile("mine", "commands.reader = 'keys'");
        s.host("cp /bin/cat reader");
        s.runner("-p mine -- ./reader ~/.token").run().prints("secret");
        s.runner("-p mine -- cat ~/.token").run().fails_with(ENOENT);
        s.runner("explain -p mine -- reader").run().shows(".token");
    });
}
