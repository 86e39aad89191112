"""The keys of a profile. scripts/python-types writes this file from the profile schema."""

import os
from collections.abc import Mapping, Sequence
from typing import Literal, TypeAlias, TypedDict

Text: TypeAlias = str | os.PathLike[str]


Gap: TypeAlias = Literal[
    "abstract-sockets",
    "pathname-sockets",
    "truncate",
    "root-only-files",
    "directory-fd",
    "setgid-files",
    "host-signals",
    "base-guards",
    "surviving-processes",
    "host-metadata",
    "subagent-limits",
    "inner-sandbox",
]


class Audit(TypedDict, total=False):
    """Where events are written. Every layer's is."""

    file: Text | None
    """A file of JSON Lines, which is hidden inside."""
    journal: bool
    """systemd's journal."""


class CredentialTable(TypedDict, total=False):
    """One of `[[credentials]]`: a secret that the proxy adds to requests for one host and port."""

    command: Sequence[Text] | None
    """Takes the first line that this command prints. It runs outside the sandbox."""
    env: Text | None
    """Takes the secret from this variable, which holds a placeholder inside."""
    file: Text | None
    """Takes the first line of this file, which is hidden inside."""
    header: Text | None
    """Sends the bare secret in this header."""
    host: Text
    """`HOST[:PORT]`. The port is 443 unless it is given."""
    lifetime: Text | None
    """How long the command's token lasts, as in "55m". After that, or a 401, the command runs again."""
    netrc: bool | None
    """Takes the login and password from `~/.netrc`. This is the default source."""
    placeholder: Text | None
    """A variable to set to the placeholder inside."""
    plain_http: bool
    """Lets the secret travel without TLS to a host that is not this one."""
    username: Text | None
    """Sends the secret as this user's password, and not as a Bearer token."""


class Env(TypedDict, total=False):
    """The command's variables. All others are dropped."""

    inherit: Sequence[Text]
    """Names or globs to pass on."""
    path: Sequence[Text]
    """Directories to add at the end of `PATH`."""
    set: Mapping[str, Text]
    """Values to set. They expand `~` and `${VAR}`."""


class SettingsFile(TypedDict, total=False):
    """An entry of `home.settings`."""

    copy: Text | None
    """Where the copy is, directly in a `home.cache` directory. Without it, the file itself must be in
    one."""
    login: Sequence[Text]
    """The keys that hold a login, which all projects share. Dots separate levels, and globs are allowed."""
    set: Mapping[str, object]
    """Values that the copy has in place of the host's."""


class Home(TypedDict, total=False):
    """Paths relative to the home directory, which is otherwise private and empty."""

    cache: Sequence[Text]
    """Writable directories that are kept between runs of one project, apart from the host's."""
    copy: Sequence[Text]
    """Files that are seeded from the host, then kept for the project and never written back."""
    lazy_cache: Sequence[Text]
    """As `cache`, from the run on that first makes one. Until then it costs a launch no mount."""
    links: Mapping[str, Sequence[Text]]
    """Names in the home, each for the first of its files or sockets that exists."""
    netrc_hosts: Sequence[Text]
    """Shows a `.netrc` with only these machines in it."""
    read: Sequence[Text]
    settings: Mapping[str, SettingsFile]
    """Files that an agent writes and that can make the host run code. Each project has a copy, which
    follows the host's changes."""
    write: Sequence[Text]
    """A file is copied in and written back. An entry that ends in `/` is made if it is missing."""


Inherit: TypeAlias = Literal[
    "write",
    "read",
    "none",
]


Isolation: TypeAlias = Literal[
    "full",
    "landlock",
]


class Limits(TypedDict, total=False):
    cpus: float | None
    """How many processors' worth of time the whole tree may use."""
    memory: Text | None
    """Kills the whole tree if it uses more, as in "512M" or "2G"."""
    pids: int | None
    """How many processes and threads the whole tree may have."""
    timeout: Text | None
    """Ends the whole tree after this long, as in "90s" or "1h 30m"."""
    tmpfs: Text | None
    """The size of each private file system in memory. The default is a quarter of the machine's."""


Network: TypeAlias = Literal[
    "none",
    "proxy",
    "host",
]


PortOrPair: TypeAlias = int | Text


