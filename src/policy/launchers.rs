//! Which program a command line starts, also through a launcher of packages such as `npx` or `uvx`.
//!
//! An agent's profile holds its keys, and anybody can publish a package with a similar name. So a launcher
//! counts only if it runs the makers' own package from the usual registry, with no other package beside it.

use std::ffi::OsString;
use std::path::Path;

#[derive(Clone, Copy, PartialEq)]
enum Registry {
    Npm,
    PyPi,
}

/// Each agent's package, and the program in it.
const PACKAGES: &[(Registry, &str, &str)] = &[
    (Registry::Npm, "@anthropic-ai/claude-code", "claude"),
    (Registry::Npm, "@earendil-works/pi-coding-agent", "pi"),
    (Registry::Npm, "@github/copilot", "copilot"),
    (Registry::Npm, "@google/gemini-cli", "gemini"),
    (Registry::Npm, "@mariozechner/pi-coding-agent", "pi"),
    (Registry::Npm, "@openai/codex", "codex"),
    (Registry::Npm, "@qwen-code/qwen-code", "qwen"),
    (Registry::Npm, "opencode-ai", "opencode"),
    (Registry::PyPi, "aider-chat", "aider"),
];

/// Each list of words is separated by spaces.
struct Launcher {
    registry: Registry,
    /// Each way to call it: a program, and its subcommands.
    calls: &'static [&'static str],
    /// The options that name the package. The first argument is then a program in it.
    package_options: &'static str,
    /// The options that cannot change which packages run: those without a value, and those with one.
    switches: &'static str,
    options: &'static str,
}

const LAUNCHERS: &[Launcher] = &[
    Launcher {
        registry: Registry::Npm,
        calls: &["npx", "npm exec", "npm x"],
        package_options: "-p --package",
        switches: "-y --yes --no --no-install -q --quiet -s --silent --verbose --offline --prefer-offline \
                   --prefer-online --ignore-scripts --no-audit --no-fund",
        options: "--loglevel",
    },
    Launcher {
        registry: Registry::Npm,
        calls: &["bunx", "bun x"],
        package_options: "-p --package",
        switches: "-y --yes -b --bun --no-install --silent --verbose",
        options: "",
    },
    Launcher {
        registry: Registry::Npm,
        calls: &["pnpx", "pnx", "pnpm dlx"],
        package_options: "--package",
        switches: "-s --silent",
        options: "--allow-build --reporter",
    },
    Launcher {
        registry: Registry::Npm,
        calls: &["yarn dlx"],
        package_options: "-p --package",
        switches: "-q --quiet",
        options: "",
    },
    Launcher {
        registry: Registry::PyPi,
        calls: &["uvx", "uv tool run"],
        package_options: "--from",
        switches: "-q --quiet -v --verbose -n --no-cache -U --upgrade --refresh --offline --isolated \
                   --no-progress --no-config --native-tls --system-certs --managed-python --no-managed-python",
        options: "-p --python --color --prerelease --exclude-newer",
    },
    Launcher {
        registry: Registry::PyPi,
        calls: &["pipx run"],
        package_options: "--spec",
        switches: "-q --quiet -v --verbose --no-cache --fetch-missing-python",
        options: "--python",
    },
];

/// The program that a command line starts.
#[derive(Debug, PartialEq)]
pub struct Started<'a> {
    /// Its file name.
    pub program: &'a str,
    pub arguments: &'a [OsString],
}

/// A launcher's command line names the package of `agent`, but with `word` it may run something else.
#[derive(Debug, PartialEq)]
pub struct Doubt<'a> {
    pub agent: &'static str,
    pub word: &'a str,
}

/// What `argv` starts: the agent that a launcher runs, or else its first word.
pub fn started(argv: &[OsString]) -> Option<Started<'_>> {
    launched(argv).and_then(Result::ok).or_else(|| first_word(argv))
}

/// Why a launcher's command line is not taken for the agent that it names.
pub fn doubt(argv: &[OsString]) -> Option<Doubt<'_>> {
    launched(argv)?.err()
}

fn first_word(argv: &[OsString]) -> Option<Started<'_>> {
    let (program, arguments) = argv.split_first()?;
    Some(Started { program: Path::new(program).file_name()?.to_str()?, arguments })
}

/// None: it is no launcher, or runs no agent.
fn launched(argv: &[OsString]) -> Option<Result<Started<'_>, Doubt<'_>>> {
    let Started { program, arguments } = first_word(argv)?;
    let mut calls = LAUNCHERS.iter().flat_map(|it| it.calls.iter().map(move |call| (it, *call)));
    calls.find_map(|(launcher, call)| {
        let mut subcommands = call.split(' ');
        (subcommands.next() == Some(program)).then(|| launcher.read(program, subcommands, arguments))?
    })
}

