// The keys of a profile. scripts/node-types writes this file from the profile schema.

/**
 * Something that a run cannot enforce. It is refused unless the policy accepts it.
 */
export type Gap =
  | "abstract-sockets"
  | "pathname-sockets"
  | "truncate"
  | "root-only-files"
  | "directory-fd"
  | "setgid-files"
  | "host-signals"
  | "base-guards"
  | "surviving-processes"
  | "host-metadata"
  | "subagent-limits"
  | "inner-sandbox";
/**
 * How a sub-agent gets its parent's working directory and grants.
 */
export type Inherit = "write" | "read" | "none";
export type Isolation = "full" | "landlock";
export type Network = "none" | "proxy" | "host";
export type PortOrPair = number | string;
export type List =
  | "working_dir_roots"
  | "accept_gaps"
  | "paths.read"
  | "paths.programs"
  | "paths.write"
  | "paths.hide"
  | "paths.unhide"
  | "paths.protect"
  | "paths.unprotect"
  | "paths.alert"
  | "paths.scratch"
  | "paths.sockets"
  | "paths.devices"
  | "home.read"
  | "home.write"
  | "home.cache"
  | "home.lazy_cache"
  | "home.copy"
  | "home.settings"
  | "home.links"
  | "commands"
  | "env.path"
  | "env.inherit"
  | "env.set"
  | "home.netrc_hosts"
  | "network.allow"
  | "network.deny"
  | "network.allow_requests"
  | "network.allow_push"
  | "network.publish"
  | "network.host_ports"
  | "credentials";
export type Access = "read" | "write";

/**
 * A sandbox-run profile.
 */
export interface Profile {
  /**
   * What may go unenforced.
   */
  accept_gaps?: Gap[];
  /**
   * Lets the command make namespaces and mounts of its own, as bubblewrap does, and gives up Landlock's
   * file rules for that. Unless this is set, it is on only for an agent whose own sandbox needs it.
   */
  allow_inner_sandbox?: boolean | null;
  /**
   * Lets the command make user namespaces of its own, but no mounts.
   */
  allow_userns?: boolean | null;
  /**
   * A program that runs outside the sandbox for each request, with that as JSON on its input.
   */
  approver?: string | null;
  audit?: Audit;
  /**
   * A profile to add when the command has this file name. An empty one adds none.
   */
  commands?: {
    [k: string]: string;
  };
  /**
   * Holds writes to the working directory back, for `diff` and `apply`.
   */
  copy_on_write?: boolean | null;
  /**
   * Secrets that the proxy adds to requests, and that are never seen inside.
   */
  credentials?: CredentialTable[];
  /**
   * One line for `profile list`.
   */
  description?: string | null;
  env?: Env;
  /**
   * Profiles to apply first. An entry with a `/` is a file, relative to this one.
   */
  extends?: string[];
  /**
   * Shows the user's git settings and the files that they include, without credentials.
   */
  git_config?: boolean | null;
  home?: Home;
  /**
   * How a sub-agent under this profile gets its parent's working directory and grants.
   */
  inherit_grants?: Inherit | null;
  /**
   * `landlock` is the weaker mode for hosts without user namespaces.
   */
  isolation?: Isolation | null;
  limits?: Limits;
  network?: NetworkTable;
  paths?: Paths;
  /**
   * Lists to empty before this profile adds to them.
   */
  reset?: List[];
  subagents?: Subagents;
  /**
   * Reports denied writes as they happen.
   */
  watch?: boolean | null;
  /**
   * The working directory, unless `--cwd` overrides it.
   */
  working_dir?: string | null;
  /**
   * How the working directory is granted.
   */
  working_dir_access?: Access | null;
  /**
   * If not empty, where `--cwd` may point.
   */
  working_dir_roots?: string[];
}
/**
 * Where events are written. Every layer's is.
 */
export interface Audit {
  /**
   * A file of JSON Lines, which is hidden inside.
   */
  file?: string | null;
  /**
   * systemd's journal.
   */
  journal?: boolean;
}
/**
 * One of `[[credentials]]`: a secret that the proxy adds to requests for one host and port.
 */
export interface CredentialTable {
  /**
   * Takes the first line that this command prints. It runs outside the sandbox.
   */
  command?: string[] | null;
  /**
   * Takes the secret from this variable, which holds a placeholder inside.
   */
  env?: string | null;
  /**
   * Takes the first line of this file, which is hidden inside.
   */
  file?: string | null;
  /**
   * Sends the bare secret in this header.
   */
  header?: string | null;
  /**
   * `HOST[:PORT]`. The port is 443 unless it is given.
   */
  host: string;
  /**
   * How long the command's token lasts, as in "55m". After that, or a 401, the command runs again.
   */
  lifetime?: string | null;
  /**
   * Takes the login and password from `~/.netrc`. This is the default source.
   */
  netrc?: boolean | null;
  /**
   * A variable to set to the placeholder inside.
   */
  placeholder?: string | null;
  /**
   * Lets the secret travel without TLS to a host that is not this one.
   */
  plain_http?: boolean;
  /**
   * Sends the secret as this user's password, and not as a Bearer token.
   */
  username?: string | null;
}
/**
 * The command's variables. All others are dropped.
 */