class NetworkTable(TypedDict, total=False):
    allow: Sequence[Text]
    """The hosts that the proxy leads to: `name`, `*.name`, `*`, an address or a range, and perhaps
    `:PORT`."""
    allow_push: Sequence[Text]
    """The only refs that a git push may create or update, as in "refs/heads/agent/*". None may be
    deleted."""
    allow_requests: Sequence[Text]
    """"METHOD[,METHOD] HOST[:PORT]/PATH-GLOB". Allows the host, for these requests alone."""
    deny: Sequence[Text]
    """Hosts that it never leads to."""
    host_ports: Sequence[int]
    """Ports of the host's loopback to offer inside."""
    mode: Network | None
    publish: Sequence[PortOrPair]
    """Ports inside to offer on the host's loopback: PORT, or "HOSTPORT:PORT"."""
    registries: bool | None
    """False closes the package registries that the built-in profiles allow."""


class Paths(TypedDict, total=False):
    """Host paths. Relative ones start at the working directory."""

    alert: Sequence[Text]
    """Writable, but a change is reported. Globs are allowed."""
    devices: Sequence[Text]
    """Device nodes to read and write."""
    hide: Sequence[Text]
    """Unreadable, even inside a grant. Globs are allowed."""
    programs: Sequence[Text]
    """Directories of programs, or lists of them such as `${PATH}`. Each is readable with what its programs
    need, unless that would show a secret."""
    protect: Sequence[Text]
    """Read-only, even inside a writable grant. Globs are allowed."""
    read: Sequence[Text]
    """Readable at the same path inside."""
    scratch: Sequence[Text]
    """Names at the top of the private home and /tmp that are not work. Globs are allowed."""
    sockets: Sequence[Text]
    """Unix sockets to connect to."""
    unhide: Sequence[Text]
    """Lifts `hide` at and below these paths."""
    unprotect: Sequence[Text]
    """Lifts `protect` at and below these paths."""
    write: Sequence[Text]
    """Writable at the same path inside."""


List: TypeAlias = Literal[
    "working_dir_roots",
    "accept_gaps",
    "paths.read",
    "paths.programs",
    "paths.write",
    "paths.hide",
    "paths.unhide",
    "paths.protect",
    "paths.unprotect",
    "paths.alert",
    "paths.scratch",
    "paths.sockets",
    "paths.devices",
    "home.read",
    "home.write",
    "home.cache",
    "home.lazy_cache",
    "home.copy",
    "home.settings",
    "home.links",
    "commands",
    "env.path",
    "env.inherit",
    "env.set",
    "home.netrc_hosts",
    "network.allow",
    "network.deny",
    "network.allow_requests",
    "network.allow_push",
    "network.publish",
    "network.host_ports",
    "credentials",
]


class Subagents(TypedDict, total=False):
    max_concurrent: int | None
    """How many children of one parent run at once. Further ones wait in order."""
    max_depth: int | None
    """How many levels of sub-agents there may be. The kernel nests 32 namespaces."""


Access: TypeAlias = Literal[
    "read",
    "write",
]


class Policy(TypedDict, total=False):
    """A sandbox-run profile."""

    accept_gaps: Sequence[Gap]
    """What may go unenforced."""
    allow_inner_sandbox: bool | None
    """Lets the command make namespaces and mounts of its own, as bubblewrap does, and gives up Landlock's
    file rules for that. Unless this is set, it is on only for an agent whose own sandbox needs it."""
    allow_userns: bool | None
    """Lets the command make user namespaces of its own, but no mounts."""
    approver: Text | None
    """A program that runs outside the sandbox for each request, with that as JSON on its input."""
    audit: Audit
    copy_on_write: bool | None
    """Holds writes to the working directory back, for `diff` and `apply`."""
    credentials: Sequence[CredentialTable]
    """Secrets that the proxy adds to requests, and that are never seen inside."""
    env: Env
    git_config: bool | None
    """Shows the user's git settings and the files that they include, without credentials."""
    home: Home
    inherit_grants: Inherit | None
    """How a sub-agent under this profile gets its parent's working directory and grants."""
    isolation: Isolation | None
    """`landlock` is the weaker mode for hosts without user namespaces."""
    limits: Limits
    network: NetworkTable
    paths: Paths
    reset: Sequence[List]
    """Lists to empty before this profile adds to them."""
    subagents: Subagents
    watch: bool | None
    """Reports denied writes as they happen."""
    working_dir: Text | None
    """The working directory, unless `--cwd` overrides it."""
    working_dir_access: Access | None
    """How the working directory is granted."""
    working_dir_roots: Sequence[Text]
    """If not empty, where `--cwd` may point."""
