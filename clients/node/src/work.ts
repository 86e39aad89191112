// What a sandbox has left: rescued files, and what `copy_on_write` held back.

import { ConflictError, unless } from "./errors.ts";
import type { Data } from "./process.ts";
import type { ApplyReport, Change, UndoReport } from "./reports.ts";
import { flags, type Runner } from "./runner.ts";

export interface Selection {
  /** Only these files and directories. */
  paths?: readonly string[];
}

export interface ApplyOptions extends Selection {
  /** Changes nothing, and reports what would happen. */
  check?: boolean;
  /** Applies what is clean, and keeps the rest. */
  partial?: boolean;
  /** Writes conflict markers into text. */
  markers?: boolean;
  /** Takes the sandbox's side of each conflict. */
  theirs?: boolean;
  /** Makes the work a new branch, and leaves the working tree alone. */
  branch?: string;
}

/** These calls are for a sandbox that has ended. If it left nothing, their answers are empty. */
export class Work {
  /** For the command line too: `sandbox-run diff NAME`. */
  readonly name: string;
  /** @internal */
  protected readonly runner: Runner;

  /** @internal */
  protected constructor(runner: Runner, name: string) {
    this.runner = runner;
    this.name = name;
  }

  /** The patch, which `git apply` takes. With `text: false` it is bytes, for files that are not UTF-8. */
  async diff<Text extends boolean = true>({ paths = [], text }: Selection & { text?: Text } = {}): Promise<Data<Text>> {
    const patch = await this.runner.call(["diff", "--", this.name, ...paths]).catch(unless("no-work", Buffer.alloc(0)));
    return (text === false ? patch : patch.toString()) as Data<Text>;
  }

  /** A row for each changed file. */
  async changes({ paths = [] }: Selection = {}): Promise<Change[]> {
    return this.runner.json<Change[]>(["diff", "--json", "--", this.name, ...paths]).catch(unless("no-work", []));
  }

  /** Merges the work into the host's files. A conflict throws, unless an option says what to do about it. */
  async apply({ paths = [], check, ...how }: ApplyOptions = {}): Promise<ApplyReport> {
    const nothing: ApplyReport = {
      ...{ run: this.name, written: false, done: true, applied: [], merged: [], marked: [], alerts: [] },
      ...{ refs: [], renamed_refs: [], conflicts: [], left_out: [], warnings: [] },
    };
    const args = ["apply", "--quiet", "--json", ...flags({ check, ...how }), "--", this.name, ...paths];
    const report = await this.runner.json<ApplyReport>(args).catch(unless("no-work", nothing));
    if (report.conflicts.length > 0 && !check && !how.partial) {
      throw new ConflictError(report);
    }
    return report;
  }

  /** Takes the last `apply` back. It throws if a file has changed again since. */
  async undo(): Promise<UndoReport> {
    const report = await this.runner.json<UndoReport>(["undo", "--quiet", "--json", "--", this.name]);
    if (!report.written) {
      throw new ConflictError(report);
    }
    return report;
  }

  async discard(): Promise<void> {
    await this.runner.call(["discard", "--quiet", "--", this.name]).catch(unless("no-work", null));
  }
}
