//! `setup openclaw`: installs the plugin, and makes it the sandbox backend.

use std::fs;
use std::io::{self, Write};
use std::path::Path;

use serde_json::{Value, json};

use super::config_file::{ConfigFile, make_parent};
use super::edit::{Edit, Syntax};
use super::{Args, own_path, text_of};
use crate::adapters::openclaw::{Installation, read_config};
use crate::error::{Cannot, Result, error};
use crate::policy::places::Places;
use crate::text::show;

/// The plugin's id, and its backend's. `openclaw sandbox` loads a backend's plugin only if they are equal.
const ID: &str = "sandbox-run";
const PLUGIN_DIRECTORY: &str = "extensions/sandbox-run";

/// The Node client's sources, which OpenClaw runs as they are. So building this binary needs no Node.
const CLIENT_DIRECTORY: &str = "client";

macro_rules! embed {
    ($($name:literal),*; $($client:literal),*) => {
        &[
            $((concat!("client/", $client), include_str!(concat!("../../../clients/node/src/", $client))),)*
            $(($name, include_str!(concat!("../../../clients/openclaw/", $name))),)*
        ]
    };
}
const PLUGIN: &[(&str, &str)] = embed!(
    "backend.js",
    "briefing.js",
    "files.js",
    "index.js",
    "openclaw.plugin.json",
    "package.json",
    "runner.js",
    "sandbox.js",
    "sandboxes.js";
    "binary.ts",
    "errors.ts",
    "events.ts",
    "index.ts",
    "launch.ts",
    "output.ts",
    "process.ts",
    "profile.ts",
    "reports.ts",
    "runner.ts",
    "sandbox.ts",
    "work.ts"
);

pub fn run(args: &Args, places: &Places) -> Result<()> {
    let installation = Installation::find(places);
    let file = ConfigFile::open(&installation.config, Syntax::Json5, places)?;
    let config = if file.path.exists() { read_config(&file.path)? } else { json!({}) };
    let directory = installation.state.join(PLUGIN_DIRECTORY);
    let edits = edits(&config, &directory)?;
    if !args.remove {
        check_plugin_can_load(&config, &file.path)?;
        // Before anything is installed.
        file.with(&edits)?;
    }
    // The plugin comes first and goes last: OpenClaw refuses a config that names a missing one.
    let is_installed = !args.print && !args.remove && install(&directory)?;
    let has_changed = args.carry_out(&file, &edits)?;
    if !args.remove {
        warn_of_what_stays_outside(&config);
    } else if !args.print {
        uninstall(&directory).cannot(format_args!("remove {}", show(&directory)))?;
    }
    if is_installed || has_changed {
        tracing::info!("restart the gateway for it to take effect");
    }
    Ok(())
}

