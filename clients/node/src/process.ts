// A command that runs in a sandbox.

import { constants } from "node:os";
import { Readable } from "node:stream";

import { CommandFailedError, NotRunningError, SandboxError, splitError, TimedOutError } from "./errors.ts";
import { MIB, Output } from "./output.ts";
import type { Ending, Result } from "./reports.ts";
import { type Abortable, type Child, duration, flags, type Runner } from "./runner.ts";

export interface SpawnOptions<Text extends boolean = true> extends Abortable {
  /** As the sandbox sees it, relative to its working directory. */
  cwd?: string;
  /** Added to the sandbox's variables. */
  env?: Readonly<Record<string, string | undefined>>;
  /** In milliseconds. It ends the command and all that it has started. */
  timeout?: number;
  /** Whether output is decoded as UTF-8, which is the default, or left as bytes. */
  text?: Text;
  /** Whether a command that does not succeed is an error. */
  check?: boolean;
  /** How many bytes of each stream a result holds. The default is 16 MiB. */
  maxOutput?: number;
}

export type Data<Text extends boolean> = Text extends true ? string : Buffer;

export interface Chunk<Output = string> {
  stream: "stdout" | "stderr";
  data: Output;
}

/** What `exec --report` writes. */
interface Report {
  ending: Ending;
  status: number | null;
  signal: number | null;
  reason: string | null;
}

/** Enough of standard error to hold the runner's error. */
const LAST_WORDS_BYTES = 64 << 10;

/** Iterate over it for its output as that comes. The command waits while its output is not taken. */
export class Process<Text extends boolean = true> implements AsyncIterable<Chunk<Data<Text>>>, AsyncDisposable {
  readonly #program: string;
  readonly #options: SpawnOptions<Text>;
  readonly #child: Child;
  readonly #chunks: Readable;
  readonly #kept: Record<Chunk["stream"], Output>;
  readonly #decoders = { stdout: decoder(), stderr: decoder() };
  readonly #began = performance.now();
  #seconds = 0;
  #report = "";
  #lastWords = Buffer.alloc(0);
  /** Settles when the loop that takes the output has been left. */
  #loop: Promise<void> | undefined;
  #result: Promise<Result<Data<Text>>> | undefined;