impl Launcher {
    fn read<'a>(
        &self,
        name: &str,
        subcommands: impl Iterator<Item = &'static str>,
        mut rest: &'a [OsString],
    ) -> Option<Result<Started<'a>, Doubt<'a>>> {
        let all = rest;
        let doubt = |word| {
            let mut values = all.iter().filter_map(|word| word.to_str()).map(value_of);
            values.find_map(|it| self.agent_in(it)).map(|agent| Err(Doubt { agent, word }))
        };
        let mut subcommands = subcommands.peekable();
        let (mut package, mut command, mut options_ended) = (None, None, false);
        // `npm exec` takes its options from anywhere before `--`. The others stop at the first argument.
        while !rest.is_empty() && (command.is_none() || name == "npm" && !options_ended) {
            let word = take(&mut rest)?;
            if word == "--" && !options_ended {
                options_ended = true;
            } else if word.starts_with('-') && !options_ended {
                let (option, value) =
                    word.split_once('=').map_or((word, None), |(it, value)| (it, Some(value)));
                let is_in = |list: &str| list.split(' ').any(|known| known == option);
                // To `npm` itself, `-p` means `--parseable`.
                if is_in(self.package_options) && package.is_none() && (name, option) != ("npm", "-p") {
                    package = Some(value.or_else(|| take(&mut rest))?);
                } else if is_in(self.options) {
                    value.or_else(|| take(&mut rest))?;
                } else if !is_in(self.switches) || value.is_some() {
                    let is_launch = subcommands.all(|subcommand| all.iter().any(|word| word == subcommand));
                    return doubt(word).filter(|_| is_launch);
                }
            } else if let Some(subcommand) = subcommands.next() {
                (word == subcommand).then_some(())?;
            } else if command.is_none() {
                command = Some(word);
            }
        }
        let command = command?;
        match (self.agent_in(package.unwrap_or(command)), package) {
            (Some(program), Some(_)) if program != command => doubt(command),
            (Some(program), _) => Some(Ok(Started { program, arguments: rest })),
            (None, package) => doubt(package?),
        }
    }

    /// The agent whose package `spec` names, with at most a version after it: no alias, URL or file.
    fn agent_in(&self, spec: &str) -> Option<&'static str> {
        let (name, is_from_registry) = match self.registry {
            Registry::Npm => npm_name(spec),
            Registry::PyPi => pypi_name(spec),
        };
        let known =
            PACKAGES.iter().find(|(registry, package, _)| *registry == self.registry && *package == name);
        known.filter(|_| is_from_registry).map(|(_, _, program)| *program)
    }
}

fn take<'a>(rest: &mut &'a [OsString]) -> Option<&'a str> {
    rest.split_off_first()?.to_str()
}

/// The value of `--option=value`, or any other word whole.
fn value_of(word: &str) -> &str {
    word.split_once('=').filter(|_| word.starts_with('-')).map_or(word, |(_, value)| value)
}

fn consists_of(text: &str, punctuation: &str) -> bool {
    text.chars().all(|c| c.is_ascii_alphanumeric() || punctuation.contains(c))
}

/// The name in `NAME[@TAG-OR-RANGE]`, and whether the rest leaves it to the registry.
fn npm_name(spec: &str) -> (String, bool) {
    let (name, version) = spec.rsplit_once('@').filter(|(name, _)| !name.is_empty()).unwrap_or((spec, ""));
    let lower = version.to_ascii_lowercase();
    let is_file = version.starts_with('.') || [".tgz", ".tar", ".gz"].iter().any(|end| lower.ends_with(end));
    (name.to_owned(), consists_of(version, ".^~<>=*|+- ") && !is_file)
}

/// The normalised name in `NAME[EXTRAS]==VERSION` or `NAME@VERSION`, and whether the rest leaves it to the index.
fn pypi_name(spec: &str) -> (String, bool) {
    let (name, rest) = spec.split_at(spec.find(|c| "[@<>=!~ ".contains(c)).unwrap_or(spec.len()));
    let (extras, version) = rest.strip_prefix('[').and_then(|it| it.split_once(']')).unwrap_or(("", rest));
    let is_version = match version.strip_prefix('@') {
        // uv takes anything else for a path.
        Some(version) => version == "latest" || version.split('.').all(|part| part.parse::<u32>().is_ok()),
        None => {
            consists_of(version, ".<>=!~*, ")
                && ![".whl", ".zip", ".gz"].iter().any(|it| version.ends_with(it))
        }
    };
    (name.to_ascii_lowercase().replace(['_', '.'], "-"), is_version && consists_of(extras, ",-_"))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn words(line: &str) -> Vec<OsString> {
        line.split(' ').map(Into::into).collect()
    }

    #[test]
    fn the_arguments_are_those_that_the_agent_gets() {
        for line in
            ["/bin/codex exec -s", "npx -y @openai/codex exec -s", "npm exec @openai/codex -- exec -s"]
        {
            let arguments = &words("exec -s");
            assert_eq!(started(&words(line)), Some(Started { program: "codex", arguments }), "{line}");
        }
    }

    #[test]
    fn a_line_that_is_cut_short_is_the_launchers_own() {
        for line in ["npx", "npx --", "npx -p", "npx -p @openai/codex", "npm", "npm exec", "uvx --python"] {
            assert_eq!(started(&words(line)).unwrap().program, line.split(' ').next().unwrap());
        }
    }
}