export interface Env {
  /**
   * Names or globs to pass on.
   */
  inherit?: string[];
  /**
   * Directories to add at the end of `PATH`.
   */
  path?: string[];
  /**
   * Values to set. They expand `~` and `${VAR}`.
   */
  set?: {
    [k: string]: string;
  };
}
/**
 * Paths relative to the home directory, which is otherwise private and empty.
 */
export interface Home {
  /**
   * Writable directories that are kept between runs of one project, apart from the host's.
   */
  cache?: string[];
  /**
   * Files that are seeded from the host, then kept for the project and never written back.
   */
  copy?: string[];
  /**
   * As `cache`, from the run on that first makes one. Until then it costs a launch no mount.
   */
  lazy_cache?: string[];
  /**
   * Names in the home, each for the first of its files or sockets that exists.
   */
  links?: {
    [k: string]: string[];
  };
  /**
   * Shows a `.netrc` with only these machines in it.
   */
  netrc_hosts?: string[];
  read?: string[];
  /**
   * Files that an agent writes and that can make the host run code. Each project has a copy, which
   * follows the host's changes.
   */
  settings?: {
    [k: string]: SettingsFile;
  };
  /**
   * A file is copied in and written back. An entry that ends in `/` is made if it is missing.
   */
  write?: string[];
}
/**
 * An entry of `home.settings`.
 */
export interface SettingsFile {
  /**
   * Where the copy is, directly in a `home.cache` directory. Without it, the file itself must be in one.
   */
  copy?: string | null;
  /**
   * The keys that hold a login, which all projects share. Dots separate levels, and globs are allowed.
   */
  login?: string[];
  /**
   * Values that the copy has in place of the host's.
   */
  set?: {
    [k: string]: unknown;
  };
}
export interface Limits {
  /**
   * How many processors' worth of time the whole tree may use.
   */
  cpus?: number | null;
  /**
   * Kills the whole tree if it uses more, as in "512M" or "2G".
   */
  memory?: string | null;
  /**
   * How many processes and threads the whole tree may have.
   */
  pids?: number | null;
  /**
   * Ends the whole tree after this long, as in "90s" or "1h 30m".
   */
  timeout?: string | null;
  /**
   * The size of each private file system in memory. The default is a quarter of the machine's.
   */
  tmpfs?: string | null;
}
export interface NetworkTable {
  /**
   * The hosts that the proxy leads to: `name`, `*.name`, `*`, an address or a range, and perhaps `:PORT`.
   *
   * Items: A name, `*.name`, `*`, an address or a range such as `10.0.0.0/8`, and perhaps `:PORT`.
   */
  allow?: string[];
  /**
   * The only refs that a git push may create or update, as in "refs/heads/agent/*". None may be deleted.
   *
   * Items: A ref's full name, in which `*` stands for anything, slashes too, as in a refspec.
   */
  allow_push?: string[];
  /**
   * "METHOD[,METHOD] HOST[:PORT]/PATH-GLOB". Allows the host, for these requests alone.
   *
   * Items: `METHOD[,METHOD] HOST[:PORT]/PATH-GLOB`
   */
  allow_requests?: string[];
  /**
   * Hosts that it never leads to.
   *
   * Items: A name, `*.name`, `*`, an address or a range such as `10.0.0.0/8`, and perhaps `:PORT`.
   */
  deny?: string[];
  /**
   * Ports of the host's loopback to offer inside.
   */
  host_ports?: number[];
  mode?: Network | null;
  /**
   * Ports inside to offer on the host's loopback: PORT, or "HOSTPORT:PORT".
   */
  publish?: PortOrPair[];
  /**
   * False closes the package registries that the built-in profiles allow.
   */
  registries?: boolean | null;
}
/**
 * Host paths. Relative ones start at the working directory.
 */
export interface Paths {
  /**
   * Writable, but a change is reported. Globs are allowed.
   */
  alert?: string[];
  /**
   * Device nodes to read and write.
   */
  devices?: string[];
  /**
   * Unreadable, even inside a grant. Globs are allowed.
   */
  hide?: string[];
  /**
   * Directories of programs, or lists of them such as `${PATH}`. Each is readable with what its programs
   * need, unless that would show a secret.
   */
  programs?: string[];
  /**
   * Read-only, even inside a writable grant. Globs are allowed.
   */
  protect?: string[];
  /**
   * Readable at the same path inside.
   */
  read?: string[];
  /**
   * Names at the top of the private home and /tmp that are not work. Globs are allowed.
   */
  scratch?: string[];
  /**
   * Unix sockets to connect to.
   */
  sockets?: string[];
  /**
   * Lifts `hide` at and below these paths.
   */
  unhide?: string[];
  /**
   * Lifts `protect` at and below these paths.
   */
  unprotect?: string[];
  /**
   * Writable at the same path inside.
   */
  write?: string[];
}
export interface Subagents {
  /**
   * How many children of one parent run at once. Further ones wait in order.
   */
  max_concurrent?: number | null;
  /**
   * How many levels of sub-agents there may be. The kernel nests 32 namespaces.
   */
  max_depth?: number | null;
}
