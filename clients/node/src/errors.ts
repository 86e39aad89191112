// The errors that the client throws, and how one of the runner's becomes one of them.

import { constants } from "node:os";
import { getSystemErrorName } from "node:util";

import type { ApplyReport, Result, UndoReport } from "./reports.ts";

interface Details {
  kind: string;
  message: string;
  remedy?: string | null;
  errno?: number | null;
}

/** Decide by the class or by `kind`. The message is for people, and ends with the remedy if there is one. */
export class SandboxError extends Error {
  override readonly name: string = "SandboxError";
  readonly kind: string;
  /** What the runner says would help, such as a flag to add. */
  readonly remedy: string | undefined;
  readonly errno: number | undefined;

  constructor({ kind, message, remedy, errno }: Details) {
    super(remedy ? `${message}\n  ${remedy}` : message);
    this.kind = kind;
    this.remedy = remedy ?? undefined;
    this.errno = errno ?? undefined;
  }
}

/** The input is bad, or the policy forbids it. */
export class RefusedError extends SandboxError {
  override readonly name = "RefusedError";
}

/** The sandbox has ended, or never was. */
export class NotRunningError extends SandboxError {
  override readonly name = "NotRunningError";
}

/** This host cannot run the sandbox. `sandbox-run doctor` says more. */
export class UnsupportedError extends SandboxError {
  override readonly name = "UnsupportedError";
}

/** A file could not be read or written. */
export class FileError extends SandboxError {
  override readonly name = "FileError";
  /** Why, as in Node's own errors: `ENOENT`, `EROFS` and so on. */
  readonly code: string = getSystemErrorName(-(this.errno ?? constants.errno.EIO));
}

export class TooLargeError extends SandboxError {
  override readonly name = "TooLargeError";

  constructor(what: string, limit: number) {
    super({ kind: "too-large", message: `${what} exceeds ${limit} bytes` });
  }
}

export class TimedOutError extends SandboxError {
  override readonly name = "TimedOutError";
  /** What the command had printed by then. */
  readonly result: Result<string | Buffer>;

  constructor(program: string, result: Result<string | Buffer>) {
    super({ kind: "timed-out", message: `${JSON.stringify(program)} timed out` });
    this.result = result;
  }
}

export class CommandFailedError extends SandboxError {
  override readonly name = "CommandFailedError";
  readonly result: Result<string | Buffer>;

  constructor(program: string, result: Result<string | Buffer>) {
    const ending = result.signal ?? `status ${result.status}`;
    super({ kind: "command-failed", message: `${JSON.stringify(program)} ended with ${ending}` });
    this.result = result;
  }
}

/** `apply` or `undo` has changed nothing. */
export class ConflictError extends SandboxError {
  override readonly name = "ConflictError";
  readonly report: ApplyReport | UndoReport;

  constructor(report: ApplyReport | UndoReport) {
    const lines = report.conflicts.slice(0, 20).map(({ path, reason }) => `\n  ${path}: ${reason}`);
    super({ kind: "conflict", message: `${report.run} has conflicts, so nothing was changed${lines.join("")}` });
    this.report = report;
  }
}

const BY_KIND = new Map<string, typeof SandboxError>([
  ["usage", RefusedError],
  ["refused", RefusedError],
  ["not-running", NotRunningError],
  ["unsupported", UnsupportedError],
]);

/**
 * The error that `--json-errors` has put at the end of standard error, and the text before it.
 * @internal
 */
export function splitError(stderr: string, isAboutFile = false): { error?: SandboxError; before: string } {
  const start = stderr.lastIndexOf('{"error":');
  try {
    const { error } = JSON.parse(stderr.slice(start)) as { error: Details };
    const Class = isAboutFile && error.errno ? FileError : (BY_KIND.get(error.kind) ?? SandboxError);
    return { error: new Class(error), before: stderr.slice(0, start) };
  } catch {
    return { before: stderr };
  }
}

/**
 * For `catch`: takes an error of that kind for `value`.
 * @internal
 */
export function unless<T>(kind: string, value: T): (error: unknown) => T {
  return (error) => {
    if (error instanceof SandboxError && error.kind === kind) {
      return value;
    }
    throw error;
  };
}