  /** @internal */
  constructor(runner: Runner, sandbox: string, argv: readonly string[], options: SpawnOptions<Text>) {
    const { cwd, env = {}, timeout, signal, maxOutput = 16 * MIB } = options;
    if (typeof argv === "string" || argv[0] === undefined) {
      throw new TypeError("a command is a list of a program and its arguments; shell() takes a script");
    }
    this.#program = argv[0];
    this.#options = options;
    this.#kept = { stdout: new Output(maxOutput), stderr: new Output(maxOutput) };
    // The variables go out on descriptor 3, since other users can read arguments, and the report comes back on it.
    const variables = assignments(env);
    const given = flags({ "env-from": "/dev/fd/3", report: "/dev/fd/3", cwd, timeout: duration(timeout) });
    const child = (this.#child = runner.spawn(["exec", ...given, sandbox, "--", ...argv], { signal }));
    child.extra.end(variables);

    const resume = () => [child.stdout.resume(), child.stderr.resume()];
    this.#chunks = new Readable({ objectMode: true, read: resume });
    for (const stream of ["stdout", "stderr"] as const) {
      child[stream].on("data", (data: Buffer) => {
        if (!this.#chunks.push({ stream, data })) {
          child[stream].pause();
        }
      });
    }
    child.stderr.on("data", (data: Buffer) => {
      this.#lastWords = Buffer.concat([this.#lastWords, data]).subarray(-LAST_WORDS_BYTES);
    });
    child.extra.setEncoding("utf8").on("data", (text: string) => (this.#report += text));
    child.process.on("exit", () => (this.#seconds = (performance.now() - this.#began) / 1000));
    const end = () => this.#chunks.push(null);
    child.closed.then(end, end);
  }

  /** Settles when the command can take more. Input to a command that has stopped reading is dropped. */
  write(data: string | Uint8Array): Promise<void> {
    return new Promise((resolve) => {
      this.#child.stdin.write(data, () => {
        resolve();
      });
    });
  }

  closeStdin(): void {
    this.#child.stdin.end();
  }

  /** Ends the command and all that it has started. Another signal is passed on to the command. */
  kill(signal: NodeJS.Signals = "SIGKILL"): void {
    this.#child.process.kill(signal);
  }

  /** Leaving the loop does not end the command. At the end it throws as `wait` does. */
  async *[Symbol.asyncIterator](): AsyncGenerator<Chunk<Data<Text>>, void> {
    if (this.#loop ?? this.#result) {
      throw new TypeError("the output is being taken already, by wait() or by another loop");
    }
    let leave!: () => void;
    this.#loop = new Promise((resolve) => (leave = resolve));
    try {
      for await (const { stream, data } of this.#remaining()) {
        if (this.#options.signal?.aborted) {
          break;
        }
        const decoded = this.#decode(stream, data, true);
        if (decoded.length > 0) {
          yield { stream, data: decoded };
        }
      }
      // Output can end in the middle of a character.
      const ends = (["stdout", "stderr"] as const).map((stream) => ({ stream, data: this.#decode(stream) }));
      yield* ends.filter(({ data }) => data.length > 0);
    } finally {
      this.#loop = undefined;
      leave();
    }
    await this.wait();
  }

  /** Waits for the end. The result has the output that no loop has taken. */
  wait(): Promise<Result<Data<Text>>> {
    return (this.#result ??= this.#finish());
  }

  async [Symbol.asyncDispose](): Promise<void> {
    this.kill();
    // Whoever wants to know how it ended has asked.
    this.wait().catch(() => undefined);
    this.#child.stdout.destroy();
    this.#child.stderr.destroy();
    await this.#child.closed.catch(() => undefined);
  }

  #remaining(): AsyncIterable<Chunk<Buffer>> {
    return this.#chunks.iterator({ destroyOnReturn: false }) as AsyncIterable<Chunk<Buffer>>;
  }

  #decode(stream: Chunk["stream"], data: Buffer = Buffer.alloc(0), hasMore = false): Data<Text> {
    return (
      this.#options.text === false ? data : this.#decoders[stream].decode(data, { stream: hasMore })
    ) as Data<Text>;
  }

  async #finish(): Promise<Result<Data<Text>>> {
    await this.#loop;
    for await (const { stream, data } of this.#remaining()) {
      this.#kept[stream].add(data);
    }
    const exit = await this.#child.closed;
    this.#options.signal?.throwIfAborted();
    const report = this.#report.endsWith("}\n") ? (JSON.parse(this.#report) as Report) : undefined;
    // Only then are the last words the runner's: a command can print what looks like its error.
    if (report ? report.ending === "failed" : exit.signal === null) {
      const message = this.#lastWords.toString();
      throw splitError(message).error ?? new SandboxError({ kind: "system", message: message.trim() });
    }
    if (report?.ending === "broken") {
      throw new NotRunningError({ kind: "not-running", message: `the command was killed: ${report.reason}` });
    }
    const { stdout, stderr } = this.#kept;
    const result = {
      ...exit,
      ending: report?.ending ?? "abandoned",
      stdout: this.#decode("stdout", stdout.bytes()),
      stderr: this.#decode("stderr", stderr.bytes()),
      truncated: stdout.isCut || stderr.isCut,
      seconds: this.#seconds,
    };
    if (report?.signal) {
      // Node has no name for a real-time signal, and reports a death by one as a status of 0.
      const known = Object.entries(constants.signals).find(([, number]) => number === report.signal);
      [result.status, result.signal] = [null, (known?.[0] ?? `SIG${report.signal}`) as NodeJS.Signals];
    }
    if (result.ending === "timed-out") {
      throw new TimedOutError(this.#program, result);
    }
    if (this.#options.check && result.status !== 0) {
      throw new CommandFailedError(this.#program, result);
    }
    return result;
  }
}

function decoder() {
  return new TextDecoder("utf-8", { ignoreBOM: true });
}

function assignments(env: Readonly<Record<string, string | undefined>>): string {
  const entries = Object.entries(env).map(([name, value]) => {
    if (!/^[^=\0]+$/.test(name) || `${value}`.includes("\0")) {
      throw new TypeError(`variable ${JSON.stringify(name)}: a name cannot be empty or hold "=", and nothing a NUL`);
    }
    return value === undefined ? "" : `${name}=${value}\0`;
  });
  return entries.join("");
}