fn edits(config: &Value, directory: &Path) -> Result<Vec<Edit>> {
    let set = |path: &[&'static str], value: Value| Edit::Set { path: path.to_vec(), value };
    let mut edits = vec![
        set(&["plugins", "entries", ID, "enabled"], true.into()),
        set(&["plugins", "entries", ID, "config", "command"], own_path()?.into()),
        Edit::Item {
            path: vec!["plugins", "load", "paths"],
            value: text_of(directory.to_owned())?.into(),
            is_ours: |item| item.as_str().is_some_and(|path| Path::new(path).ends_with(PLUGIN_DIRECTORY)),
        },
        set(&["agents", "defaults", "sandbox", "backend"], ID.into()),
    ];
    // An empty list allows every plugin, so ours must neither be the first in it nor leave it empty.
    if config["plugins"]["allow"].as_array().is_some_and(|allowed| allowed.iter().any(|id| id != ID)) {
        edits.push(Edit::Item {
            path: vec!["plugins", "allow"],
            value: ID.into(),
            is_ours: |item| item == ID,
        });
    }
    // Without this OpenClaw lets no plugin add to a prompt, and sub-agents are not told how to ask.
    if config["plugins"]["entries"][ID]["hooks"]["allowConversationAccess"] != false {
        edits.push(set(&["plugins", "entries", ID, "hooks", "allowConversationAccess"], true.into()));
    }
    let sandbox = &config["agents"]["defaults"]["sandbox"];
    let was_off = sandbox["mode"].is_null() || sandbox["mode"] == "off";
    let was_container =
        !was_off && [Value::Null, "docker".into(), "podman".into()].contains(&sandbox["backend"]);
    // Sessions that had the host keep their workspace. Those that had a container gain nothing, not even a network.
    for (key, current, value, is_wanted) in [
        (&["mode"][..], &sandbox["mode"], "non-main", was_off),
        (&["scope"], &sandbox["scope"], "session", was_off && sandbox["scope"].is_null()),
        (
            &["workspaceAccess"],
            &sandbox["workspaceAccess"],
            "rw",
            was_off && sandbox["workspaceAccess"].is_null(),
        ),
        (
            &["docker", "network"],
            &sandbox["docker"]["network"],
            "none",
            was_container && sandbox["docker"]["network"].is_null(),
        ),
    ] {
        // A value that is there already may be from an earlier `setup`, and `--remove` needs its edit.
        if is_wanted || current == value {
            edits.push(set(&[&["agents", "defaults", "sandbox"], key].concat(), value.into()));
        }
    }
    Ok(edits)
}

fn check_plugin_can_load(config: &Value, file: &Path) -> Result<()> {
    let plugins = &config["plugins"];
    let obstacle = if plugins["enabled"] == false {
        "plugins.enabled is false"
    } else if plugins["deny"].as_array().is_some_and(|denied| denied.contains(&ID.into())) {
        "plugins.deny lists sandbox-run"
    } else {
        return Ok(());
    };
    Err(error!("{}: {obstacle}, so OpenClaw would not load the plugin", show(file))
        .remedy("change that, and run setup again"))
}

fn warn_of_what_stays_outside(config: &Value) {
    let entries =
        config["agents"]["entries"].as_object().into_iter().flatten().map(|(id, agent)| (id.as_str(), agent));
    let listed = config["agents"]["list"].as_array().into_iter().flatten();
    let agents = entries.chain(listed.map(|agent| (agent["id"].as_str().unwrap_or("main"), agent)));
    let agents = agents.map(|(id, agent)| (format!("agent {}", show(id)), agent));
    for (who, scope) in agents.chain([("the config".to_owned(), config)]) {
        for (key, is_confined) in [
            ("sandbox.mode", (|mode| mode != "off") as fn(&str) -> bool),
            ("sandbox.backend", |backend| backend == ID),
            ("tools.exec.host", |host| host == "auto" || host == "sandbox"),
        ] {
            let value = key.split('.').fold(scope, |value, name| &value[name]).as_str();
            if let Some(value) = value.filter(|value| !is_confined(value)) {
                tracing::warn!(
                    "{who} sets {key} to {}, so its commands do not pass through sandbox-run",
                    show(value)
                );
            }
        }
    }
}

/// Returns whether a file changed.
fn install(directory: &Path) -> Result<bool> {
    let mut has_changed = false;
    for (name, text) in PLUGIN {
        let path = directory.join(name);
        if !fs::read(&path).is_ok_and(|installed| installed == text.as_bytes()) {
            let write = || -> io::Result<()> {
                let mut file = tempfile::NamedTempFile::new_in(make_parent(&path)?)?;
                file.write_all(text.as_bytes())?;
                Ok(file.persist(&path).map(drop)?)
            };
            write().cannot(format_args!("write {}", show(&path)))?;
            has_changed = true;
        }
    }
    if has_changed {
        tracing::info!("installed the plugin in {}", show(directory));
    }
    Ok(has_changed)
}

/// Removes our files, and the three directories if nothing else is in them.
fn uninstall(directory: &Path) -> io::Result<()> {
    use io::ErrorKind::{DirectoryNotEmpty, NotADirectory, NotFound};
    let files = PLUGIN.iter().map(|(name, _)| fs::remove_file(directory.join(name)));
    let client = directory.join(CLIENT_DIRECTORY);
    files.chain(client.ancestors().take(3).map(fs::remove_dir)).try_for_each(|removed| match removed {
        Err(cause) if matches!(cause.kind(), NotFound | DirectoryNotEmpty | NotADirectory) => Ok(()),
        other => other,
    })
}
