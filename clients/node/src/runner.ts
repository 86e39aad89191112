// Calls of the sandbox-run program. No argument passes through a shell.

import { spawn, type SpawnOptions } from "node:child_process";
import { constants } from "node:os";
import { createInterface } from "node:readline";
import type { Duplex } from "node:stream";

import { binaryPath } from "./binary.ts";
import { SandboxError, splitError, TooLargeError } from "./errors.ts";
import { MIB, Output } from "./output.ts";

/** The exit status when the runner itself has failed. @internal */
export const OUR_FAILURE = 125;

export interface RunnerOptions {
  /** The `sandbox-run` program, if not the one of {@link binaryPath}. */
  binary?: string;
  /** Takes each of the runner's warnings, such as what work it rescued. By default they go to standard error. */
  onWarning?: (line: string) => void;
}

export interface Abortable {
  signal?: AbortSignal;
}

/** @internal */
export interface CallOptions extends Abortable {
  input?: string | Uint8Array;
  /** The input on descriptor 3. */
  extra?: string;
  maxBytes?: number;
  /** Collects the output, for a caller that needs it after an abort too. */
  output?: Output;
  /** The file that the call is about. */
  file?: string;
  /** Whether a status is no failure unless an error comes with it. That of `wait` is a sandbox's command's. */
  takesAnyStatus?: boolean;
}

/** @internal */
export type Child = ReturnType<Runner["spawn"]>;

/** @internal */
export class Runner {
  readonly binary: string;
  readonly #onWarning: (line: string) => void;

  constructor({ binary, onWarning }: RunnerOptions) {
    this.binary = binary ?? binaryPath();
    this.#onWarning = onWarning ?? ((line) => process.stderr.write(`${line}\n`));
  }

  warn(text: string): void {
    for (const line of text.split("\n").filter(Boolean)) {
      this.#onWarning(line);
    }
  }

  /**
   * Starts a call, with descriptor 3 as one more stream. `closed` settles when the program and its streams have ended.
   * An abort kills it, which is how the runner learns that its caller has lost interest.
   */
  spawn(args: readonly string[], { signal, ...place }: Abortable & Pick<SpawnOptions, "cwd" | "env"> = {}) {
    signal?.throwIfAborted();
    const cannotRun = ({ code = "" }: NodeJS.ErrnoException) => {
      const errno = (constants.errno as Record<string, number | undefined>)[code];
      const remedy = code === "E2BIG" ? "pass long text as input, not as an argument" : undefined;
      return new SandboxError({ kind: "cannot-run", message: `cannot run ${this.binary}: ${code}`, remedy, errno });
    };
    let child;
    try {
      child = spawn(this.binary, ["--json-errors", ...args], { ...place, stdio: ["pipe", "pipe", "pipe", "pipe"] });
    } catch (error) {
      throw error instanceof Error && "syscall" in error ? cannotRun(error as NodeJS.ErrnoException) : error;
    }
    // Node makes no streams if it is out of descriptors, and reports that later.
    if (!(child.stdio as unknown)) {
      child.on("error", () => undefined);
      throw cannotRun(Object.assign(new Error(), { code: "EMFILE" }));
    }
    const [stdin, stdout, stderr, extra] = child.stdio as unknown as [Duplex, Duplex, Duplex, Duplex];
    // A call that fails leaves its input unread, and its status tells why.
    for (const stream of [stdin, extra]) {
      stream.on("error", () => undefined);
    }
    const kill = () => child.kill("SIGKILL");
    signal?.addEventListener("abort", kill);
    const closed = new Promise<{ status: number | null; signal: NodeJS.Signals | null }>((resolve, reject) => {
      child.on("error", (error) => {
        reject(cannotRun(error));
      });
      child.on("close", (status, killedBy) => {
        signal?.removeEventListener("abort", kill);
        resolve({ status, signal: killedBy });
      });
    });
    closed.catch(() => undefined);
    return { process: child, stdin, stdout, stderr, extra, closed, kill };
  }

  /** Returns a call's output, and passes its warnings on. */
  async call(args: readonly string[], options: CallOptions = {}): Promise<Buffer> {
    const { input, extra, maxBytes = 256 * MIB, output = new Output(maxBytes), file } = options;
    const child = this.spawn(args, { signal: options.signal });
    child.stdout.on("data", (chunk: Buffer) => {
      output.add(chunk);
      if (output.isCut) {
        child.kill();
      }
    });
    child.stdin.end(input);
    child.extra.end(extra);
    await this.#finish(child, options).catch((error: unknown) => {
      if (!output.isCut) {
        throw error;
      }
    });
    if (output.isCut) {
      throw new TooLargeError(file ?? "the runner's output", maxBytes);
    }
    return output.bytes();
  }

  async json<T>(args: readonly string[], options?: CallOptions): Promise<T> {
    return JSON.parse((await this.call(args, options)).toString()) as T;
  }

  /** Yields what a call prints as JSON Lines, until `stop` is aborted or the loop is left. */
  async *follow<T>(args: readonly string[], stop: AbortSignal): AsyncGenerator<T, void> {
    const child = this.spawn(args, { signal: stop });
    const finished = this.#finish(child, {});
    finished.catch(() => undefined);
    try {
      for await (const line of createInterface(child.stdout)) {
        if (stop.aborted) {
          return;
        }
        yield JSON.parse(line) as T;
      }
      await (stop.aborted ? child.closed : finished);
    } finally {
      child.kill();
      child.stdout.destroy();
    }
  }

  async #finish(child: Child, { signal, file, takesAnyStatus }: CallOptions): Promise<void> {
    const messages = new Output(16 * MIB);
    child.stderr.on("data", (chunk: Buffer) => {
      messages.add(chunk);
    });
    const { status, signal: killedBy } = await child.closed;
    const text = messages.bytes().toString();
    const { error, before } = status === OUR_FAILURE ? splitError(text, file !== undefined) : { before: text };
    // With 1 the call has an answer, which names what is in conflict or left out.
    if (status === 0 || status === 1 || (takesAnyStatus && status !== null && !error)) {
      this.warn(text);
      return;
    }
    signal?.throwIfAborted();
    if (error) {
      this.warn(before);
      throw error;
    }
    const message = text.trim() || `sandbox-run ended with ${killedBy ?? `status ${status}`}`;
    throw new SandboxError({ kind: "system", message });
  }
}

/**
 * `--name=VALUE` for each value, which then cannot pass for a flag. True gives `--name`, and false nothing.
 * @internal
 */
export function flags(values: Record<string, string | number | boolean | readonly string[] | undefined>): string[] {
  return Object.entries(values).flatMap(([name, value]) =>
    [value ?? false].flat().flatMap((one) => (one === false ? [] : one === true ? `--${name}` : `--${name}=${one}`)),
  );
}

/** @internal */
export function duration(milliseconds: number | undefined): string | undefined {
  return milliseconds === undefined ? undefined : `${Math.ceil(milliseconds)}ms`;
}
