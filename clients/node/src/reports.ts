// What the runner reports. The names are those of its JSON, which the manual describes.

export type Ending =
  "exited" | "signalled" | "timed-out" | "out-of-memory" | "abandoned" | "cannot-exec" | "failed" | "broken";

export interface Result<Output = string> {
  /** The exit status, or null if a signal ended the command. */
  status: number | null;
  signal: NodeJS.Signals | null;
  ending: Ending;
  stdout: Output;
  stderr: Output;
  /** Whether a stream was cut at `maxOutput`. */
  truncated: boolean;
  seconds: number;
}

/** A row of `ps`. */
export interface Running {
  id: string;
  name: string;
  parent: string | null;
  pid: number | null;
  profiles: string[];
  directory: string;
  age_seconds: number;
  command: string[];
  state: "running" | "waiting";
  cpu_seconds: number | null;
  memory_bytes: number | null;
}

/** The other fields depend on `event`. */
export interface SandboxEvent {
  time: string;
  event: string;
  run: string;
  uid: number;
  pid: number;
  [field: string]: unknown;
}

/** Something that a sandbox has asked for. */
export interface AccessRequest {
  id: string;
  run: string;
  kind: "path" | "host";
  target: string;
  /** For a path. */
  access: "read" | "write" | null;
  why: string | null;
  /** The path as it was written, if a link led elsewhere. */
  asked: string | null;
  count: number;
  age_seconds: number;
  /** Whether only the proxy has filed it, for a connection that it refused. */
  automatic: boolean;
  caution: string | null;
  must_be_named: boolean;
}

export interface Answer extends AccessRequest {
  state: "granted" | "refused" | "waiting";
  reason: string | null;
  by: string | null;
}

/** A row of `diff`. */
export interface Change {
  path: string;
  directory: boolean;
  old_mode: string | null;
  new_mode: string | null;
  old_bytes: number;
  new_bytes: number;
  binary: boolean;
  insertions: number;
  deletions: number;
  conflict: string | null;
  error: string | null;
}

export interface Refusal {
  path: string;
  reason: string;
}

export interface ApplyReport {
  run: string;
  /** If false, the lists are only the plan. */
  written: boolean;
  /** Whether nothing is held back any more. */
  done: boolean;
  applied: string[];
  merged: string[];
  marked: string[];
  alerts: string[];
  refs: { name: string; value: string | null }[];
  renamed_refs: { name: string; kept_as: string }[];
  conflicts: Refusal[];
  left_out: Refusal[];
  warnings: string[];
}

export interface UndoReport {
  run: string;
  written: boolean;
  restored: string[];
  conflicts: Refusal[];
}
