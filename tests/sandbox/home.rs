//! Home is private, and holds only what the policy lists.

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
