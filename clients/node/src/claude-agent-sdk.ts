// For the Claude Agent SDK: `spawnClaudeCodeProcess: sandboxed()`.

import { EventEmitter } from "node:events";
import path from "node:path";
import type { Readable, Writable } from "node:stream";

import { splitError } from "./errors.ts";
import { launch, type LaunchOptions } from "./launch.ts";
import { flags, OUR_FAILURE } from "./runner.ts";

/** The SDK's `SpawnOptions`. Its types are not imported, so that it need not be installed. */
export interface ClaudeLaunch {
  command: string;
  args: string[];
  cwd?: string;
  env: Record<string, string | undefined>;
  signal?: AbortSignal;
}

/** The SDK's `SpawnedProcess`. */
export interface ClaudeProcess extends EventEmitter {
  readonly stdin: Writable;
  readonly stdout: Readable;
  killed: boolean;
  exitCode: number | null;
  signalCode: NodeJS.Signals | null;
  kill(signal: NodeJS.Signals): boolean;
}

/** A longer line of standard error is passed on in pieces. */
const MAX_LINE = 64 << 10;

/** Runs all of Claude Code in a sandbox: its file tools, its shell, its hooks and the MCP servers that it starts. */
export function sandboxed({ profile = "dev", ...options }: LaunchOptions = {}): (how: ClaudeLaunch) => ClaudeProcess {
  return ({ command, args, cwd, env, signal }) => {
    const { runner, args: own, policy } = launch({ ...options, profile: [profile, "claude"].flat() });
    // The SDK's own copy of the program is in node_modules, which may be anywhere.
    const program = flags({ "grant-ro": path.isAbsolute(command) && command, env: "BUN_ENABLE_CRASH_REPORTING" });
    const child = runner.spawn([...program, ...own, "--", command, ...args], { cwd, env });
    child.extra.end(policy).resume();

    const claude: ClaudeProcess = Object.assign(new EventEmitter(), {
      ...{ stdin: child.stdin, stdout: child.stdout, killed: false, exitCode: null, signalCode: null },
      kill: (name: NodeJS.Signals) => (claude.killed = child.process.kill(name)),
    });
    // Not SIGKILL: the runner has work to put away.
    const end = () => claude.kill("SIGTERM");
    signal?.addEventListener("abort", end);

    // The SDK does not read the standard error of a process that it has not started itself.
    let unsaid = "";
    child.stderr.setEncoding("utf8").on("data", (text: string) => {
      unsaid += text;
      const start = unsaid.lastIndexOf("\n") + 1;
      // The runner's own error is kept, to be thrown.
      const said = unsaid.length > MAX_LINE ? unsaid : splitError(unsaid.slice(0, start)).before;
      runner.warn(said);
      unsaid = unsaid.slice(said.length);
    });
    const isQuiet = new Promise((resolve) => child.stderr.on("close", resolve));
    child.process.on("exit", (status, killedBy) => {
      signal?.removeEventListener("abort", end);
      void isQuiet.then(() => {
        const { error, before } = status === OUR_FAILURE ? splitError(unsaid) : { before: unsaid };
        runner.warn(before);
        [claude.exitCode, claude.signalCode] = [status, killedBy];
        if (error) {
          claude.emit("error", error);
        }
        claude.emit("exit", status, killedBy);
      });
    });
    child.closed.catch((error: unknown) => claude.emit("error", error));
    return claude;
  };
}
